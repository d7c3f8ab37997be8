"""Reads what tenants have, in a few queries for many of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from django.db.models import QuerySet

from apps.alerts.models import Channel
from apps.connections.models import Allowance, Connection
from apps.permissions.models import Member, Role
from apps.permissions.roles import BUILT_IN_ROLES
from apps.tenants.models import Tenant
from apps.workflows.models import Agent


@dataclass
class Stored:
    tenant: Tenant | None = None
    roles: list[Role] = field(default_factory=list)  # without the built-in ones
    members: list[Member] = field(default_factory=list)
    allowances: list[Allowance] = field(default_factory=list)
    agents: list[Agent] = field(default_factory=list)
    connections: list[Connection] = field(default_factory=list)
    channels: list[Channel] = field(default_factory=list)


def read_tenants(slugs: Sequence[str], *, lock: bool = False) -> dict[str, Stored]:
    """Return those of the tenants that exist. `lock` takes the lock of `lock_definitions` first."""
    tenants = Tenant.objects.select_for_update(no_key=True) if lock else Tenant.objects.all()
    found = list(tenants.filter(slug__in=slugs))
    if not (stored := {tenant.pk: Stored(tenant) for tenant in found}):
        return {}
    rows: dict[str, QuerySet[Any]] = {
        "roles": Role.objects.exclude(name__in=BUILT_IN_ROLES),
        "members": Member.objects.select_related("user", "role").order_by("pk"),
        "allowances": Allowance.objects.order_by("pk"),
        "connections": Connection.objects.all(),
        "channels": Channel.objects.prefetch_related("rules"),
    }
    for name, queryset in rows.items():
        for row in queryset.filter(tenant__in=list(stored)):
            getattr(stored[row.tenant_id], name).append(row)
    for access in (
        Agent.tenants.through.objects.filter(tenant__in=list(stored))
        .select_related("agent")
        .order_by("agent__name")
    ):
        stored[access.tenant_id].agents.append(access.agent)
    return {tenant.slug: stored[tenant.pk] for tenant in found}
