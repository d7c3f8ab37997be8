"""Accounts that are made for people who are not there to type a password."""

import secrets
from collections.abc import Sequence

from django.contrib.auth.hashers import UNUSABLE_PASSWORD_PREFIX
from django.contrib.auth.models import User
from django.contrib.auth.password_validation import validate_password
from django.core.exceptions import ValidationError
from django.db import transaction
from django.urls import reverse

from apps.core.errors import Invalid
from apps.core.mail import make_link, send_mail
from apps.core.validation import validate_and_save
from apps.permissions import audit
from apps.permissions.actors import Actor

# It tells these accounts from those whose password a site admin has taken away.
AWAITED = f"{UNUSABLE_PASSWORD_PREFIX}awaited:"


def awaits_password(user: User) -> bool:
    """Return whether the account has never had a password, and has never been signed in to."""
    return user.password.startswith(AWAITED) and user.last_login is None


def check_new_password(password: str) -> None:
    try:
        validate_password(password)
    except ValidationError as error:
        raise Invalid(" ".join(error.messages)) from None


@transaction.atomic
def add_account(*, username: str, email: str | None, password_hash: str | None, by: Actor) -> User:
    """Add an account. Without a password, its owner chooses one by mail, or uses single sign-on."""
    if other := User.objects.filter(username__iexact=username).first():
        raise Invalid(f"There is a user named {other} already. Spell the name so, or choose another.")
    user = User(username=username, password=AWAITED + secrets.token_hex(16))
    _save(user, email, password_hash)
    if user.username != username:
        raise Invalid(f"Write this username with plain letters, as {user}.")
    audit.record_on_account(by, "user.add", user, site_admin=False, active=True)
    return user


@transaction.atomic
def update_account(*, user: User, email: str | None, password_hash: str | None, by: Actor) -> None:
    """Change an account's address, or give it its first password. None changes nothing."""
    user.refresh_from_db(from_queryset=User.objects.select_for_update(no_key=True))
    password_hash = password_hash if awaits_password(user) else None
    fields = ["email"] * (email not in (None, user.email)) + ["password"] * bool(password_hash)
    _save(user, email, password_hash)
    audit.record_on_account(by, "user.change", user, fields=fields)


def send_welcome(users: Sequence[User]) -> list[str]:
    """Tell users how to sign in for the first time, and return a warning for any mail that was not sent."""
    warnings = []
    for number, user in enumerate(users):
        text = (
            f"You have an account on Towpath, with the username {user}.\n\n"
            f"To choose a password, enter your address at {make_link(reverse('account_reset_password'))}\n"
            f"With single sign-on you need none: {make_link(reverse('account_login'))}\n"
        )
        result = send_mail([user.email], "Your account on Towpath", text)
        if result.error and not result.is_final:  # Each further try could wait as long.
            more = f" and {len(users) - number - 1} more" if users[number + 1 :] else ""
            return [*warnings, f"{user}{more} got no mail about the account. {result.error}"]
        if result.error:
            warnings.append(f"{user} got no mail about the account. {result.error}")
    return warnings


def _save(user: User, email: str | None, password_hash: str | None) -> None:
    # Single sign-on finds an account by its address.
    if email and (other := User.objects.filter(email__iexact=email).exclude(pk=user.pk).first()):
        raise Invalid(f"The user {other} has the address {email} already.")
    user.email = user.email if email is None else email
    user.password = password_hash or user.password
    validate_and_save(user)
