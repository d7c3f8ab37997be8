"""What panels watch. Each function takes the panel, and each query reads few rows, from an index.

Whatever a person changes leaves an audit entry, and nearly all else changes with a run. In the site console,
a watch covers every tenant.
"""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from functools import cache
from typing import Any

from apps.execution.agents import LOST_AFTER
from apps.runs.models import COUNT_FIELDS, Run
from apps.runs.status import ACTIVE, Status
from apps.ui.live.watches import Watch
from apps.ui.panels import Watcher

Watchers = Sequence[Watcher]

# A transaction that commits late is seen unless this many later rows have committed before it.
NEWEST = 200
NEWEST_RUNS = 50  # Runs are created one at a time, and an older one that changes is active or audited.
IS_ACTIVE = f"status IN {tuple(map(str, ACTIVE))}"
RUN_STATE = ("id", "status", "started_at", "finished_at", "restarts", "is_routine", "error_code", "warning")
NODE_STATE = ("id", "status", "activity", "lost_at")
SUBSCRIPTION_STATE = (
    *("id", "step", "has_slot", "is_stray", "retired_at", "synced_at"),
    *("retained", "max_retained", "measured_at", "problem", "released_at"),
)
HAS_STARTED = f"status IN {tuple(str(status) for status in ACTIVE if status != Status.QUEUED)}"
HELD_NODES = "nodes_node WHERE lease_until IS NOT NULL"
# They do not show, or change only with other columns.
UNWATCHED = ("trace", "system_steps", "parameters", "attended_until")


def _scope(panel: Any, column: str = "tenant_id") -> tuple[str, tuple[int, ...]]:
    tenant = getattr(panel.request, "tenant", None)
    return (f"{column} = %s", (tenant.pk,)) if tenant else ("true", ())


def _newest(columns: tuple[str, ...], table: str, count: int, owner: str, ids: tuple[int, ...]) -> Watch:
    if not ids:
        return Watch(columns, f"{table} ORDER BY id DESC LIMIT {count}")
    # With `=`, PostgreSQL may read every later row of the site by the primary key.
    rows = f"{table} WHERE {owner} BETWEEN %s AND %s ORDER BY {owner}, id DESC LIMIT {count}"
    return Watch(columns, rows, ids * 2)


def _among_newest(table: str) -> str:
    return f"{table}.id > (SELECT max(id) FROM {table}) - {NEWEST}"


def audit(panel: Any) -> Iterator[Watch]:
    yield _newest(("id",), "permissions_auditevent", NEWEST, "tenant_id", _scope(panel)[1])


def runs(panel: Any) -> Iterator[Watch]:
    """Runs that start, change their status or end, but not their counts meanwhile."""
    scope, ids = _scope(panel)
    yield from _watch_runs("tenant_id", scope, ids)


def sibling_runs(panel: Any) -> Iterator[Watch]:
    """The same, for the workflow of the panel's run."""
    yield from _watch_runs("workflow_id", "workflow_id = %s", (panel.run.workflow_id,))


def _watch_runs(owner: str, scope: str, ids: tuple[int, ...]) -> Iterator[Watch]:
    # Another tool may report a run's counts after its end.
    final = ("id", "status", "finished_at", "undo_status", f"CASE WHEN NOT {IS_ACTIVE} THEN loaded END")
    yield _newest(final, "runs_run", NEWEST_RUNS, owner, ids)
    yield Watch(RUN_STATE, f"runs_run WHERE {IS_ACTIVE} AND {scope}", ids)
    # A run whose outcome was unknown changes when its target answers at last.
    yield Watch(("node_id",), "execution_unsettledclaim")


def counts(panel: Any) -> Iterator[Watch]:
    scope, ids = _scope(panel)
    yield Watch(("id", *COUNT_FIELDS), f"runs_run WHERE {HAS_STARTED} AND {scope}", ids)


def steps(panel: Any) -> Iterator[Watch]:
    """The nodes that workers hold. One that starts and ends between two polls shows by its log."""
    scope, ids = _scope(panel)
    yield Watch(NODE_STATE, f"{HELD_NODES} AND {scope}", ids)
    yield Watch(("id", "log_lines"), f"runs_run WHERE {HAS_STARTED} AND {scope}", ids)


@cache
def _list_run_columns() -> tuple[str, ...]:
    return tuple(f'"{field.column}"' for field in Run._meta.concrete_fields if field.name not in UNWATCHED)


def run(panel: Any) -> Iterator[Watch]:
    """The panel's run and its nodes."""
    yield Watch(_list_run_columns(), "runs_run WHERE id = %s", (panel.run.pk,))
    # The sum keeps the database from reading all of a long loop's nodes by an index on the run.
    yield Watch(NODE_STATE, f"{HELD_NODES} AND run_id + 0 = %s", (panel.run.pk,))


def log(panel: Any) -> Iterator[Watch]:
    lines = "nodes_logline WHERE run_id BETWEEN run.id AND run.id ORDER BY run_id DESC, id DESC"
    columns = ("status", f"(SELECT id FROM {lines} LIMIT 1)")
    yield Watch(columns, "runs_run AS run WHERE id = %s", (panel.run.pk,))


def locks(panel: Any) -> Iterator[Watch]:
    scope, ids = _scope(panel, "(SELECT tenant_id FROM nodes_node WHERE id = node_id)")
    yield Watch(("id", "state"), f"locks_lock WHERE {scope}", ids)


def outbox(panel: Any) -> Iterator[Watch]:
    """The scheduler acts on a run's end a moment later, for dashboards and for `after`."""
    scope, ids = _scope(panel, "(SELECT tenant_id FROM runs_run WHERE id = run_id)")
    table = "execution_runchange"
    yield Watch(("id",), f"{table} WHERE {_among_newest(table)} AND {scope}", ids)


def staleness(panel: Any) -> Iterator[Watch]:
    """Workflows turn stale by the clock. Finding the site's last is far cheaper than the tenant's."""
    last = "workflows_freshness WHERE stale_at <= %s ORDER BY stale_at DESC LIMIT 1"
    yield Watch(("stale_at",), last, (timedelta(),))


def processes(panel: Any) -> Iterator[Watch]:
    """The workers and schedulers that are alive."""
    yield Watch(("id",), "execution_pulse WHERE seen_at > %s ORDER BY id", (LOST_AFTER,))


def silences(panel: Any) -> Iterator[Watch]:
    """When the others were last heard. The times of the living are left out, since each beat moves them."""
    for table in "execution_pulse", "workflows_agent":
        yield Watch(("id", "seen_at"), f"{table} WHERE seen_at <= %s ORDER BY id", (LOST_AFTER,))


def agents(panel: Any) -> Iterator[Watch]:
    """The agents and their tenants. Changes to them go into the site's audit trail, and not a tenant's."""
    scope, ids = _scope(panel)
    columns = ("id", "name", "description", "is_remote", "version", "seen_at IS NULL")
    yield Watch(columns, "workflows_agent ORDER BY id")
    yield Watch(("id",), f"workflows_agent_tenants WHERE {scope} ORDER BY id", ids)


def queues(panel: Any) -> Iterator[Watch]:
    """The nodes that each agent holds or could take. A retry becomes ready by the clock."""
    scope, ids = _scope(panel, "tenant_id + 0")
    ready = f"nodes_node WHERE ready_at <= %s AND {scope} GROUP BY agent ORDER BY agent"
    yield Watch(("agent", "count(*)", "min(ready_at)"), ready, (timedelta(), *ids))
    scope, ids = _scope(panel)
    yield Watch(("id",), f"{HELD_NODES} AND {scope}", ids)


def subscriptions(panel: Any) -> Iterator[Watch]:
    """The steps that follow a log: those of the panel's workflow, if it has one."""
    workflow = getattr(panel, "workflow", None)
    scope, ids = ("workflow_id = %s", (workflow.pk,)) if workflow else _scope(panel)
    yield Watch(SUBSCRIPTION_STATE, f"cdc_subscription WHERE {scope} ORDER BY id", ids)


def exports(panel: Any) -> Iterator[Watch]:
    """The user's own exports."""
    yield Watch(("id", "state", "written"), "exports_export WHERE owner_id = %s", (panel.request.user.pk,))


def incidents(panel: Any) -> Iterator[Watch]:
    # As in `run`, the sum leaves the database only the small index to choose.
    scope, ids = _scope(panel, "tenant_id + 0")
    columns, table = ("id", "run_id", "length(reason)", "is_overtaken"), "alerts_incident"
    yield Watch(columns, f"{table} WHERE closed_at IS NULL AND {scope}", ids)
    yield Watch(("id",), f"{table} WHERE {_among_newest(table)} AND {scope}", ids)


def mutes(panel: Any) -> Iterator[Watch]:
    """Mutes run out by the clock."""
    scope, ids = _scope(panel, "(SELECT tenant_id FROM workflows_workflow WHERE id = workflow_id)")
    yield Watch(("id",), f"alerts_mute WHERE until > %s AND {scope}", (timedelta(), *ids))


def deliveries(panel: Any) -> Iterator[Watch]:
    scope, ids = _scope(panel, "(SELECT tenant_id FROM alerts_channel WHERE id = channel_id)")
    table = "alerts_delivery"
    for which in "due_at IS NOT NULL", _among_newest(table):
        yield Watch(("id", "state", "attempts"), f"{table} WHERE {which} AND {scope}", ids)


def backfills(panel: Any) -> Iterator[Watch]:
    scope, ids = _scope(panel, "tenant_id + 0")
    pending = "(SELECT count(*) FROM runs_backfillday WHERE backfill_id = active.id AND state = 'pending')"
    rows = f"runs_backfill AS active WHERE finished_at IS NULL AND {scope}"
    yield Watch(("id", "stopped_at", pending), rows, ids)


RUNS = (audit, runs)
HEALTH = (*RUNS, staleness)
AGENTS = (agents, processes, silences, queues)
