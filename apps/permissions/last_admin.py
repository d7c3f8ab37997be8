"""Every tenant must keep an admin who can sign in. A site admin may override that, and is then warned."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from django.conf import settings
from django.contrib.auth.hashers import UNUSABLE_PASSWORD_PREFIX
from django.contrib.auth.models import User
from django.db.models import Count, Exists, OuterRef, Q, QuerySet

from apps.core.errors import Refused
from apps.permissions.models import Member
from apps.tenants.models import Requirement, Tenant


def find_working_admins() -> QuerySet[Member]:
    """Return the admins, in all tenants, who can sign in and meet their tenant's sign-in rule."""
    has_password = ~Q(user__password__startswith=UNUSABLE_PASSWORD_PREFIX)
    takes_password = ~Q(tenant__required_sign_in=Requirement.OIDC) | Q(user__is_superuser=True)
    can_sign_in = has_password & takes_password
    if settings.SOCIALACCOUNT_PROVIDERS:
        can_sign_in |= Q(user__socialaccount__isnull=False)
    return Member.objects.filter(can_sign_in, role__is_admin=True, user__is_active=True)


def list_tenants() -> QuerySet[Tenant]:
    """Return every tenant with its `member_count`, and with `has_admin` if one can sign in."""
    has_admin = Exists(find_working_admins().filter(tenant=OuterRef("pk")))
    return Tenant.objects.annotate(member_count=Count("members"), has_admin=has_admin)


def require_another_admin(member: Member, *, without: User) -> None:
    """Refuse to take the admin role from a user, unless another admin can sign in."""
    if member.is_trusted:
        return
    # The lock keeps two admins from removing each other at the same moment.
    locked = Member.objects.select_for_update().filter(tenant=member.tenant, role__is_admin=True)
    admins = {admin.user_id for admin in locked}
    working = set(find_working_admins().filter(tenant=member.tenant).values_list("user", flat=True))
    is_needed = without.pk in working or without.pk == member.user_id
    if without.pk in admins and is_needed and not working - {without.pk}:
        which = " who can sign in" if len(admins) > 1 else ""
        raise Refused(f"{without} is this tenant's only admin{which}. Make someone else an admin first.")


@contextmanager
def report_lost_admins(tenants: Iterable[Tenant]) -> Iterator[list[str]]:
    """Yield a list that, after the block, has a warning for each tenant that lost its last working admin."""
    if not (tenants := list(tenants)):
        yield []
        return
    admins = find_working_admins().filter(tenant__in=tenants)
    before = set(admins.values_list("tenant__slug", flat=True))
    warnings: list[str] = []
    yield warnings
    warnings += (
        f"The tenant {slug} is left with no admin who can sign in. Give one of its members the admin role."
        for slug in sorted(before - set(admins.values_list("tenant__slug", flat=True)))
    )
