"""Find, add, change and remove a tenant's members."""

from django.contrib.auth.models import AnonymousUser, User
from django.db import transaction
from django.db.models import Q, QuerySet

from apps.core.db.prepared import prepared
from apps.permissions import audit
from apps.permissions.actors import Actor, SiteAdmin, get_channel, get_user
from apps.permissions.last_admin import require_another_admin
from apps.permissions.models import Channel, Invitation, Member, Role, Token
from apps.permissions.roles import find_role
from apps.tenants.models import Suspended, Tenant


def find_member(user: User | AnonymousUser, tenant: Tenant) -> Member | None:
    """Return the user's membership of the tenant, or None. A site admin is an admin of every tenant."""
    if not isinstance(user, User) or not user.is_active or tenant.deleting_since:
        return None
    if user.is_superuser:
        return make_trusted_member(tenant, Channel.BROWSER, user)
    for member in _read_member(tenant.pk, user.pk):
        member.tenant, member.user = tenant, user
        return member
    return None


@prepared
def _read_member(tenant_id: int, user_id: int) -> QuerySet[Member]:
    return Member.objects.select_related("role").filter(tenant=tenant_id, user=user_id)


def find_member_by_slug(user: User, slug: str) -> Member | None:
    """Return what `find_member` does, in one query, since every page and poll asks."""
    if user.is_superuser:
        return next((find_member(user, tenant) for tenant in _read_tenant(slug)), None)
    for member in _read_member_by_slug(slug, user.pk) if user.is_active else ():
        member.user = user
        return member
    return None


@prepared
def _read_tenant(slug: str) -> QuerySet[Tenant]:
    return Tenant.objects.filter(slug=slug).order_by()


@prepared
def _read_member_by_slug(slug: str, user_id: int) -> QuerySet[Member]:
    members = Member.objects.select_related("role", "tenant")
    return members.filter(tenant__slug=slug, tenant__deleting_since=None, user=user_id)


def find_tenants(user: User) -> QuerySet[Tenant]:
    tenants = Tenant.objects.filter(deleting_since=None)
    return tenants if user.is_superuser else tenants.filter(members__user=user)


def command_line_member(tenant: Tenant) -> Member:
    return act_as(None, tenant)


def act_as(by: Actor, tenant: Tenant) -> Member:
    """Return the member through which a site admin, or the command line, acts in a tenant."""
    if tenant.deleting_since:
        raise Suspended(f"The tenant {tenant.slug} is being deleted, which cannot be undone.")
    member = make_trusted_member(tenant, get_channel(by), get_user(by))
    if isinstance(by, SiteAdmin):
        member.read_only, member.expires_at, member.checks = by.read_only, by.expires_at, by.checks
    return member


def make_trusted_member(tenant: Tenant, channel: str, user: User | None = None) -> Member:
    member = Member(tenant=tenant, role=Role(tenant=tenant, name="admin", is_admin=True))
    if user:
        member.user = user
    member.channel, member.is_trusted = channel, True
    return member


@transaction.atomic
def set_member(*, member: Member, user: User, role: str) -> Member:
    """Add a user to the acting member's tenant, or change their role there."""
    member.require_admin()
    chosen = find_role(member.tenant, role)
    if not chosen.is_admin:
        require_another_admin(member, without=user)
    before = _read_role(member.tenant, user)
    changed, created = Member.objects.update_or_create(
        tenant=member.tenant, user=user, defaults={"role": chosen}
    )
    # Otherwise an invitation that they still hold would replace this role with its own.
    member.tenant.invitations.filter(email=user.email.lower()).delete()
    if before and not chosen.is_admin:
        # Otherwise those that they sent would work again if they became an admin again.
        Invitation.objects.filter(tenant=member.tenant, sender=user).lapsed().delete()
    details = audit.compare(before, {"role": role})
    audit.record(member, "member.add" if created else "member.change", user, **details)
    return changed


@transaction.atomic
def remove_member(*, member: Member, user: User) -> None:
    member.require_admin()
    require_another_admin(member, without=user)
    before = _read_role(member.tenant, user)
    Member.objects.filter(tenant=member.tenant, user=user).delete()
    # Otherwise the old tokens would work again if the user were added back.
    Token.objects.filter(tenant=member.tenant, user=user).delete()
    member.tenant.invitations.filter(Q(sender=user) | Q(email=user.email.lower())).delete()
    audit.record(member, "member.remove", user, **audit.compare(before, {}))


def _read_role(tenant: Tenant, user: User) -> dict[str, str] | None:
    found = Member.objects.select_for_update().filter(tenant=tenant, user=user).first()
    return {"role": found.role.name} if found else None
