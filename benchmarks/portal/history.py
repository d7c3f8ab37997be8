"""A year of made-up history, written by the database itself. Import it after Django is set up.

Every value is a function of the row's number, so two sites of one size hold the same runs.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.db import connection, transaction
from django.utils import timezone

from apps.monitoring.models import FIGURES, QUARTER_SECONDS, Feed, Rollup, Share
from apps.monitoring.rollups import COUNTED_SCOPES, COUNTED_STATUSES
from apps.nodes.models import FileOperation, Node
from apps.permissions.members import command_line_member, set_member
from apps.permissions.provision import create_tenant, create_user, generate_password
from apps.runs.models import Run
from apps.workflows.models import Agent, Version, Workflow

TENANTS = 50
WORKFLOWS = 20  # of each tenant
BIG_TENANT, ZONE = "tenant-00", "Europe/Paris"  # It has three runs in every ten.
ANALYST, SITE_ADMIN = "analyst", "site-admin"  # The first is an operator in the big tenant.
SUBJECTS = ("orders", "customers", "invoices", "stock", "shipments")
YEAR_SECONDS = 365 * 86_400
ACTIVE_RUNS = 40
SOURCE = """name: {}
steps:
  - {{id: extract, copy: {{from: {{connection: shop, table: a}}, to: {{connection: warehouse, table: b}}}}}}
  - {{id: load, copy: {{from: {{connection: shop, table: c}}, to: {{connection: warehouse, table: d}}}}}}
"""


def generate(runs: int, tenants: int = TENANTS, workflows: int = WORKFLOWS) -> None:
    """Fill an empty site. Each run has two nodes, and every tenth a file operation."""
    with transaction.atomic(), without_indexes(Run, Node, FileOperation):
        _add_runs(runs, tenants, workflows, *_add_tenants(tenants, workflows))
        _add_nodes()
    analyse()


def analyse() -> None:
    if connection.vendor == "postgresql":  # Autovacuum does this on a real site.
        _execute("VACUUM ANALYZE")


def add_rollups() -> None:
    """Write the roll-ups of the generated runs in SQL, which is far quicker than the scheduler."""
    if Share.objects.exists():
        return
    is_postgresql = connection.vendor == "postgresql"
    seconds = "extract(epoch FROM finished_at)" if is_postgresql else "strftime('%s', finished_at)"
    scopes, statuses = (tuple(map(str, values)) for values in (COUNTED_SCOPES, COUNTED_STATUSES))
    owners = {"tenant": "tenant_id", "workflow": "workflow_id"}
    origin = owners | {name: name for name in ("type", "starter", "source")}
    grouped = f"monitoring_share GROUP BY {', '.join(origin.values())}"
    with transaction.atomic(), without_indexes(Share, Rollup):
        insert_rows(
            Share,
            f"runs_run WHERE scope IN {scopes} AND status IN {statuses}",
            **owners,
            **{name: name for name in FIGURES if name != "undone"},
            run_id="id",
            type="type_id",
            starter="coalesce(starter_id, 0)",
            source="'shop'",
            quarter=f"CAST({seconds} AS bigint) / {QUARTER_SECONDS}",
            is_failure="status IN ('failed', 'error')",
        )
        sums = {name: f"sum({name})" for name in FIGURES}
        insert_rows(Rollup, f"{grouped}, quarter ORDER BY quarter", **origin, **sums, quarter="quarter")
        insert_rows(Feed, grouped, **origin)
    if is_postgresql:
        _execute("ANALYZE monitoring_share, monitoring_rollup, monitoring_feed")


def _add_tenants(count: int, each: int) -> tuple[int, int]:
    """Returns the ids of the first workflow and of the analyst."""
    tenants = [create_tenant(slug=f"tenant-{number:02}", time_zone=ZONE) for number in range(count)]
    create_user(username=SITE_ADMIN, password=generate_password(), site_admin=True)
    analyst = create_user(username=ANALYST, password=generate_password())
    set_member(member=command_line_member(tenants[0]), user=analyst, role="operator")
    Agent.objects.create(name="basement", description="On the premises").tenants.set(tenants)
    workflows = Workflow.objects.bulk_create(
        Workflow(tenant=tenant, name=f"{SUBJECTS[n % 5]}-{n:02}", type_id="lake" if n % 4 else "warehouse")
        for tenant in tenants
        for n in range(each)
    )
    for version in Version.objects.bulk_create(
        Version(workflow=one, number=1 + one.pk % 3, source=SOURCE.format(one.name)) for one in workflows
    ):
        version.workflow.version = version
    Workflow.objects.bulk_update(workflows, ["version"])
    return workflows[0].pk, analyst.pk


def _dice(sides: int, salt: int, number: str = "n") -> str:
    """SQL for a number below `sides` that looks unrelated to those of other salts."""
    mixed = f"(({number} * {1_000_003 + 7_919 * salt}) % 2147483647)"
    return f"({mixed} * {mixed} % 2147483647 % {sides})"


def _choose(dice: str, *shares: tuple[int, str], otherwise: str) -> str:
    """SQL for the value of the first bound that the dice is below."""
    cases = " ".join(f"WHEN {dice} < {bound} THEN {value}" for bound, value in shares)
    return f"CASE {cases} ELSE {otherwise} END"


def _add_runs(count: int, tenants: int, each: int, first_workflow: int, analyst: int) -> None:
    is_postgresql = connection.vendor == "postgresql"
    at = "to_timestamp({})" if is_postgresql else "datetime({}, 'unixepoch')"
    start = f"({int(timezone.now().timestamp())} - 600 - ({count} - n) * {YEAR_SECONDS} / {count})"
    active = f"n > {count - ACTIVE_RUNS}"
    tenant = f"CASE WHEN n % 10 < 3 THEN 0 ELSE 1 + {_dice(tenants - 1, 1)} END"
    numbers = f"""
        WITH RECURSIVE numbers(n) AS
            (SELECT CAST(1 AS bigint) UNION ALL SELECT n + 1 FROM numbers WHERE n < {count})
        SELECT n, {start} AS began, 1 + {_dice(60, 2)} * {_dice(60, 3)} AS seconds, {_dice(1000, 4)} AS luck,
            {_dice(100, 5)} AS origin,
            {first_workflow} + {each} * {tenant} + {_dice(each, 6)} AS workflow
        FROM numbers LIMIT {count}"""
    statuses = ((30, "'failed'"), (32, "'error'"), (40, "'cancelled'"), (45, "'skipped'"), (80, "'warning'"))
    errors = (
        (20, "'Connection warehouse timed out after ' || seconds || ' seconds.'"),
        (32, "'Row ' || n || ' has a duplicate key.'"),
    )
    ending = _choose("luck", *statuses, otherwise="'success'")
    json = "jsonb" if is_postgresql else "text"
    never_ran = f"(luck BETWEEN 40 AND 44 AND NOT {active})"
    length = "seconds * interval '1 second'" if is_postgresql else "seconds * 1000000"
    parameters = """'{"region": "region-' || (n % 40) || '"}'"""
    insert_rows(
        Run,
        f"({numbers}) AS drawn JOIN workflows_workflow w ON w.id = drawn.workflow ORDER BY n",
        tenant="w.tenant_id",
        workflow="w.id",
        workflow_name="w.name",
        version="w.version_id",
        type="w.type_id",
        status=f"CASE WHEN {active} THEN 'running' ELSE {ending} END",
        error=_choose("luck", *errors, otherwise="''"),
        queued_at=at.format("began"),
        started_at=f"CASE WHEN NOT {never_ran} THEN {at.format('began')} END",
        finished_at=f"CASE WHEN NOT {active} THEN {at.format('began + seconds')} END",
        duration=f"CASE WHEN NOT {active} AND NOT {never_ran} THEN {length} END",
        for_date=f"date({at.format('began')})",
        received=_dice(100_000, 7),
        loaded=_dice(100_000, 7),
        trigger=_choose(
            "origin", (5, "'browser'"), (15, "'api'"), (20, "'listener'"), otherwise="'schedule'"
        ),
        starter=f"CASE WHEN origin < 2 AND w.id < {first_workflow + each} THEN {analyst} END",
        started_by=_choose(
            "origin", (2, f"'{ANALYST}'"), (15, "'user-' || w.tenant_id"), otherwise="'Towpath'"
        ),
        scope=_choose("origin", (1, "'test'"), (3, "'single_node'"), otherwise="'workflow'"),
        restarts=_choose(_dice(100, 8), (2, "1"), otherwise="0"),
        agent=_choose(_dice(100, 9), (5, "'basement'"), otherwise="'default'"),
        external_id="CASE WHEN origin BETWEEN 5 AND 14 THEN 'ticket-' || n ELSE '' END",
        note=_choose(_dice(1000, 10), (2, "'Checked with finance'"), otherwise="''"),
        parameters=f"CAST(CASE WHEN origin < 15 THEN {parameters} ELSE '{{}}' END AS {json})",
    )


def _add_nodes() -> None:
    same = {name: f"r.{name}" for name in ("queued_at", "started_at", "finished_at", "duration", "agent")}
    insert_rows(
        Node,
        "runs_run r CROSS JOIN (SELECT 'extract' AS step UNION ALL SELECT 'load') AS steps",
        **same,
        run="r.id",
        tenant="r.tenant_id",
        version="r.version_id",
        step="step",
        path="step",
        kind="'copy'",
        status="CASE WHEN step = 'load' THEN r.status ELSE 'success' END",
        error="CASE WHEN step = 'load' THEN r.error ELSE '' END",
        received="CASE WHEN step = 'load' THEN r.received ELSE 0 END",
        loaded="CASE WHEN step = 'load' THEN r.loaded ELSE 0 END",
        watermark_after="CASE WHEN step = 'load' THEN CAST(r.id * 7 AS text) ELSE '' END",
    )
    insert_rows(
        FileOperation,
        f"nodes_node WHERE step = 'load' AND {_dice(10, 11, 'run_id')} = 0",
        run="run_id",
        node="id",
        at="queued_at",
        operation="'read'",
        connection="'inbox'",
        path="'incoming/batch-' || run_id || '.csv'",
    )


def insert_rows(model: Any, source: str, /, **given: str) -> None:
    """Each field that is not given as SQL gets the model's default."""
    fields = [field for field in model._meta.concrete_fields if not (field.primary_key or field.generated)]
    defaults = {
        field.name: field.get_db_prep_save(field.get_default(), connection)
        for field in fields
        if field.name not in given
    }
    columns = ", ".join(connection.ops.quote_name(field.column) for field in fields)
    values = ", ".join(given[one.name].replace("%", "%%") if one.name in given else "%s" for one in fields)
    select = f"SELECT {values} FROM {source.replace('%', '%%')}"
    _execute(f"INSERT INTO {model._meta.db_table} ({columns}) {select}", list(defaults.values()))


@contextmanager
def without_indexes(*models: Any) -> Iterator[None]:
    """Building an index at the end is many times quicker than keeping it up."""
    tables = ", ".join(f"'{model._meta.db_table}'" for model in models)
    if connection.vendor == "postgresql":
        _execute("SET LOCAL session_replication_role = replica")  # No foreign key is checked.
        _execute("SET LOCAL maintenance_work_mem = '512MB'; SET LOCAL work_mem = '256MB'")
        listing = f"SELECT indexname, indexdef FROM pg_indexes WHERE tablename IN ({tables})"
    else:
        listing = f"SELECT name, sql FROM sqlite_master WHERE type = 'index' AND tbl_name IN ({tables})"
    indexes = [(name, sql) for name, sql in _execute(listing) if sql and "UNIQUE" not in sql]
    for name, _ in indexes:
        _execute(f'DROP INDEX "{name}"')
    yield
    for _, sql in indexes:
        _execute(sql)


def _execute(sql: str, values: list[Any] | None = None) -> list[Any]:
    with connection.cursor() as cursor:
        cursor.execute(sql, values)
        return cursor.fetchall() if cursor.description else []
