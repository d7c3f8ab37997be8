"""Lifting the limits on wrong passwords, once an account has a new one."""

from django.contrib.auth.models import User


def lift_lockout(user: User) -> None:
    """Forget the wrong passwords that were tried on an account. Wrong codes, and addresses' counts, stay."""
    # Only a process that changes a password needs these.
    from allauth.account.adapter import get_adapter
    from axes.utils import reset

    reset(username=user.username)
    get_adapter()._delete_login_attempts_cached_email(None, username=user.username)
