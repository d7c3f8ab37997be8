"""Towpath's changes to allauth: nobody signs up, and an email address counts only if it is verified."""

import re
from typing import Any, NoReturn

from allauth.account.adapter import DefaultAccountAdapter
from allauth.core.exceptions import ImmediateHttpResponse
from allauth.mfa.adapter import DefaultMFAAdapter
from allauth.socialaccount.adapter import DefaultSocialAccountAdapter
from allauth.socialaccount.models import SocialAccount
from django.contrib.auth.models import User
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from apps.connections.encryption import decrypt, encrypt
from apps.core.db.locks import lock_accounts
from apps.core.errors import Refused
from apps.permissions import audit
from apps.permissions.invitations import accept_invitation, find_invitation
from apps.permissions.unique_accounts import save_account
from apps.signin.identities import choose_uid, explain_unverified, read_address, read_claims, read_issuer

INVITATION = "invitation"  # the session entry for the key of the invitation being accepted
TOO_MANY = "Too many wrong attempts. Wait 15 minutes, and try again."


def render_notice(request: HttpRequest, title: str, text: str, status: int = 403) -> HttpResponse:
    return render(request, "signin/notice.html", {"title": title, "text": text}, status=status)


def lock_out(request: HttpRequest, *args: Any) -> HttpResponse:
    return render_notice(request, "Please wait", TOO_MANY, 429)


class AccountAdapter(DefaultAccountAdapter):  # type: ignore[misc]
    error_messages = {
        **DefaultAccountAdapter.error_messages,
        "too_many_login_attempts": TOO_MANY,
        "username_password_mismatch": "The username or the password is wrong.",
    }

    def is_open_for_signup(self, request: HttpRequest) -> bool:
        return False

    def is_reauthentication_required(self, **options: Any) -> bool:
        # A user who only signs in through the provider has no password or code to be asked for.
        can_be_asked = bool(self.get_reauthentication_methods(self.request.user))
        return can_be_asked and bool(super().is_reauthentication_required(**options))


class MFAAdapter(DefaultMFAAdapter):  # type: ignore[misc]
    def encrypt(self, text: str) -> str:
        return encrypt({"text": text})

    def decrypt(self, encrypted_text: str) -> str:
        return decrypt(encrypted_text, owner="an authenticator app")["text"]


class ProviderAdapter(DefaultSocialAccountAdapter):  # type: ignore[misc]
    def is_open_for_signup(self, request: HttpRequest, sociallogin: Any) -> bool:
        return False

    def populate_user(self, request: HttpRequest, sociallogin: Any, data: dict[str, Any]) -> Any:
        # This is the last hook before allauth looks the identity up.
        sociallogin.account.uid = choose_uid(sociallogin.account)
        return super().populate_user(request, sociallogin, data)

    def pre_social_login(self, request: HttpRequest, sociallogin: Any) -> None:
        # Otherwise a stolen password could add the thief's identity, and so pass a tenant's requirement.
        if sociallogin.state.get("process", "login") != "login":
            self._refuse(request, "An identity cannot be added to an account in this way.")
        key = request.session.pop(INVITATION, "")
        if sociallogin.is_existing:
            return
        try:
            with transaction.atomic():
                sociallogin.user = sociallogin.account.user = user = self._find_user(sociallogin, key)
                sociallogin.account.save()
                audit.record_on_account(user, "user.link", user)
        except Refused as refusal:
            self._refuse(request, str(refusal))

    def _find_user(self, sociallogin: Any, key: str) -> User:
        lock_accounts()
        claims, issuer = read_claims(sociallogin.account), read_issuer(sociallogin.account)
        unverified = explain_unverified(claims)
        email = "" if unverified else read_address(claims)
        # PostgreSQL also matches a dotless i with i, and anyone can confirm an address at such a domain.
        matches = User.objects.filter(email__iexact=email) if email else []
        owners = [one for one in matches if one.email.isascii()]
        if len(owners) > 1 or issuer in map(read_issuer, SocialAccount.objects.filter(user__in=owners)):
            raise Refused("Your email address belongs to another identity here. Ask a site admin.")
        if owners:
            return owners[0]
        if not key or (invitation := find_invitation(key)) is None:
            raise Refused(
                unverified
                or "No account here has your email address. Ask a tenant's admin for an invitation, or a "
                "site admin to add the address to your account."
            )
        preferred = (sociallogin.user.username or email).partition("@")[0]
        name = stem = re.sub(r"[^A-Za-z0-9._-]", "", preferred)[:100] or "user"
        number = 1
        while User.objects.filter(username__iexact=name).exists():
            number += 1
            name = f"{stem}{number}"
        user = User(username=name, email=email)
        user.set_unusable_password()
        save_account(user)
        accept_invitation(invitation=invitation, user=user)
        sociallogin.state["next"] = "/"
        return user

    def _refuse(self, request: HttpRequest, text: str) -> NoReturn:
        raise ImmediateHttpResponse(render_notice(request, "You cannot sign in", text))
