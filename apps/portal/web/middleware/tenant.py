"""Opens /t/<slug>/ to the tenant's members, and to nobody else."""

import re
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import cast

from django.conf import settings
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import render
from django.urls import URLPattern, URLResolver, path
from django.utils import timezone

from apps.permissions.members import find_member_by_slug, find_tenants
from apps.signin.requirements import get_provider_name
from apps.signin.web.requirements import has_totp, meets
from apps.ui.requests import TenantRequest, is_from_htmx
from apps.ui.sites import ask_to_sign_in, tenant_site, tenant_url

TENANT_PATH = re.compile(r"/t/(?P<slug>[a-z0-9_-]+)(/|\Z)")


@cache
def get_urlconf(slug: str) -> tuple[URLPattern | URLResolver, ...]:
    # The admin reverses its addresses without arguments, so the slug has to be a fixed part of the pattern.
    return (path(f"t/{slug}/", tenant_site.urls), *import_module(settings.ROOT_URLCONF).urlpatterns)


class TenantMiddleware:
    def __init__(self, get_response: Callable[[HttpRequest], HttpResponse]) -> None:
        self.get_response = get_response

    def __call__(self, request: HttpRequest) -> HttpResponse:
        match = TENANT_PATH.match(request.path_info)
        if match is None:
            return self.get_response(request)
        # Neither answer may depend on whether the tenant exists.
        if not request.user.is_authenticated:
            return ask_to_sign_in(request)
        if (member := find_member_by_slug(request.user, match["slug"])) is None:
            raise Http404
        tenant = member.tenant
        if tenant.suspended_at and not member.is_trusted:
            if is_from_htmx(request):
                return ask_to_sign_in(request)  # which reloads the whole page
            active = find_tenants(request.user).filter(suspended_at=None)
            others = [(one.name, tenant_url(one.slug)) for one in active]
            return render(request, "tenants/suspended.html", {"tenant": tenant, "others": others}, status=403)
        # A site admin gets in whatever the rule, and so can lift one that has shut everyone out.
        if not member.is_trusted and not meets(request, tenant.required_sign_in):
            if is_from_htmx(request):
                return ask_to_sign_in(request)
            context = {"tenant": tenant, "has_totp": has_totp(request), "provider": get_provider_name()}
            return render(request, "signin/required.html", context, status=403)

        request = cast(TenantRequest, request)
        request.tenant, request.member, request.urlconf = tenant, member, get_urlconf(tenant.slug)
        with timezone.override(tenant.zone):
            return self.get_response(request)
