"""Request types, which name the attributes that a view can rely on."""

from typing import TYPE_CHECKING, Any

from django.contrib.auth.models import User
from django.http import HttpRequest

if TYPE_CHECKING:
    from apps.permissions.models import Member
    from apps.tenants.models import Tenant


class SignedInRequest(HttpRequest):
    user: User


class TenantRequest(SignedInRequest):
    """A request under /t/<slug>/. The middleware has checked that the user belongs there."""

    tenant: "Tenant"
    member: "Member"
    urlconf: Any


def is_from_htmx(request: HttpRequest) -> bool:
    return "HX-Request" in request.headers
