"""Have a worker say which table an input really is, since only its database knows.

Until one has, tables are matched by their connections' addresses and their names.
"""

from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime, timedelta

from apps.connections.calls import Call
from apps.core.db.locks import lock_tenant, retry_on_deadlock
from apps.engine.errors import StepError
from apps.engine.job import Table
from apps.engine.worker import handlers
from apps.engine.worker.requests import Reply, read_answer
from apps.execution.models import TableLoad
from apps.execution.triggers.after.arrivals import MAX_KEPT, Inbox
from apps.execution.worker.rpc import tell
from apps.runs.models import Run
from apps.workflows.models import DEFAULT_AGENT, Input, Schedule
from apps.workflows.validity import get_valid_definition

# The pause grows with the input's age, so that a wrong password is not tried often enough to lock an account.
MIN_PAUSE, MAX_PAUSE = timedelta(minutes=1), timedelta(hours=6)


def ask_workers(inbox: Inbox) -> dict[int, datetime]:
    """Ask about the tables that no worker has identified. Return when to ask again, by schedule."""
    groups, again, tables = defaultdict(list), dict[int, datetime](), inbox.tables
    for one in inbox.inputs:
        if not one.connection or one.connection not in tables.connections or tables.is_identified(one):
            continue
        if _find_next_time(one) <= inbox.now:
            one.asked_at, definition = inbox.now, get_valid_definition(one.schedule.workflow)
            groups[one.connection, (definition and definition.agent) or DEFAULT_AGENT].append(one)
        again[one.schedule_id] = min(_find_next_time(one), again.get(one.schedule_id, inbox.now + MAX_PAUSE))
    for (name, agent), inputs in groups.items():
        ids, names = [one.pk for one in inputs], [one.name for one in inputs]
        Input.objects.filter(pk__in=ids).update(asked_at=inbox.now)
        connection = inbox.tables.connections[name]
        context = {"ids": ids, "location": connection.location}
        tell(
            Call(connection, handlers.identify_tables, {"names": names}, store_identities, context),
            agent=agent,
        )
    return again


def _find_next_time(table: Input) -> datetime:
    if table.asked_at is None:
        return table.created_at
    return table.asked_at + min(max(table.asked_at - table.created_at, MIN_PAUSE), MAX_PAUSE)


def store_identities(reply: Reply, ids: list[int], location: str) -> None:
    try:
        tables = [Table(**one) for one in read_answer(handlers.identify_tables, reply)]
    except StepError:
        return  # It is asked again later.
    if len(tables) == len(ids) and (first := Input.objects.filter(pk__in=ids).first()):
        _store(first.tenant_id, dict(zip(ids, tables, strict=True)), location)


@retry_on_deadlock
def _store(tenant_id: int, found: Mapping[int, Table], location: str) -> None:
    with lock_tenant(tenant_id) as now:
        inbox = Inbox(tenant_id, now)
        for one in (one for one in inbox.inputs if one.pk in found):
            guessed, table = inbox.tables.find_identities(one), found[one.pk]
            one.identity, one.full_name = table.digest, table.name.partition(": ")[2]
            one.location, one.asked_at = location, None
            one.save(update_fields=["identity", "full_name", "location", "asked_at"])
            if one.identity not in guessed:
                _catch_up(inbox, one)
            Schedule.objects.filter(pk=one.schedule_id).update(check_at=now)


def _catch_up(inbox: Inbox, table: Input) -> None:
    """Record the loads that went by while the table was not known under this name."""
    loads = TableLoad.objects.filter(identity=table.identity, node__tenant=table.tenant_id)
    runs = Run.objects.filter(pk__in=loads.values("node__run"), finished_at__gte=table.created_at)
    for run in reversed(runs.select_related("workflow").order_by("-finished_at")[:MAX_KEPT]):
        inbox.record(run, [table])
