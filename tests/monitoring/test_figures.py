from datetime import UTC, date, datetime, timedelta
from io import StringIO
from zoneinfo import ZoneInfo

import pytest
from django.core.management import call_command
from django.db import transaction
from django.utils import timezone
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from apps.engine.monitor import Counts
from apps.execution.actions.delete import delete_run, erase_runs
from apps.execution.actions.restart.service import restart_run
from apps.execution.actions.start import start_run
from apps.execution.orchestration.advance import finish_node
from apps.execution.orchestration.finish import Outcome
from apps.execution.worker.dispatch import claim_node
from apps.monitoring.figures import MemberDashboard
from apps.monitoring.models import Rollup
from apps.monitoring.periods import cover_days, cover_last_day
from apps.monitoring.rollups import rebuild, update_rollups
from apps.nodes.models import Node
from apps.permissions.roles import save_role
from apps.runs.models import Run
from apps.runs.status import Status
from apps.tenants.models import Tenant
from tests.support.api import make_client
from tests.support.cast import apply, join
from tests.support.pages import add_node, add_run, client_for
from tests.support.tables import Page

COPY = "{id: load, copy: {from: {connection: %s, path: a.csv}, to: {connection: warehouse, table: a}}}"
SQL = "{id: tidy, sql: {connection: warehouse, run: SELECT 1}}"
BY = ("source", "workflow")
EVENTS = st.tuples(
    st.sampled_from(["run", "run", "restart", "retype", "delete", "fold"]),
    st.integers(0, 5),
    st.lists(st.tuples(st.booleans(), st.integers(0, 99), st.integers(0, 9)), min_size=3, max_size=3),
)


def define(tenant, name, kind, *steps):
    return apply(tenant, f"name: {name}\ntype: {kind}\nsteps: [{', '.join(steps)}]")


def work_off(outcomes):
    for succeeds, loaded, failed in outcomes:
        if node := claim_node("default"):
            counts = Counts(received=loaded + failed + 1, loaded=loaded * succeeds, skipped=1, failed=failed)
            status = Status.SUCCESS if succeeds else Status.FAILED
            finish_node(Node.objects.get(pk=node.pk), Outcome(status, counts), timezone.now())


def look(member):
    return MemberDashboard(member, cover_last_day(timezone.now(), UTC))


def sum_figures(rows, loaded="ingested"):
    return [sum(getattr(row, name) for row in rows) for name in ("received", loaded, "skipped", "failed")]


@pytest.fixture
def cast(acme, inbox, warehouse, tenant_admin):
    """Two limited members and three workflows. Each example is rolled back, so all can share them."""
    save_role(member=tenant_admin, name="lake", grants={"lake": ["view"]})
    save_role(member=tenant_admin, name="own", grants={"lake": ["view", "run"]}, own_runs_only=True)
    payroll = define(acme, "payroll", "warehouse", COPY % "inbox")
    plain = define(acme, "plain", "lake", COPY % "inbox", SQL)
    outer = define(acme, "outer", "lake", COPY % "inbox", "{id: call, workflow: {name: payroll}}")
    return join(acme, "lake", "lake"), join(acme, "own", "own"), [plain, outer, payroll]


@settings(max_examples=12, suppress_health_check=list(HealthCheck))
@given(events=st.lists(EVENTS, min_size=4, max_size=9))
def test_totals_equal_the_runs_that_each_viewer_may_see(acme, cast, tenant_admin, outsider, events):
    lake, own, workflows = cast
    with transaction.atomic():
        for event, pick, outcomes in events:
            runs = list(Run.objects.all())
            run = runs[pick % len(runs)] if runs else None
            if event == "fold":
                update_rollups()
            elif event == "run" or not run:
                workflow = workflows[pick % 3]
                workflow.refresh_from_db()
                is_own = pick == 0 and workflow.type_id == "lake"
                start_run(member=own if is_own else tenant_admin, workflow=workflow)
            elif event == "delete":
                update_rollups()
                delete_run(member=tenant_admin, run=run)
            elif run.status == "failed":
                update_rollups()
                if event == "retype":
                    define(acme, "plain", "warehouse", COPY % "inbox", SQL)
                restart_run(member=tenant_admin, run=run, newest=event == "retype")
            work_off(outcomes)
        update_rollups()

        for member in (tenant_admin, lake, own, outsider):
            copies = Node.objects.restrict(member).filter(kind="copy", is_current=True)
            failing = set(
                Run.objects.restrict(member).filter(status="failed").values_list("workflow", flat=True)
            )
            board = look(member)
            for rows in ([board.summarise()], board.list_bars(), *(board.list_lines(by=by) for by in BY)):
                assert sum_figures(rows) == sum_figures(copies, "loaded")
            assert board.summarise().failing == failing
        transaction.set_rollback(True)


def add_load(workflow, loaded, **values):
    run = add_run(workflow, **values)
    add_node(run, "load", run.status, version=workflow.version, received=loaded, loaded=loaded)
    return run


def test_a_rebuild_keeps_what_retention_removed_and_leaves_out_tests(prices, viewer):
    old = add_load(prices, 5)
    add_load(prices, 30)
    for scope in ("test", "reset"):
        add_load(prices, 700, scope=scope)
    rebuild()

    erase_runs([old.pk])
    Rollup.objects.update(loaded=1)
    call_command("rebuild_rollups", stdout=StringIO())

    assert look(viewer).summarise().ingested == 35


def test_a_line_says_which_of_its_records_have_lost_their_runs(prices, viewer):
    old, kept = add_load(prices, 5), add_load(prices, 30, is_routine=True)
    rebuild()
    erase_runs([old.pk])

    page = Page(client_for(viewer).get("/t/acme/monitoring/workflows/prices/"))
    erase_runs([kept.pk])
    emptied = Page(client_for(viewer).get("/t/acme/monitoring/workflows/prices/"))

    assert (page.facts["Ingested"], [row["Ingested"] for row in page.rows]) == ("35", ["30"])
    assert "They received 5 of these records" in page.text
    assert "Retention has removed these runs" in emptied.text


def test_a_line_of_the_console_opens_on_the_same_days(acme, prices, site_admin):
    Tenant.objects.update(time_zone="Pacific/Auckland")
    add_load(prices, 5, finished_at=datetime(2026, 6, 1, 20, tzinfo=UTC))
    rebuild()
    browser = client_for(site_admin)

    page = Page(browser.get("/admin/monitoring/?start=2026-06-01&end=2026-06-01"))
    for _ in ("source", "workflow"):
        page = Page(browser.get(page.rows[0]["link"]))
        assert [row["Ingested"] for row in page.rows] == ["5"]


@pytest.mark.parametrize(
    ("skipped", "failed", "is_down", "shown", "rate"),
    [(48, 0, False, "100%", 1), (35, 13, False, "80%", 0.8), (48, 0, True, "Incomplete", None)],
)
def test_the_rate_leaves_out_skipped_rows_and_is_never_whole_beside_a_failure(
    prices, viewer, skipped, failed, is_down, shown, rate
):
    counts = {"received": 100, "loaded": 52, "skipped": skipped, "failed": failed}
    add_node(add_run(prices), "load", version=prices.version, **counts)
    if is_down:
        add_load(prices, 0, status="failed")
    rebuild()

    page = Page(client_for(viewer).get("/t/acme/monitoring/"))
    total = make_client(viewer).get("/api/v1/monitoring/").json()["total"]

    assert page.facts["Ingested rate"] == page.rows[0]["Ingested rate"] == shown
    assert (total["ingested_rate"], total["rate"]) == (rate, 0.52)


@pytest.mark.parametrize(
    ("zone", "day", "hours"),
    [
        ("Asia/Kolkata", date(2026, 6, 1), 24),
        ("Asia/Kathmandu", date(2026, 6, 1), 24),
        ("Europe/Paris", date(2026, 3, 29), 23),
        ("America/St_Johns", date(2026, 11, 1), 25),
    ],
)
def test_a_day_runs_from_the_tenants_midnight_to_the_next(prices, viewer, zone, day, hours):
    zone, second = ZoneInfo(zone), timedelta(seconds=1)
    start = datetime(day.year, day.month, day.day, tzinfo=zone).astimezone(UTC)
    end = start + timedelta(hours=hours)
    for loaded, moment in ((1, start - second), (20, start), (300, end - second), (4000, end)):
        add_load(prices, loaded, finished_at=moment)
    rebuild()

    hourly = MemberDashboard(viewer, cover_days(day, day, zone)).list_bars()
    daily = MemberDashboard(viewer, cover_days(day - timedelta(1), day + timedelta(1), zone)).list_bars()

    assert [bar.ingested for bar in hourly] == [20, *[0] * (hours - 2), 300]
    assert [bar.ingested for bar in daily] == [1, 320, 4000]


def test_the_api_groups_and_filters(acme, prices, viewer):
    add_load(prices, 3)
    failed = add_run(define(acme, "tidy", "lake", SQL), "failed")
    rebuild()
    client = make_client(viewer)

    def ask(query, key="source"):
        return [line[key] for line in client.get(f"/api/v1/monitoring/?{query}").json()["results"]]

    assert ask("") == ["-", "inbox"]
    assert ask("q=FOLDER") == ask("category=files") == ["inbox"]
    assert ask("failures=true&by=workflow", "last_failed_run") == [failed.pk]
    assert {"PostgreSQL", "SQLite"} < set(databases := ask("kinds=all&category=database", "kind"))
    assert "Folder" not in databases
    assert ask("source=inbox", "targets") == [["warehouse: prices"]]
    for wrong in ("start=2026-02-02&end=2026-02-01", "start=0001-01-01", "period=1y", "perod=7d"):
        assert client.get(f"/api/v1/monitoring/?{wrong}").status_code == 400
