from collections.abc import Mapping
from typing import Any

from django.contrib.auth.models import User

from apps.core.db.prepared import insert
from apps.permissions.actors import Actor, get_channel
from apps.permissions.append_only import TENANT_DELETION
from apps.permissions.models import AuditEvent, Channel, Member


def record(member: Member, action: str, subject: object, **details: Any) -> None:
    """Add an entry to the audit trail. Call this inside the transaction that makes the change."""
    event = AuditEvent(
        tenant_id=member.tenant_id,
        actor=str(member),
        channel=member.channel,
        action=action,
        subject=str(subject)[:300],
        details=details,
    )
    insert(event)


def compare(old: Mapping[str, Any] | None, new: Mapping[str, Any]) -> dict[str, Any]:
    """Return an entry's details: the new values, and under `before` the old ones that differ.

    `old` is None for something that is being added. Neither may hold a secret.
    """
    keys = [] if old is None else [key for key in {**old, **new} if old.get(key) != new.get(key)]
    return {**new, "before": {key: old.get(key) for key in keys}} if old is not None and keys else dict(new)


def record_on_site(by: Actor, action: str, subject: object, **details: Any) -> None:
    """Record a change that belongs to no tenant. `by` is None for the command line."""
    _record_in([None], by, action, subject, details)


def count_tenant_deletions(slug: str) -> int:
    return AuditEvent.objects.filter(tenant=None, action=TENANT_DELETION, subject=slug).count()


def record_by_system(tenant_id: int | None, action: str, subject: object, **details: Any) -> None:
    """Record what Towpath did by itself, for a tenant or for the whole site."""
    entry = {"actor": Channel.SYSTEM.label, "channel": Channel.SYSTEM, "action": action, "details": details}
    AuditEvent.objects.create(tenant_id=tenant_id, subject=str(subject)[:300], **entry)


def record_on_account(by: Actor, action: str, user: User, **details: Any) -> None:
    """Record a change to an account in the audit trail of each of the user's tenants."""
    tenants: list[int | None] = list(user.memberships.values_list("tenant", flat=True))
    _record_in(tenants or [None], by, action, user, details)


def _record_in(
    tenants: list[int | None], by: Actor, action: str, subject: object, details: dict[str, Any]
) -> None:
    channel = get_channel(by)
    entry = {"actor": str(by or channel.label), "channel": channel, "action": action, "details": details}
    AuditEvent.objects.bulk_create(
        AuditEvent(tenant_id=tenant, subject=str(subject)[:300], **entry) for tenant in tenants
    )
