"""What counts as new data, with real runs."""

from datetime import date, timedelta

import pytest

from apps.engine.programs.catalog import load_programs
from apps.execution.actions.delete import delete_run
from apps.execution.actions.reload_rejects import reload_rejects
from apps.execution.actions.restart.service import restart_run
from apps.execution.actions.set_range import start_range
from apps.execution.actions.undo import undo_run
from apps.execution.actions.verify import start_verify
from apps.execution.worker import rpc
from apps.execution.worker.dispatch import claim_node
from apps.execution.worker.execute import work_on
from apps.permissions.members import command_line_member
from apps.workflows.agents import save_agent
from apps.workflows.models import Input, Schedule
from tests.support.after import add, list_starts, on_table, tick, writing
from tests.support.cast import PRICES, connect, reload
from tests.support.running import read_log, run_now, start, wait_until_ended, work_off
from tests.support.waiting import wait_for

pytestmark = pytest.mark.usefixtures("transactional_db", "warehouse", "unhurried")

COPY = (
    "{id: load, copy: {from: {connection: inbox, path: prices.csv}, "
    "to: {connection: warehouse, table: prices, mode: replace}}}"
)
GATE = "{id: gate, sql: {connection: warehouse, run: SELECT * FROM gate}}"


@pytest.fixture
def drop(inbox):
    """Put a file in the inbox that differs from each one before it."""
    rows = [PRICES]

    def drop():
        rows.append(f"B-{len(rows)},Buoy,1.00\n")
        (inbox / "prices.csv").write_text("".join(rows))

    drop()
    return drop


def count_starts(*workflows):
    counts = [len(list_starts(one)) for one in workflows]
    work_off()
    return counts


def restart(run, **options):
    restart_run(member=command_line_member(run.tenant), run=run, **options)
    work_off()
    return reload(run)


def test_only_new_data_starts_a_run(acme, drop):
    loader = add(acme, "loader", steps=f"{COPY}, {writing('totals')}")
    run_now(loader)  # before anything waits for it
    waiting = [
        add(acme, "by-workflow", "workflows: [loader]"),
        add(acme, "by-copy", on_table("MAIN.Prices")),
        add(acme, "by-sql", on_table("totals")),
    ]
    assert run_now(loader).loaded == 4  # the same file
    drop()
    assert run_now(loader, scope="test").status == "success"
    assert count_starts(*waiting) == [0, 0, 0]

    load = run_now(loader, for_date=date(2024, 5, 6))
    assert count_starts(*waiting) == [1, 1, 1]
    [run] = list_starts(waiting[0])
    assert (run.status, run.causes, run.for_date) == ("success", [load.pk], date(2024, 5, 6))
    assert f"New data came from run {load.pk}." in read_log(run)

    restart(load, node=load.nodes.get(step="write"))
    assert count_starts(*waiting) == [1, 1, 2]


def test_new_data_is_passed_on_by_a_workflow_whose_own_copy_repeats(acme, drop):
    source = add(acme, "source")
    middle = add(acme, "middle", "workflows: [source]", f"{COPY}, {writing('totals')}")
    run_now(middle)
    waiting = [
        add(acme, "by-workflow", "workflows: [middle]"),
        add(acme, "by-sql", on_table("totals")),
        add(acme, "by-copy", on_table("prices")),
    ]
    run_now(source)

    assert count_starts(middle) == [1]
    assert count_starts(*waiting) == [1, 1, 0]


def test_a_load_that_failed_half_way_holds_its_data_until_it_is_finished(acme, drop, warehouse):
    loader, other = add(acme, "loader", steps=f"{COPY}, {GATE}"), add(acme, "other")
    waiting = [
        add(acme, "by-workflow", "workflows: [loader, other]"),
        add(acme, "by-table", f"workflows: [other], {on_table('prices')}"),
    ]
    failed = run_now(loader)
    run_now(other)
    assert (failed.status, count_starts(*waiting)) == ("failed", [0, 0])

    warehouse.query("CREATE TABLE gate (a)")
    restart(failed)
    assert count_starts(*waiting) == [1, 1]

    drop()
    run_now(loader)
    drop()
    warehouse.query("DROP TABLE gate")
    failed = run_now(loader)
    run_now(other)
    assert count_starts(*waiting) == [1, 1]  # although each input has a good run

    warehouse.query("CREATE TABLE gate (a)")
    run_now(loader)  # the same file
    assert count_starts(*waiting) == [2, 2]
    assert failed.pk in list_starts(waiting[1])[-1].causes

    assert restart(failed).status == "success"
    run_now(other)
    assert count_starts(*waiting) == [2, 2]


def test_a_load_that_is_under_way_holds_its_table(acme, drop, warehouse):
    warehouse.query("CREATE TABLE gate (a)")
    loader = add(acme, "loader", steps=f"{COPY}, {GATE}")
    waiting = [add(acme, "by-workflow", "workflows: [loader]"), add(acme, "by-table", on_table("prices"))]
    first = run_now(loader)
    drop()
    second = start(loader)
    work_on(claim_node("default"))

    assert [list_starts(one) for one in waiting] == [[], []]
    work_off()
    assert [[run.causes for run in list_starts(one)] for one in waiting] == [[[first.pk, second.pk]]] * 2


def test_loads_that_always_overlap_hold_a_start_for_a_limited_time(acme, warehouse, monkeypatch):
    warehouse.query("CREATE TABLE gate (a)")
    loader = add(acme, "loader", steps=f"{writing('prices')}, {GATE}")
    report = add(acme, "report", on_table("prices"))
    first = run_now(loader)
    second = start(loader)
    work_on(claim_node("default"))
    assert list_starts(report) == []

    monkeypatch.setattr("apps.execution.triggers.after.start.MAX_OVERLAP", timedelta())
    Schedule.objects.update(check_at=first.queued_at)
    assert list_starts(report) == []  # A load that had begun in time is waited for, however long it takes.

    work_off()
    third = start(loader)
    work_on(claim_node("default"))
    [run] = list_starts(report)
    assert run.causes == [first.pk, second.pk]
    assert f"did not wait for run {third.pk} to end" in read_log(run)
    assert Schedule.objects.get().held_since is None

    work_off()
    assert list_starts(report)[1].causes == [third.pk]


def test_a_nested_workflow_counts_once_the_run_around_it_has_succeeded(acme, drop, warehouse):
    add(acme, "inner", steps=COPY)
    outer = add(acme, "outer", steps=f"{{id: call, workflow: inner}}, {GATE}")
    waiting = [add(acme, "by-workflow", "workflows: [inner]"), add(acme, "by-table", on_table("prices"))]
    run_now(outer)
    assert count_starts(*waiting) == [0, 0]

    warehouse.query("CREATE TABLE gate (a)")
    run_now(outer)
    assert count_starts(*waiting) == [1, 1]


def test_undo_takes_new_data_back_and_deleting_the_run_does_not(acme, drop, answered):
    loader, other = add(acme, "loader", steps=COPY, more="undo: 2"), add(acme, "other")
    run_now(loader)
    report, member = add(acme, "report", "workflows: [loader, other]"), command_line_member(acme)
    drop()
    bad = run_now(loader)
    tick()
    undo_run(member=member, run=bad)
    run_now(other)
    assert reload(bad).undone_at and count_starts(report) == [0]

    drop()
    delete_run(member=member, run=run_now(loader))
    assert count_starts(report) == [1]


def test_a_replicated_table_counts_only_when_it_changes(acme, shop, warehouse):
    shop.query("CREATE TABLE quiet (id integer PRIMARY KEY)")
    shop.query("CREATE TABLE busy (id integer PRIMARY KEY)")
    step = "{id: all, replicate: {from: {connection: shop}, to: {connection: warehouse, prefix: s_}}}"
    mirror = add(acme, "mirror", steps=step)
    waiting = [add(acme, name, on_table(f"s_{name}")) for name in ("quiet", "busy")]
    shop.query("INSERT INTO busy VALUES (1)")
    run_now(mirror)
    assert count_starts(*waiting) == [0, 1]

    assert run_now(mirror).status == "no_work"
    warehouse.query("DELETE FROM s_busy")
    for repair in (False, True):
        assert count_starts(*waiting) == [0, 1]
        start_verify(member=command_line_member(acme), workflow=mirror, repair=repair)
        work_off()
    assert count_starts(*waiting) == [0, 2]


def test_set_range_counts(acme, orders, warehouse):
    run_now(orders)
    waiting = [add(acme, "by-workflow", "workflows: [orders]"), add(acme, "by-table", on_table("orders"))]
    warehouse.query("DELETE FROM orders")

    start_range(member=command_line_member(acme), workflow=orders, start="1", end="3")
    work_off()

    assert count_starts(*waiting) == [1, 1]


def test_a_command_counts_for_what_it_writes_and_holds_it_if_it_fails(acme, settings, tmp_path):
    works, file = tmp_path / "works", tmp_path / "programs.toml"
    file.write_text(f'[commands.build]\nrun = ["/bin/cat", "{works}"]')
    settings.TOWPATH_PROGRAMS = load_programs(file)
    builder = add(
        acme, "builder", steps="{id: it, command: {name: build, connection: warehouse, writes: [made]}}"
    )
    other, report = add(acme, "other", steps=writing("made")), add(acme, "report", on_table("made"))
    assert (run_now(builder).status, run_now(other).status, count_starts(report)) == (
        "failed",
        "success",
        [0],
    )

    works.touch()
    run_now(builder)
    assert count_starts(report) == [1]
    run_now(builder)
    assert count_starts(report) == [2]


def test_reloading_rejected_rows_counts(acme, inbox, warehouse):
    warehouse.query("CREATE TABLE prices (sku text, name text, price real CHECK (price > 10))")
    (inbox / "prices.csv").write_text(PRICES)
    loader = add(acme, "loader", steps=COPY.replace("replace}", "append}, max_error_percent: 50"))
    load = run_now(loader)
    waiting = [add(acme, "by-workflow", "workflows: [loader]"), add(acme, "by-table", on_table("prices"))]
    warehouse.query("DROP TABLE prices")

    reload_rejects(member=command_line_member(acme), node=load.nodes.get())
    work_off()

    assert count_starts(*waiting) == [1, 1]


def test_restarting_a_refused_start_uses_its_data_up(acme):
    save_agent(name="depot", description="", tenants=[acme])
    source, report = add(acme, "source"), add(acme, "report", "workflows: [source]", more="agent: depot")
    save_agent(name="depot", description="", tenants=[])
    run_now(source)
    [refused] = list_starts(report)
    save_agent(name="depot", description="", tenants=[acme])

    restart(refused)
    work_off("depot")

    assert [run.status for run in list_starts(report)] == ["success"]


def test_a_cycle_that_only_a_run_can_show_is_cut(acme):
    source = add(acme, "source", steps=writing("raw"))
    first = add(acme, "first", on_table("raw"))
    queued = add(acme, "queued", steps=writing("{{ target }}"), more="parameters: {target: raw}")
    add(acme, "second", "workflows: [first]", "{id: call, workflow: {name: queued, wait: false}}")
    run_now(source)
    for _ in range(4):
        count_starts(first)

    good, cut = list_starts(first)
    assert (good.status, cut.status, cut.error_code) == ("success", "error", "trigger_cycle")
    assert "`warehouse: raw` comes from a run that this workflow had set off" in cut.error
    assert cut.causes == [queued.runs.get().pk]


def test_a_worker_finds_the_table_behind_another_address_and_schema(acme, globex, depot):
    depot.database.execute("CREATE SCHEMA sales; CREATE TABLE sales.orders (id serial, writer text)")
    name = depot.database.info.dbname
    depot.database.execute(f'ALTER DATABASE "{name}" SET search_path = sales')
    connect(acme, "alias", depot.url.replace("127.0.0.1", "localhost"))
    connect(globex, "depot", depot.url)
    report = add(acme, "report", on_table("Orders", "alias"))
    run_now(depot.add_writer("wrong-schema", then="", table="public.orders"))
    run_now(add(globex, "theirs", steps=writing("sales.orders", "depot")))
    load = run_now(depot.add_writer("ours", then="", table="sales.orders"))
    assert list_starts(report) == []

    rpc.answer_next_request("default")

    assert Input.objects.get().full_name == "sales.orders"
    assert [run.causes for run in list_starts(report)] == [[load.pk]]


def test_a_chain_runs_once_a_scheduler_starts(acme, drop, start_worker, start_scheduler):
    loader = add(acme, "loader", steps=COPY)
    add(acme, "middle", on_table("prices"))
    last = add(acme, "last", "workflows: [loader, middle]")
    run_now(loader)

    start_worker()
    start_scheduler()

    run = wait_until_ended(wait_for(last.runs.first, timeout=90), timeout=90)
    assert (run.status, len(run.causes), last.runs.count()) == ("success", 2, 1)
