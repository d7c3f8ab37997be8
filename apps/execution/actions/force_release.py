"""Force release: take a table lock away from the step that holds it."""

from collections.abc import Callable
from functools import partial

from apps.connections.models import Connection
from apps.core.db.locks import lock_tenant, retry_on_deadlock
from apps.core.errors import Refused
from apps.engine.worker import handlers
from apps.execution.orchestration.advance import error_boundary
from apps.execution.worker.recovery import choose_settling_agent, name_claim, record_settlement, take_back
from apps.execution.worker.rpc import ask
from apps.locks.models import Lock
from apps.nodes.models import Node
from apps.permissions import audit
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.runs.status import Status
from apps.workflows.confirmations import check_confirmation, fingerprint


@retry_on_deadlock
def force_release(*, member: Member, lock: Lock, confirmation: str = "") -> None:
    """Release a lock. The holder's claim is revoked first, so it cannot commit after the table passes on."""
    member.require(Action.STOP, lock)
    member.require_admin()
    with lock_tenant(member.tenant_id) as now:
        fresh = Lock.objects.filter(pk=lock.pk).first()
        if fresh is None:
            raise Refused("This lock has already been released.")
        if reason := _explain_state(fresh):
            raise Refused(reason)
        check_confirmation(confirmation, fingerprint_lock(fresh))
        record = partial(audit.record, member, "lock.release", fresh, run=fresh.node.run_id)
        if fresh.state == Lock.State.HELD:
            record()
            node = Node.objects.lock().get(pk=fresh.node_id)
            node.status = Status.STOPPING  # so that it is not tried again
            node.save(update_fields=["status"])
            with error_boundary(node.run_id, now):
                take_back(node, now, f"{member} released its lock on {fresh.label}.")
            return
    _recover_now(member, fresh.node, on_send=record)


def fingerprint_lock(lock: Lock) -> str:
    return fingerprint(lock.pk, lock.state, lock.node_id, lock.node.claim)


def explain_no_release(member: Member, lock: Lock) -> str:
    """Return the reason to show on the disabled button, or "" if the member can force the release."""
    return _explain_state(lock) if member.is_admin else "Only an admin can force a release."


def _explain_state(lock: Lock) -> str:
    if lock.state == Lock.State.WAITING:
        return "This run only waits for the table. Stop it to take it out of the queue."
    return "This lock is already being released." if lock.state == Lock.State.RELEASING else ""


def _recover_now(member: Member, node: Node, *, on_send: Callable[[], object]) -> None:
    connection = Connection.objects.filter(tenant=node.tenant_id, name=node.target_connection).first()
    if connection is None:
        raise Refused(
            f"The connection {node.target_connection} is gone, so its ledger cannot be read. Add it again."
        )
    agent = choose_settling_agent(node)
    send = partial(ask, member, connection, agent=agent, on_send=on_send)
    send(handlers.settle, claim=node.claim, then=record_settlement, context=name_claim(node, agent))
