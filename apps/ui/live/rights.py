"""What a request's user may do, in a form that an open page can hold and compare."""

from typing import Any

from django.http import HttpRequest

from apps.ui.live.pieces import make_digest

SITE_ADMIN, ADMIN, ALL_RUNS = "site-admin", "admin", "runs/all"


def list_rights(request: HttpRequest) -> list[str]:
    """Return the user's id, and then their rights here. ADMIN includes every right that has a slash."""
    if not request.user.is_authenticated:
        return []
    rights = [f"user-{request.user.pk}", *[SITE_ADMIN] * request.user.is_superuser]
    member: Any = getattr(request, "member", None)
    if member is None:
        return rights
    rights.append(f"tenant-{member.tenant_id}")
    if member.is_admin:
        return [*rights, ADMIN]
    grants = sorted(f"{action}/{name}" for action, name in member.grants)
    return [*rights, *[ALL_RUNS] * (not member.sees_only_own_runs), *grants]


def describe_rights(request: HttpRequest) -> tuple[str, str]:
    """Return the rights as one text, and the short digest of it that each poll sends."""
    rights = " ".join(list_rights(request))
    return rights, make_digest(rights)


def name_audience(request: HttpRequest) -> tuple[tuple[object, ...], tuple[object, ...]]:
    """Return a key for this user alone, and one for all who see the same rows with the same buttons."""
    user, *rights = list_rights(request)
    member: Any = getattr(request, "member", None)
    role = (member.role.name, member.sees_only_own_runs and user) if member else ()
    common = (request.scheme, request.get_host(), *role, *rights)
    return (user, *common), ("", *common)
