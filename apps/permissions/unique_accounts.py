"""No two accounts share a username or an email address, whatever their capitals.

A site may have stored such pairs already, so this is a lock and a check, and cannot be a unique index.
"""

from collections.abc import Collection

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import Count
from django.db.models.functions import Lower

from apps.core.db.locks import lock_accounts
from apps.core.errors import Invalid
from apps.core.validation import validate_and_save

FIELDS = ("username", "email")


@transaction.atomic
def save_account(user: User, changed: Collection[str] = FIELDS) -> None:
    """Validate and save an account. Only what has `changed` is compared, so a stored pair can be edited."""
    lock_accounts()
    refuse_duplicate(user, changed)
    validate_and_save(user, exclude=["password"])


def refuse_duplicate(user: User, changed: Collection[str] = FIELDS) -> None:
    name = User.normalize_username(user.username)
    if "username" in changed and (other := find_holder("username", name, besides=user)):
        raise Invalid(f"There is already a user named {other}.")
    # Single sign-on finds an account by its address.
    if "email" in changed and (other := find_holder("email", user.email, besides=user)):
        raise Invalid(f"The user {other} has the address “{user.email}” already.")


def find_holder(field: str, text: str, *, besides: User | None = None) -> str:
    """Return the username of an account whose `username` or `email` is this text, or ""."""
    if not text or "\0" in text:  # PostgreSQL raises an error for it, where validation names the cause.
        return ""
    others = User.objects.exclude(pk=besides.pk) if besides and besides.pk else User.objects.all()
    if text.isascii():  # SQLite folds the case of no other letters.
        others = others.filter(**{f"{field}__iexact": text})
    rows = others.values_list("username", field)
    return next((str(name) for name, held in rows if held.lower() == text.lower()), "")


def list_duplicates(field: str, limit: int) -> list[list[str]]:
    """Return the usernames of the accounts that share a `username` or an `email`, in groups."""
    users = User.objects.exclude(**{field: ""}).annotate(folded=Lower(field))
    shared = users.values("folded").annotate(count=Count("pk")).filter(count__gt=1).order_by("folded")
    return [
        sorted(users.filter(folded=text).values_list("username", flat=True))
        for text in shared.values_list("folded", flat=True)[:limit]
    ]
