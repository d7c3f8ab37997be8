"""Bearer tokens. Only a digest is stored, so a token is shown only once."""

import hashlib
import secrets
from datetime import datetime, timedelta

from django.contrib.auth.models import User
from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from apps.core.db.prepared import prepared
from apps.core.errors import Invalid, Refused
from apps.core.validation import validate_and_save
from apps.permissions import audit
from apps.permissions.actions import Action
from apps.permissions.actors import Actor, SiteAdmin
from apps.permissions.members import find_member
from apps.permissions.models import Channel, Member, Token
from apps.tenants.models import Requirement, Tenant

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
    token = Token(tenant=member.tenant, user=owner, name=name, read_only=read_only, expires_at=expires_at)
    text = _issue(token, member)
    audit.record(member, "token.add", token, **_describe(token))
    return token, text


@transaction.atomic
def create_site_token(
    *,
    by: SiteAdmin | None = None,
    user: User,
    name: str = "API token",
    read_only: bool = False,
    expires_at: datetime | None = None,
) -> tuple[Token, str]:
    """Create a site token for its maker or, from the command line, for any site admin."""
    if by and (by.read_only or by.user != user):
        raise PermissionDenied("A site token is made by its owner, and not with a read-only token.")
    # The lock keeps a demotion, which revokes the user's site tokens, from missing this one.
    if not _is_site_admin(User.objects.select_for_update(no_key=True).get(pk=user.pk)):
        raise Invalid(f"{user} is not an active site admin, so cannot have a site token.")
    token = Token(user=user, name=name, read_only=read_only, expires_at=expires_at)
    text = _issue(token, by)
    audit.record_on_site(by, "site_token.add", token, **_describe(token))
    return token, text


def _issue(token: Token, maker: Member | SiteAdmin | None) -> str:
    """Save a token that grants no more than its maker has, and return its text."""
    if token.expires_at and token.expires_at <= timezone.now():
        raise Invalid("The expiry lies in the past.")
    if maker and maker.expires_at:
        if token.expires_at and token.expires_at > maker.expires_at:
            raise Invalid(f"A token cannot outlive the one that makes it: {maker.expires_at.isoformat()}.")
        token.expires_at = token.expires_at or maker.expires_at
    text, token.prefix, token.digest = generate("tp_")
    token.checks = list(maker.checks) if maker and maker.channel != Channel.COMMAND else [Channel.COMMAND]
    validate_and_save(token)
    return text


def _describe(token: Token) -> dict[str, object]:
    expires = token.expires_at.isoformat(timespec="seconds") if token.expires_at else "never"
    return {"owner": str(token.user), "read_only": token.read_only, "expires": expires}


def generate(kind: str) -> tuple[str, str, str]:
    """Return a new token's text, the start of it that may be shown later, and its digest."""
    text = kind + secrets.token_urlsafe(32)
    return text, text[: len(kind) + 6], digest(text)


def list_site_tokens() -> QuerySet[Token]:
    return Token.objects.filter(tenant=None).select_related("user")


@transaction.atomic
def revoke_token(*, member: Member, token: Token) -> None:
    member.require(Action.DELETE, token)
    audit.record(member, "token.revoke", token, **_describe(token))
    token.delete()


@transaction.atomic
def revoke_site_token(*, by: Actor = None, token: Token) -> None:
    if list_site_tokens().filter(pk=token.pk).delete()[0]:
        audit.record_on_site(by, "site_token.revoke", token, **_describe(token))


def authenticate(text: str) -> Member | SiteAdmin | None:
    """Return who a token acts as, or None if it is unknown or expired, or its owner has lost their place."""
    now = timezone.now()
    token = next(iter(_read_token(digest(text))), None)
    if token is None or (token.expires_at and token.expires_at <= now):
        return None
    caller = _find_member(token, token.tenant) if token.tenant else _find_site_admin(token)
    if caller and (token.used_at is None or now - token.used_at > USED_AT_INTERVAL):
        Token.objects.filter(pk=token.pk).update(used_at=now)
    return caller


def _find_member(token: Token, tenant: Tenant) -> Member | None:
    member = find_member(token.user, tenant)
    if member is None:
        return None
    if not member.is_trusted:
        member.tenant.require_active()
    if not member.is_trusted and not token.meets(requirement := tenant.required_sign_in):
        way = Requirement(requirement).label
        raise Refused(
            f"This tenant requires {way[0].lower()}{way[1:]}, and this token was made without. "
            "Sign in that way, and make a new one."
        )
    member.channel, member.read_only = Channel.API, token.read_only
    member.expires_at, member.checks = token.expires_at, token.checks
    return member


def _find_site_admin(token: Token) -> SiteAdmin | None:
    if not _is_site_admin(token.user):
        return None
    return SiteAdmin(token.user, Channel.API, token.read_only, token.expires_at, token.checks)


def _is_site_admin(user: User) -> bool:
    return user.is_active and user.is_superuser


def digest(text: str) -> str:
    # A token has 256 random bits, so a slow hash would add nothing.
    return hashlib.sha256(text.encode()).hexdigest()


@prepared
def _read_token(digest: str) -> QuerySet[Token]:
    return Token.objects.select_related("user", "tenant").filter(digest=digest)
