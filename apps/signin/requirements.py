"""A tenant's sign-in rule: how its members must have signed in."""

from django.conf import settings
from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from apps.core.errors import Refused
from apps.permissions import audit
from apps.permissions.models import Channel, Member, Token
from apps.tenants.models import Requirement, Tenant


def get_provider_name() -> str:
    """Return the name of the site's OpenID Connect provider, or "" if it has none."""
    providers = settings.SOCIALACCOUNT_PROVIDERS.get("openid_connect")
    return str(providers["APPS"][0]["name"]) if providers else ""


def list_stopped_tokens(tenant: Tenant, requirement: str) -> list[Token]:
    unexpired = Q(expires_at=None) | Q(expires_at__gt=timezone.now())
    tokens = tenant.tokens.filter(unexpired, user__is_superuser=False).select_related("user")
    return [token for token in tokens if not token.meets(requirement)]


@transaction.atomic
def set_requirement(*, member: Member, requirement: str) -> None:
    member.require_admin()
    if requirement == Requirement.OIDC and not get_provider_name():
        raise Refused("This site has no OpenID Connect provider. A site admin can set one up.")
    if requirement and not member.is_trusted and requirement not in member.checks:
        way = "a code (see Two-step sign-in, under your name)"
        way = way if requirement == Requirement.TOTP else get_provider_name()
        then = ", and make a new token" if member.channel == Channel.API else ""
        raise Refused(f"That would lock you out. First sign in with {way} yourself{then}.")
    former = Tenant.objects.select_for_update(no_key=True).get(pk=member.tenant_id).required_sign_in
    member.tenant.required_sign_in = requirement
    member.tenant.save(update_fields=["required_sign_in"])
    details = audit.compare({"sign_in": former or "any"}, {"sign_in": requirement or "any"})
    audit.record(member, "tenant.require", member.tenant.slug, **details)
