from django.contrib.auth.models import User
from django.core.exceptions import PermissionDenied
from rest_framework.authentication import BaseAuthentication
from rest_framework.exceptions import APIException, AuthenticationFailed, NotFound
from rest_framework.request import Request
from rest_framework.response import Response

from apps.core.errors import Invalid, Refused
from apps.permissions.actors import SiteAdmin
from apps.permissions.members import act_as
from apps.permissions.models import Member
from apps.permissions.tokens import authenticate
from apps.tenants.models import Suspended, Tenant

TENANT_HEADER = "Towpath-Tenant"


class TenantSuspended(APIException):
    status_code = 403
    default_code = "tenant_suspended"


class SiteAuthentication(BaseAuthentication):
    """Finds whom a token of either kind acts as. `SiteView` then refuses a tenant's member."""

    def authenticate(self, request: Request) -> tuple[User, Member | SiteAdmin] | None:
        scheme, _, text = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            return None
        try:
            caller = authenticate(text.strip())
        except Suspended as refusal:
            raise TenantSuspended(str(refusal)) from None
        except Refused as refusal:
            raise AuthenticationFailed(str(refusal)) from None
        if caller is None:
            raise AuthenticationFailed(
                "The token is unknown or has expired, or its owner has left the tenant "
                "or is no longer a site admin."
            )
        return caller.user, caller

    def authenticate_header(self, request: Request) -> str:
        return "Bearer"


class BearerAuthentication(SiteAuthentication):
    """Finds the member for the tenant API. A site token acts in the tenant that a header names."""

    def authenticate(self, request: Request) -> tuple[User, Member] | None:
        if (found := super().authenticate(request)) is None:
            return None
        (user, caller), slug = found, request.headers.get(TENANT_HEADER, "").strip()
        if isinstance(caller, SiteAdmin):
            return user, act_as(caller, _find_tenant(slug))
        # Ignoring the header would let a script with the wrong token change the wrong tenant.
        if slug and slug != caller.tenant.slug:
            raise PermissionDenied(
                f"This token acts only in {caller.tenant.slug}, and {TENANT_HEADER} names another tenant."
            )
        return user, caller


def _find_tenant(slug: str) -> Tenant:
    if not slug:
        raise Invalid(
            f"This is a site token. Name the tenant to act in, with the header {TENANT_HEADER}: SLUG."
        )
    # PostgreSQL raises an error for a NUL character.
    if "\0" in slug or (tenant := Tenant.objects.filter(slug=slug).first()) is None:
        raise NotFound(f"{TENANT_HEADER} names no tenant. site/tenants/ lists their slugs.")
    return tenant


def get_member(request: Request) -> Member:
    assert isinstance(request.auth, Member)
    return request.auth


def add_warnings(response: Response, warnings: list[str]) -> Response:
    """Put the warnings in a header, since a response to DELETE has no body."""
    if warnings:
        response["Towpath-Warning"] = " ".join(warnings)
    return response


def get_admin(request: Request) -> Member:
    """Return the member if their role is admin. A read-only token passes: services refuse its changes."""
    if not (member := get_member(request)).role.is_admin:
        member.deny("admin")
    return member
