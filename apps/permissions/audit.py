from typing import Any

from apps.permissions.models import AuditEvent, Member


def record(member: Member, action: str, subject: object, **details: Any) -> None:
    """Add to the audit trail. Call it inside the transaction that makes the change."""
    AuditEvent.objects.create(
        tenant_id=member.tenant_id,
        actor=str(member),
        channel=member.channel,
        action=action,
        subject=str(subject)[:300],
        details=details,
    )
