"""Idempotency keys: a request starts one run, however often it arrives."""

import hashlib
import json
from collections.abc import Callable
from datetime import timedelta

from apps.core.db.locks import lock_tenant, retry_on_deadlock
from apps.core.errors import Invalid, Refused
from apps.execution.models import StartKey
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.runs.models import Run
from apps.workflows.models import Workflow

MAX_KEY_LENGTH = 200
KEPT_FOR = timedelta(days=7)


def is_repeat(member: Member, workflow: Workflow, key: str | None) -> bool:
    """Return whether this user has sent this key to this workflow before. Refuse a malformed key."""
    if key is None:
        return False
    if not (0 < len(key) <= MAX_KEY_LENGTH and key.isprintable()):
        raise Invalid(f"An Idempotency-Key has 1 to {MAX_KEY_LENGTH} printable characters. A UUID will do.")
    return StartKey.objects.filter(workflow=workflow, user=member.user, key=key).exists()


@retry_on_deadlock
def start_once(
    *, member: Member, workflow: Workflow, key: str | None, request: object, start: Callable[[], Run]
) -> Run:
    """Call `start`, unless this user has sent this key to this workflow before."""
    if key is None:
        return start()
    member.require(Action.RUN, workflow)
    digest = hashlib.sha256(json.dumps(request, sort_keys=True, default=str).encode()).hexdigest()
    owner = {"workflow": workflow, "user": member.user, "key": key}
    with lock_tenant(member.tenant_id) as now:
        StartKey.objects.filter(workflow__tenant=member.tenant_id, used_at__lt=now - KEPT_FOR).delete()
        if not is_repeat(member, workflow, key):
            run = start()
            StartKey.objects.create(**owner, request_digest=digest, run_number=run.pk, used_at=now)
            return run
        first = StartKey.objects.get(**owner)
    if first.request_digest != digest:
        raise Refused("This Idempotency-Key came with another request before. Give each request its own.")
    if found := Run.objects.restrict(member, "view").filter(pk=first.run_number).first():
        return found
    raise Refused(
        f"This request already started run {first.run_number}, which was deleted or which you may not see."
    )
