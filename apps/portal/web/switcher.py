"""The sites that a user can switch between."""

from dataclasses import dataclass
from functools import partial
from html import escape
from typing import Any

from django.urls import reverse
from django.utils.safestring import SafeString

from apps.permissions.members import find_tenants
from apps.ui.requests import SignedInRequest
from apps.ui.sites import tenant_url


@dataclass(frozen=True)
class Place:
    name: str
    url: str
    icon: str
    current: bool

    @property
    def link(self) -> str:
        """Render the switcher's link. For hundreds of tenants, a template would slow every page."""
        current = ' aria-current="true"' if self.current else ""
        icon = f'<span class="tp-icon" data-icon="{self.icon}" aria-hidden="true"></span>'
        return SafeString(f'<a href="{escape(self.url)}"{current}>{icon}<span>{escape(self.name)}</span></a>')


def list_places(request: SignedInRequest) -> list[Place]:
    here = getattr(request, "tenant", None)
    places = [
        Place(name, tenant_url(slug), "domain", here is not None and slug == here.slug)
        for slug, name in find_tenants(request.user).values_list("slug", "name")
    ]
    if request.user.is_superuser:
        places.insert(0, Place("Site console", reverse("admin:index"), "shield_person", here is None))
    return places


def switcher(request: SignedInRequest) -> dict[str, Any]:
    # A template calls this only if it renders the sidebar, so a panel's update costs no query for it.
    return {"switcher": partial(list_places, request)}
