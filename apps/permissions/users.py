"""Add and change accounts, as a site admin does in the console or through the site API."""

from typing import Any

from django.contrib.auth.models import User
from django.contrib.auth.password_validation import validate_password
from django.core.exceptions import PermissionDenied, ValidationError
from django.db import transaction
from django.db.models import Q

from apps.core.errors import Invalid, Refused
from apps.core.validation import validate_and_save
from apps.permissions import audit
from apps.permissions.actors import Actor, get_user
from apps.permissions.provision import create_user
from apps.permissions.tokens import list_site_tokens, revoke_site_token


@transaction.atomic
def add_user(*, by: Actor, username: str, password: str, email: str = "", is_superuser: bool = False) -> User:
    username = User.normalize_username(username)
    check_username(username)
    check_new_password(password)
    user = create_user(username=username, password=password, email=email, site_admin=is_superuser)
    _record(by, "user.add", user)
    return user


@transaction.atomic
def change_user(*, by: Actor, user: User, **fields: Any) -> User:
    """Set any of `username`, `email`, `is_active` and `is_superuser`."""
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
    for name in changed:
        setattr(user, name, fields[name])
    if "username" in changed:
        check_username(User.normalize_username(user.username), user)
    user.is_staff = user.is_superuser
    validate_and_save(user, exclude=["password"])
    _record(by, "user.change", user, fields=changed)
    if not (user.is_active and user.is_superuser):
        # Otherwise they would work again if the user became a site admin again.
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
    record_password_change(by=by, user=user)


def record_password_change(*, by: Actor, user: User) -> None:
    _record(by, "user.change", user, fields=["password"])


def check_username(username: str, user: User | None = None) -> None:
    others = User.objects.exclude(pk=user.pk) if user else User.objects.all()
    if other := others.filter(username__iexact=username).first():
        raise Invalid(f"There is already a user named {other}.")


def check_new_password(password: str) -> None:
    try:
        validate_password(password)
    except ValidationError as error:
        raise Invalid(" ".join(error.messages)) from None


def _record(by: Actor, action: str, user: User, **details: Any) -> None:
    audit.record_on_account(by, action, user, **details, site_admin=user.is_superuser, active=user.is_active)
