"""Accounts that are made for people who are not there to type a password."""

import secrets
from collections.abc import Sequence

from django.contrib.auth.hashers import UNUSABLE_PASSWORD_PREFIX
from django.contrib.auth.models import User
from django.db import transaction
from django.urls import reverse

from apps.core.errors import Invalid
from apps.core.mail import make_link, send_mail
from apps.permissions import audit
from apps.permissions.actors import Actor
from apps.permissions.unique_accounts import save_account
from apps.permissions.users import change_user, describe_account, finish_password_change

# It tells these accounts from those whose password a site admin has taken away.
AWAITED = f"{UNUSABLE_PASSWORD_PREFIX}awaited:"


def awaits_password(user: User) -> bool:
    """Return whether the account has never had a password, and has never been signed in to."""
    return user.password.startswith(AWAITED) and user.last_login is None


@transaction.atomic
def add_account(*, username: str, email: str | None, password_hash: str | None, by: Actor) -> User:
    """Add an account. Without a password, its owner chooses one by mail, or uses single sign-on."""
    user = User(
        username=username, email=email or "", password=password_hash or AWAITED + secrets.token_hex(16)
    )
    save_account(user)
    if user.username != username:
        raise Invalid(f"Write this username with plain letters, as {user}.")
    audit.record_on_account(by, "user.add", user, **describe_account(user))
    return user


@transaction.atomic
def update_account(*, user: User, email: str | None, password_hash: str | None, by: Actor) -> User:
    """Change an account's address, or give it its first password. None changes nothing."""
    user = change_user(by=by, user=user, email=user.email if email is None else email)
    if password_hash and awaits_password(user):
        user.password = password_hash
        user.save(update_fields=["password"])
        finish_password_change(by=by, user=user)
    return user


def send_welcome(users: Sequence[User]) -> list[str]:
    """Tell users how to sign in for the first time, and return a warning for any mail that was not sent."""
    warnings: list[str] = []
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
