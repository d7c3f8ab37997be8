"""Bearer tokens. Only a digest is stored, so a token is shown only once."""

import hashlib
import secrets
from datetime import datetime, timedelta

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from apps.core.db.prepared import prepared
from apps.core.errors import Invalid, Refused
from apps.core.validation import validate_and_save
from apps.permissions import audit
from apps.permissions.actions import Action
from apps.permissions.members import find_member
from apps.permissions.models import Channel, Member, Token
from apps.tenants.models import Requirement

# Recording every use would turn each read into a write.
USED_AT_INTERVAL = timedelta(minutes=1)


@transaction.atomic
def create_token(
    *,
    member: Member,
    user: User | None = None,
    name: str = "API token",
    read_only: bool = False,
    expires_at: datetime | None = None,
) -> tuple[Token, str]:
    """Create a token for the member or, from the command line, for `user`. Return it with its text."""
    owner = user or member.user
    if member.read_only or (owner.pk != member.user_id and not member.is_trusted):
        member.deny("making tokens for others")
    if find_member(owner, member.tenant) is None:
        raise Invalid(f"{owner} is not a member of {member.tenant.slug}.")
    if expires_at and expires_at <= timezone.now():
        raise Invalid("The expiry lies in the past.")
    if member.expires_at:
        if expires_at and expires_at > member.expires_at:
            raise Invalid(f"A token cannot outlive the one that makes it: {member.expires_at.isoformat()}.")
        expires_at = expires_at or member.expires_at
    text = f"tp_{secrets.token_urlsafe(32)}"
    token = Token(
        tenant=member.tenant,
        user=owner,
        name=name,
        prefix=text[:9],
        digest=digest(text),
        read_only=read_only,
        checks=[Channel.COMMAND] if member.channel == Channel.COMMAND else list(member.checks),
        expires_at=expires_at,
    )
    validate_and_save(token)
    audit.record(member, "token.add", token, owner=str(owner), read_only=read_only)
    return token, text


@transaction.atomic
def revoke_token(*, member: Member, token: Token) -> None:
    member.require(Action.DELETE, token)
    audit.record(member, "token.revoke", token, owner=str(token.user))
    token.delete()


def authenticate(text: str) -> Member | None:
    """Return the token's member, or None if the token is unknown or expired, or its owner has left."""
    now = timezone.now()
    token = next(iter(_read_token(digest(text))), None)
    if token is None or (token.expires_at and token.expires_at <= now):
        return None
    member = find_member(token.user, token.tenant)
    if member is None:
        return None
    if not member.is_trusted and not token.meets(requirement := token.tenant.required_sign_in):
        way = Requirement(requirement).label
        raise Refused(
            f"This tenant requires {way[0].lower()}{way[1:]}, and this token was made without. "
            "Sign in that way, and make a new one."
        )
    member.channel, member.read_only = Channel.API, token.read_only
    member.expires_at, member.checks = token.expires_at, token.checks
    if token.used_at is None or now - token.used_at > USED_AT_INTERVAL:
        Token.objects.filter(pk=token.pk).update(used_at=now)
    return member


def digest(text: str) -> str:
    # A token has 256 random bits, so a slow hash would add nothing.
    return hashlib.sha256(text.encode()).hexdigest()


@prepared
def _read_token(digest: str) -> QuerySet[Token]:
    return Token.objects.select_related("user", "tenant").filter(digest=digest)
