from django.contrib.auth.models import User
from rest_framework.authentication import BaseAuthentication
from rest_framework.exceptions import AuthenticationFailed
from rest_framework.request import Request
from rest_framework.response import Response

from apps.core.errors import Refused
from apps.permissions.models import Member
from apps.permissions.tokens import authenticate


class BearerAuthentication(BaseAuthentication):
    def authenticate(self, request: Request) -> tuple[User, Member] | None:
        scheme, _, text = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            return None
        try:
            member = authenticate(text.strip())
        except Refused as refusal:
            raise AuthenticationFailed(str(refusal)) from None
        if member is None:
            raise AuthenticationFailed(
                "The token is unknown or has expired, or its owner has left the tenant."
            )
        return member.user, member

    def authenticate_header(self, request: Request) -> str:
        return "Bearer"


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
