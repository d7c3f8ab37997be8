"""The invariants to check once the faults have stopped. Collecting the data is a separate step."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from apps.runs.status import ACTIVE, ENDED_WELL
from benchmarks.soak.site import Site, query
from benchmarks.soak.workflows import APPENDERS, MIRRORS, REPLICATED

Rows = list[tuple[Any, ...]]
LIST_ACTIVE = f"""
    SELECT 'run', id, status FROM runs_run WHERE status IN {tuple(map(str, ACTIVE))} UNION ALL
    SELECT 'node', id, status FROM nodes_node
    WHERE status IN {tuple(map(str, ACTIVE))} OR lease_until IS NOT NULL OR ready_at IS NOT NULL
"""
LIST_SESSIONS = """
    SELECT state, query FROM pg_stat_activity WHERE backend_type = 'client backend'
      AND pid <> pg_backend_pid() AND state_change < now() - interval '2s'
"""
ADD_UP_LOADED = """
    SELECT slug, step, sum(loaded) FROM nodes_node JOIN tenants_tenant t ON t.id = tenant_id GROUP BY 1, 2
"""
# Only a remote agent's process has an @ in its name.
AGENT_WORK = """
    SELECT w.name, coalesce(sum(n.received) FILTER (WHERE n.worker LIKE '%@%'), 0)::int
    FROM workflows_workflow w LEFT JOIN runs_run r ON r.workflow_id = w.id
    LEFT JOIN nodes_node n ON n.run_id = r.id GROUP BY 1 ORDER BY 1
"""
COUNT_LOST = """
    SELECT count(*) FILTER (WHERE agent = 'default'), count(*) FILTER (WHERE agent <> 'default')
    FROM nodes_node WHERE lost_at IS NOT NULL OR losses > 0
"""


@dataclass
class Evidence:
    mirrors: dict[str, tuple[Rows, Rows]] = field(default_factory=dict)  # a source's rows, and its target's
    appends: dict[str, tuple[int, int]] = field(default_factory=dict)  # rows counted as loaded, and found
    visits: Rows = field(default_factory=list)  # each run of `nightly` may leave one
    active: Rows = field(default_factory=list)
    locks: Rows = field(default_factory=list)
    slots: Rows = field(default_factory=list)
    api_runs: tuple[int, int] = (0, 0)  # asked for, and started
    last_runs: Rows = field(default_factory=list)
    own_faults: Rows = field(default_factory=list)
    deaths: list[str] = field(default_factory=list)
    large_copies: list[str] = field(default_factory=list)  # what went wrong when they were broken off
    sessions: Rows = field(default_factory=list)  # that steps have left on the tenants' server
    tracebacks: int = 0
    deadlocks: int = 0  # that the portal's server logged
    lost_nodes: tuple[int, int] = (0, 0)  # by workers, and by the remote agent
    agent_rows: dict[str, int] = field(default_factory=dict)  # that the agent read, by workflow
    agent_hits: dict[str, int] = field(default_factory=dict)  # how often each of its faults met its nodes


def gather(site: Site, api_runs: list[int], last_runs: list[int]) -> Evidence:
    def ask(sql: str, *parameters: object) -> Rows:
        return query(site.portal_url, sql, *parameters)

    for service in site.services:
        service.note_deaths()
    evidence = Evidence(
        active=ask(LIST_ACTIVE),
        locks=ask("SELECT label, state FROM locks_lock"),
        slots=ask("SELECT workflow_id, slot FROM runs_run WHERE trigger = 'schedule'"),
        api_runs=(len(api_runs), ask("SELECT count(*) FROM runs_run WHERE trigger <> 'schedule'")[0][0]),
        last_runs=ask("SELECT id, status, error FROM runs_run WHERE id = ANY(%s)", last_runs),
        own_faults=ask("SELECT id, trace FROM nodes_node WHERE error_code = 'internal_error'"),
        deaths=[death for service in site.services for death in service.deaths],
        tracebacks=sum(
            one.output.count("Traceback (") for service in site.services for one in service.history
        ),
        deadlocks=site.portal.process.read_log().count("deadlock detected"),
        lost_nodes=ask(COUNT_LOST)[0],
        agent_rows=dict(ask(AGENT_WORK)),
    )
    loaded = Counter({(slug, step): int(rows) for slug, step, rows in ask(ADD_UP_LOADED)})
    for tenant in site.tenants:
        found = {
            table: query(tenant.warehouse_url, f"SELECT {columns} FROM {tenant.name_target(table)}")
            for table, (columns, _) in (MIRRORS | {"visits": ("run", "")}).items()
        }
        evidence.visits += found["visits"]
        for table, (_, source) in MIRRORS.items():
            wanted = query(site.shop_url, source.format(slug=tenant.slug))
            evidence.mirrors[f"{tenant.slug}.{table}"] = wanted, found[table]
        for table, steps in APPENDERS.items():
            counted = sum(loaded[tenant.slug, step] for step in steps)
            evidence.appends[f"{tenant.slug}.{table}"] = counted, len(found[table])
    for tenant in site.archivists:
        rows = "SELECT id, length(note) FROM "
        found_rows = query(tenant.warehouse_url, rows + tenant.name_target("archive"))
        evidence.mirrors[f"{tenant.slug}.archive"] = query(site.shop_url, rows + "archive"), found_rows
        for table in REPLICATED:
            copy = f"log_of_{table}"
            found_rows = query(
                tenant.warehouse_url, f"SELECT {MIRRORS[table][0]} FROM {tenant.name_target(copy)}"
            )
            wanted = evidence.mirrors[f"{tenant.slug}.{table}"][0]
            evidence.mirrors[f"{tenant.slug}.{copy}"] = wanted, found_rows
    evidence.sessions = query(site.shop_url, LIST_SESSIONS)
    return evidence


def find_violations(evidence: Evidence) -> Iterator[str]:
    for table, (source, target) in evidence.mirrors.items():
        if missing := Counter(source) - Counter(target):
            yield f"{table} lacks {missing.total()} rows, such as {next(iter(missing))}."
        if extra := Counter(target) - Counter(source):
            yield f"{table} has {extra.total()} rows too many, such as {next(iter(extra))}."
    for table, (counted, found) in evidence.appends.items():
        if counted != found:
            yield f"The portal counts {counted} rows loaded into {table}, which has {found}."
    yield from (f"A step of run {run} committed twice." for (run,) in _find_repeated(evidence.visits))
    yield from (f"The {what} {pk} is still {status}." for what, pk, status in evidence.active)
    yield from (f"The lock on {label} is still {state}." for label, state in evidence.locks)
    yield from (f"Workflow {pk} fired twice for {slot}." for pk, slot in _find_repeated(evidence.slots))
    if not evidence.slots:
        yield "No schedule fired."
    asked, started = evidence.api_runs
    if asked != started:
        yield f"The API was asked for {asked} runs, and started {started}."
    for pk, status, error in evidence.last_runs:
        if status not in ENDED_WELL:
            yield f"Run {pk} met no fault, but ended as {status}: {error}"
    yield from (f"Node {pk} met a fault in Towpath:\n{trace}" for pk, trace in evidence.own_faults)
    yield from (f"A process died unasked: {death}" for death in evidence.deaths)
    yield from evidence.large_copies
    yield from (f"A session was left {state}, after {sql}" for state, sql in evidence.sessions)
    if evidence.tracebacks:
        yield f"The processes logged {evidence.tracebacks} tracebacks."
    if evidence.deadlocks:
        yield f"The portal's database logged {evidence.deadlocks} deadlocks."
    for holder, count in zip(("worker", "agent"), evidence.lost_nodes, strict=True):
        if not count:
            yield f"The faults hit nothing: no node lost its {holder}."
    yield from (
        f"The agent read no row for {name}." for name, rows in evidence.agent_rows.items() if not rows
    )
    for kind, hits in evidence.agent_hits.items():
        if not hits:
            yield f"The fault `{kind}` never met a node of the agent."


def _find_repeated(rows: Rows) -> Rows:
    return [row for row, count in Counter(rows).items() if count > 1]
