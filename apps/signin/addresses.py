"""A user's own change of email address. The account gets it only once a link mailed to it has been used.

Single sign-on, invitations and password resets all trust an account's address, so no unconfirmed one is kept.
"""

from datetime import timedelta

from django.contrib.auth.models import User
from django.core import signing
from django.db import transaction
from django.urls import reverse
from django.utils.crypto import salted_hmac

from apps.core.db.locks import lock_accounts
from apps.core.errors import Invalid, Refused
from apps.core.mail import make_link, send_mail
from apps.permissions import audit
from apps.permissions.unique_accounts import find_holder, save_account

LIFETIME = timedelta(hours=1)
GONE = "This link has expired, has been used, or is for another account than the one that is signed in."


def send_confirmation(*, user: User, email: str) -> None:
    """Mail a link to the address. Whether another account has it is told only to whoever reads that."""
    if email == user.email:
        raise Invalid("That is your address already.")
    key = signing.dumps(email, salt=_salt(user))
    text = (
        f"The user {user} asked to use this address on Towpath. If that is you, confirm it within an hour:"
        f"\n\n{make_link(reverse('confirm_email', args=[key]))}\n\nOtherwise you need do nothing.\n"
    )
    if error := send_mail([email], "Confirm your address on Towpath", text).error:
        raise Refused(error)


def read_key(user: User, key: str) -> str:
    """Return the address that a link confirms. Only its own user can, so nobody is tricked into it."""
    try:
        return str(signing.loads(key, salt=_salt(user), max_age=LIFETIME))
    except signing.BadSignature:
        raise Refused(GONE) from None


def confirm_address(*, user: User, key: str) -> str:
    with transaction.atomic():
        lock_accounts()
        user = User.objects.select_for_update(no_key=True).get(pk=user.pk)
        former, user.email = user.email, read_key(user, key)
        if find_holder("email", user.email, besides=user):
            raise Refused("Another account has this address. Sign in to that one, or ask a site admin.")
        save_account(user, changed=())
        details = audit.compare({"email": former}, {"email": user.email})
        audit.record_on_account(user, "user.change", user, fields=["email"], **details)
    if former:
        text = f"{user} now has the address {user.email}. If you did not change it, tell a site admin.\n"
        send_mail([former], "Your address on Towpath was changed", text)
    return user.email


def _salt(user: User) -> str:
    """A link stops working when the account's address or password changes."""
    return salted_hmac(__name__, f"{user.pk} {user.email} {user.password}", algorithm="sha256").hexdigest()
