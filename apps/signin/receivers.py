"""What follows from signing in, changing a second factor and leaving a tenant."""

from typing import Any

from allauth.account.signals import user_logged_in
from allauth.mfa import signals
from django.contrib.auth.models import User
from django.db.models.signals import post_delete
from django.dispatch import receiver
from django.http import HttpRequest

from apps.exports.models import Export
from apps.permissions import audit
from apps.permissions.models import Member


@receiver(user_logged_in)
def _record_sign_in(request: HttpRequest, user: User, **signal: Any) -> None:
    method = "oidc" if signal.get("sociallogin") else "password"
    audit.record_on_account(user, "user.sign_in", user, method=method, address=request.META["REMOTE_ADDR"])


FACTOR_CHANGES = {
    signals.authenticator_added: "add",
    signals.authenticator_removed: "remove",
    signals.authenticator_reset: "change",
}


@receiver(list(FACTOR_CHANGES))
def _record_factor(signal: Any, user: User, authenticator: Any, **rest: Any) -> None:
    audit.record_on_account(user, f"{authenticator.type}.{FACTOR_CHANGES[signal]}", user)


@receiver(post_delete, sender=Member)
def _drop_exports(instance: Member, **signal: Any) -> None:
    Export.objects.filter(tenant=instance.tenant_id, owner=instance.user_id).defer("packed_ids").delete()
