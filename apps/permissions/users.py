"""Add and change accounts, as a site admin does in the console or through the site API."""

from collections.abc import Collection
from typing import Any

from django.contrib.auth.models import User
from django.contrib.auth.password_validation import validate_password
from django.core.exceptions import PermissionDenied, ValidationError
from django.db import transaction
from django.db.models import Q

from apps.core.db.locks import lock_accounts
from apps.core.errors import Invalid, Refused
from apps.permissions import audit
from apps.permissions.actors import Actor, get_user
from apps.permissions.lockouts import lift_lockout
from apps.permissions.models import Invitation
from apps.permissions.provision import create_user
from apps.permissions.tokens import list_site_tokens, revoke_site_token
from apps.permissions.unique_accounts import save_account


@transaction.atomic
def add_user(*, by: Actor, username: str, password: str, email: str = "", is_superuser: bool = False) -> User:
    check_new_password(password)
    user = create_user(username=username, password=password, email=email, site_admin=is_superuser)
    audit.record_on_account(by, "user.add", user, **describe_account(user))
    return user


@transaction.atomic
def change_user(*, by: Actor, user: User, **fields: Any) -> User:
    """Set any of `username`, `email`, `is_active` and `is_superuser`."""
    lock_accounts()
    # The lock keeps two site admins from demoting each other at the same moment.
    concerned = User.objects.filter(Q(pk=user.pk) | Q(is_superuser=True, is_active=True))
    locked = {one.pk: one for one in concerned.select_for_update(no_key=True).order_by("pk")}
    if user.pk not in locked:
        raise Refused(f"{user} has just been deleted with their tenant.")
    user, actor = locked[user.pk], get_user(by)
    if actor and actor.pk not in locked:
        raise PermissionDenied("You are no longer a site admin.")
    changed = [name for name, value in fields.items() if getattr(user, name) != value]
    if actor == user and {"is_active", "is_superuser"} & set(changed):
        raise Refused("That would lock you out. Ask another site admin to do it.")
    if not changed:
        return user
    before = describe_account(user, changed)
    for name in changed:
        setattr(user, name, fields[name])
    user.is_staff = user.is_superuser
    save_account(user, changed)
    details = audit.compare(before, describe_account(user, changed))
    audit.record_on_account(by, "user.change", user, fields=changed, **details)
    if not (user.is_active and user.is_superuser):
        # Otherwise they would work again if the user became an admin again.
        Invitation.objects.filter(sender=user).lapsed().delete()
        for token in list_site_tokens().filter(user=user):
            revoke_site_token(by=by, token=token)
    return user


@transaction.atomic
def set_password(*, by: Actor, user: User, password: str | None) -> None:
    """Set a password, which ends the user's sessions. None takes it away, and leaves only single sign-on."""
    if password is not None:
        check_new_password(password)
    user.set_password(password)
    user.save(update_fields=["password"])
    finish_password_change(by=by, user=user)


def finish_password_change(*, by: Actor, user: User) -> None:
    """Let the user try a password that someone else has set, and record that."""
    lift_lockout(user)
    removed = {} if user.has_usable_password() else {"has_password": False}
    audit.record_on_account(by, "user.change", user, fields=["password"], **removed, **describe_account(user))


def check_new_password(password: str) -> None:
    try:
        validate_password(password)
    except ValidationError as error:
        raise Invalid(" ".join(error.messages)) from None


def describe_account(user: User, changed: Collection[str] = ()) -> dict[str, Any]:
    """The address is given only when it changes, since the site's trail outlasts a deleted account."""
    named = {name: getattr(user, name) for name in ("username", "email") if name in changed}
    return {**named, "site_admin": user.is_superuser, "active": user.is_active}
