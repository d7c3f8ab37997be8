"""A tenant's pages of web parts. Every member sees the layout, and each part restricts its own rows."""

from collections.abc import Sequence
from itertools import count
from weakref import WeakKeyDictionary

from django.db import transaction
from django.http import Http404
from django.utils.module_loading import autodiscover_modules
from django.utils.text import slugify

from apps.core.errors import Invalid, Refused
from apps.core.validation import validate_and_save
from apps.permissions import audit
from apps.permissions.models import Member
from apps.portal.models import HOME, Layout
from apps.tenants.models import Tenant
from apps.ui import webparts
from apps.ui.requests import TenantRequest

MAX_PAGES = 30
CHANGES = ("add", "up", "down", "remove")

autodiscover_modules("web.parts")  # fills webparts.registry

_shown: WeakKeyDictionary[TenantRequest, list[Layout]] = WeakKeyDictionary()


def list_pages(member: Member) -> list[Layout]:
    """Return the home page, then the others in the order that they were added."""
    pages = {page.slug: page for page in Layout.objects.filter(tenant=member.tenant_id)}
    parts = [part.panel_class.id for part in webparts.list_home_parts()]
    home = pages.pop(HOME, None) or Layout(tenant=member.tenant, slug=HOME, title="Home", parts=parts)
    return [home, *pages.values()]


def list_shown_pages(request: TenantRequest) -> list[Layout]:
    """Return the same, reading them once for both a page and its menu."""
    if request not in _shown:
        _shown[request] = list_pages(request.member)
    return _shown[request]


def find_page(member: Member, slug: str, pages: Sequence[Layout] = ()) -> Layout:
    for page in pages or list_pages(member):
        if page.slug == slug:
            return page
    raise Http404


@transaction.atomic
def add_page(*, member: Member, title: str, parts: Sequence[str] = ()) -> Layout:
    _lock_pages(member)
    taken = {page.slug for page in list_pages(member)}
    if len(taken) >= MAX_PAGES:
        raise Refused(f"A tenant can have {MAX_PAGES} pages. Delete one first.")
    stem = slugify(title)[:40] or "page"
    slug = next(one for n in count(1) if (one := stem if n == 1 else f"{stem}-{n}") not in taken)
    return _save(member, "page.add", Layout(tenant=member.tenant, slug=slug), title, parts)


@transaction.atomic
def change_page(
    *, member: Member, slug: str, title: str | None = None, parts: Sequence[str] | None = None
) -> Layout:
    """Change a page's title or web parts. An argument that is None is left unchanged."""
    _lock_pages(member)
    page = find_page(member, slug)
    if page.is_home and title not in (None, page.title):
        raise Refused("The home page keeps its name.")
    title = page.title if title is None else title
    return _save(member, "page.change", page, title, page.parts if parts is None else parts)


@transaction.atomic
def arrange_part(*, member: Member, slug: str, part: str, change: str) -> Layout:
    """Make one of CHANGES to the page as it is now, so that two admins do not undo each other's work."""
    _lock_pages(member)
    page = find_page(member, slug)
    parts = list(page.parts)
    if change not in CHANGES:
        raise Invalid(f"The change is one of: {', '.join(CHANGES)}.")
    if change == "add":
        parts.append(part)
    elif part not in parts:
        raise Refused("That web part is no longer on this page.")
    else:
        position = parts.index(part)
        parts.remove(part)
        if change != "remove":
            parts.insert(max(position - 1, 0) if change == "up" else position + 1, part)
    return _save(member, "page.change", page, page.title, parts)


@transaction.atomic
def delete_page(*, member: Member, slug: str) -> None:
    _lock_pages(member)
    page = find_page(member, slug)
    if page.is_home:
        raise Refused("The home page cannot be deleted. Remove its web parts instead.")
    audit.record(member, "page.delete", page, parts=page.parts)
    page.delete()


def _lock_pages(member: Member) -> None:
    member.require_admin()
    Tenant.objects.select_for_update(no_key=True).get(pk=member.tenant_id)


def _save(member: Member, action: str, page: Layout, title: str, parts: Sequence[str]) -> Layout:
    # A part that is no longer installed may stay, and comes back when its app does.
    if unknown := [part for part in parts if part not in webparts.registry and part not in page.parts]:
        raise Invalid(f"There is no web part “{unknown[0]}”. Choose from: {', '.join(webparts.registry)}.")
    if len(set(parts)) < len(parts):
        raise Invalid("A web part can be on a page only once.")
    others = [other for other in list_pages(member) if other.slug != page.slug]
    if any(other.title.casefold() == title.casefold() for other in others):
        raise Invalid(f"There is already a page named “{title}”. Choose another name.")
    before = {"title": page.title, "parts": page.parts} if action == "page.change" else None
    page.title, page.parts = title, list(parts)
    validate_and_save(page)
    audit.record(
        member, action, page, slug=page.slug, **audit.compare(before, {"title": title, "parts": page.parts})
    )
    return page
