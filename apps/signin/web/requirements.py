"""Which sign-in rules a session meets."""

from allauth.account.internal.flows.login import get_authentication_records
from allauth.mfa.models import Authenticator
from django.http import HttpRequest

from apps.permissions.models import Member
from apps.tenants.models import Requirement
from apps.ui.requests import TenantRequest


def has_totp(request: HttpRequest) -> bool:
    return bool(Authenticator.objects.filter(user=request.user, type=Authenticator.Type.TOTP).exists())


def meets(request: HttpRequest, requirement: str) -> bool:
    """Return whether this session has passed the check. It is not enough that the account could."""
    if not requirement:
        return True
    passed = {record["method"] for record in get_authentication_records(request, request.user)}
    if requirement == Requirement.TOTP:
        return "mfa" in passed and has_totp(request)
    return "socialaccount" in passed


def list_checks(request: HttpRequest) -> list[str]:
    """Return the requirements that the session meets."""
    return [one for one in Requirement.values if one and meets(request, one)]


def attach_checks(request: TenantRequest) -> Member:
    """Return the request's member, with `checks` set to the requirements that the session meets."""
    request.member.checks = list_checks(request)
    return request.member
