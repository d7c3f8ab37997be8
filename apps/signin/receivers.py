"""Signal receivers for signing in, changing a second factor and leaving a tenant."""

from typing import Any

from allauth.account.signals import user_logged_in
from allauth.mfa import signals
from allauth.mfa.models import Authenticator
from django.contrib.auth.models import User
from django.contrib.auth.signals import user_login_failed
from django.db.models.signals import post_delete
from django.dispatch import receiver
from django.http import HttpRequest

from apps.exports.models import Export
from apps.permissions import audit
from apps.permissions.models import Member, Token
from apps.tenants.models import Requirement


@receiver(user_logged_in)
def _record_sign_in(request: HttpRequest, user: User, **signal: Any) -> None:
    method = "oidc" if signal.get("sociallogin") else "password"
    audit.record_on_account(user, "user.sign_in", user, method=method, address=request.META["REMOTE_ADDR"])


@receiver(signals.authentication_failed)
def _record_wrong_code(request: HttpRequest, user: User, **signal: Any) -> None:
    _record_failure(request, user, "code")


@receiver(user_login_failed)
def _record_wrong_password(request: HttpRequest | None, credentials: dict[str, str], **signal: Any) -> None:
    # A name that no account has is left out: it may be a password, typed into the wrong field.
    if request and (user := User.objects.filter(username=credentials.get("username", "")).first()):
        _record_failure(request, user, "password")


def _record_failure(request: HttpRequest, user: User, method: str) -> None:
    address = request.META["REMOTE_ADDR"]
    audit.record_on_account(user, "user.sign_in_failed", user, method=method, address=address)


FACTOR_CHANGES = {
    signals.authenticator_added: "add",
    signals.authenticator_removed: "remove",
    signals.authenticator_reset: "change",
}


@receiver(list(FACTOR_CHANGES))
def _record_factor(signal: Any, user: User, authenticator: Any, **rest: Any) -> None:
    audit.record_on_account(user, f"{authenticator.type}.{FACTOR_CHANGES[signal]}", user)


@receiver(post_delete, sender=Authenticator)
def _clear_totp_checks(instance: Authenticator, **signal: Any) -> None:
    """Clear tokens' TOTP check, or a member could turn two-step sign-in on just long enough to make one."""
    if instance.type == Authenticator.Type.TOTP:
        for token in Token.objects.filter(user=instance.user_id):
            token.checks = [check for check in token.checks if check != Requirement.TOTP]
            token.save(update_fields=["checks"])


@receiver(post_delete, sender=Member)
def _delete_exports(instance: Member, **signal: Any) -> None:
    Export.objects.filter(tenant=instance.tenant_id, owner=instance.user_id).defer("packed_ids").delete()
