"""Only a run that does the same work closes an incident, or sets Last Status."""

from datetime import date, timedelta

import pytest
from django.core.management import call_command

from apps.alerts import evaluate
from apps.alerts.baselines import Verdict
from apps.alerts.models import Delivery, Incident
from apps.alerts.services import find_failures, save_channel, save_rule
from apps.engine.definition.parser import load_definition
from apps.execution.actions.reload_rejects import reload_rejects
from apps.execution.actions.restart.preview import preview_restart
from apps.execution.actions.restart.service import restart_run
from apps.execution.actions.set_range import start_range
from apps.execution.triggers.schedule import fire_schedules
from apps.runs.latest import find_latest_runs
from apps.runs.web.cards import find_cards
from apps.workflows.models import Schedule
from tests.alerts.conftest import tick
from tests.support.api import make_client
from tests.support.cast import PRICES, apply, reload
from tests.support.openlineage import make_event, send
from tests.support.orders import LOAD_ORDERS
from tests.support.pages import add_run, client_for
from tests.support.running import run_now, work_off

pytestmark = pytest.mark.django_db(transaction=True)

MONDAY, TUESDAY, WEDNESDAY = (date(2024, 3, day) for day in (4, 5, 6))
LOAD = """
    name: %s
    parameters: {region: north}
    steps:
      - id: load
        copy:
          from: {connection: inbox, path: "%s"}
          to: {connection: warehouse, table: prices}
          max_error_percent: 50
"""
COUNT = "      - {id: count, %s sql: {connection: warehouse, run: SELECT count(*) FROM counts}}\n"


@pytest.fixture
def look(viewer):
    """A workflow's Last Status, and the runs of its open incidents."""
    api = make_client(viewer)

    def look(workflow):
        tick()
        status = api.get(f"/api/v1/workflows/{workflow}/").json()["last_run"]["status"]
        assert [card.last.status for card in find_cards(viewer) if card.name == workflow.name] == [status]
        return status, [one["run"] for one in api.get("/api/v1/alerts/?state=open").json()["results"]]

    return look


@pytest.fixture
def daily(acme, inbox, warehouse):
    (inbox / f"{TUESDAY}.csv").write_text(PRICES)
    return apply(acme, LOAD % ("daily", "{{ run.date }}.csv"))


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_day_stays_failed_until_that_day_is_loaded(acme, daily, inbox, look, operator, is_nested):
    workflow = apply(acme, "name: outer\nsteps: [{id: inner, workflow: daily}]") if is_nested else daily
    monday = run_now(workflow, for_date=MONDAY)
    assert run_now(workflow, for_date=TUESDAY).status == "success"
    assert look(workflow) == ("failed", [monday.pk])
    assert f"It was for {MONDAY}" in Incident.objects.get().reason

    wednesday = run_now(workflow, for_date=WEDNESDAY)
    for day in MONDAY, WEDNESDAY:
        (inbox / f"{day}.csv").write_text(PRICES)
    assert look(workflow) == ("failed", [wednesday.pk])
    run_now(workflow, for_date=WEDNESDAY)
    assert look(workflow) == ("failed", [monday.pk])

    restart_run(member=operator, run=monday)
    work_off()
    assert look(workflow) == ("success", [])


def test_the_next_day_covers_a_workflow_that_ignores_the_date(prices, inbox, look):
    (inbox / "prices.csv").unlink()
    run_now(prices, for_date=MONDAY)
    (inbox / "prices.csv").write_text(PRICES)
    run_now(prices, for_date=TUESDAY)
    assert look(prices) == ("success", [])


@pytest.mark.parametrize(
    ("step", "is_dated"),
    [
        ("sql: {connection: c, run: 'DELETE FROM t WHERE day = :run_date'}", True),
        ("sql: {connection: c, run: SELECT :day}, with: {day: \"{{ add_days(run['date'], -1) }}\"}", True),
        ("sql: {connection: c, run: SELECT 1}, if: weekday(run.date) == 1", True),
        ("sql: {connection: c, run: SELECT 1}, for_each: {connection: c, query: SELECT :run_date}", True),
        (
            "copy: {from: {connection: c, table: a}, to: {connection: c, table: b}, where: day = :run_date}",
            True,
        ),
        ("workflow: {name: other, parameters: {day: '{{ run.date }}'}}", True),
        ("sql: {connection: c, run: 'SELECT :run_id, run_date FROM t'}", False),
        (
            "workflow: other, on_error: [{id: b, sql: {connection: c, run: SELECT :run_date}}]",
            False,
        ),
    ],
)
def test_every_use_of_the_date_is_found(step, is_dated):
    assert load_definition(f"name: a\nsteps: [{{id: a, {step}}}]").outline.uses_run_date == is_dated


def test_a_failure_after_good_runs_is_sent_although_an_older_one_is_open(daily, tenant_admin):
    channel = save_channel(actor=tenant_admin, name="a", medium="email", recipients=["a@x.test"])
    save_rule(actor=tenant_admin, channel=channel)
    runs = []
    for day in MONDAY, TUESDAY, WEDNESDAY, WEDNESDAY:
        runs.append(run_now(daily, for_date=day).pk)
        tick()

    events = [(one["event"], one["run"]) for one in Delivery.objects.get().events]
    assert events == [("opened", runs[0]), ("opened", runs[2])]


def test_other_parameters_are_other_work_but_a_corrected_default_is_not(acme, inbox, warehouse, look):
    regional = apply(acme, LOAD % ("regional", "{{ region }}.csv"))
    (inbox / "south.csv").write_text(PRICES)
    north = run_now(regional)
    run_now(regional, parameters={"region": "south"})
    assert look(regional) == ("failed", [north.pk])

    run_now(apply(acme, (LOAD % ("regional", "{{ region }}.csv")).replace("north", "south")))
    assert look(regional) == ("success", [])


def test_another_body_is_other_work(acme, warehouse, operator, look):
    intake = apply(
        acme, (LOAD % ("intake", "body.csv")).replace("inbox", "request") + COUNT % "" + "    listener: true"
    )

    def call(body):
        answer = make_client(operator).generic("POST", "/api/v1/workflows/intake/listener/", body, "text/csv")
        work_off()
        return answer.json()["id"]

    first = call(b"id\n1\n")
    warehouse.query("CREATE TABLE counts (n)")
    call(b"id\n2\n")
    assert look(intake) == ("failed", [first])
    call(b"id\n1\n")
    assert look(intake) == ("success", [])


def test_a_range_a_step_or_a_test_changes_nothing(acme, orders, warehouse, tenant_admin, look):
    def run_range():
        run = start_range(member=tenant_admin, workflow=workflow, start="1", end="2")
        work_off()
        return reload(run).status

    workflow = apply(acme, LOAD_ORDERS + COUNT % "")
    failed = run_now(workflow)
    warehouse.query("CREATE TABLE counts (n)")
    others = [
        run_range(),
        run_now(workflow, first_step="count").status,
        run_now(workflow, scope="test").status,
    ]
    assert (others, look(workflow)) == (["success"] * 3, ("failed", [failed.pk]))

    assert run_now(workflow).status == "success"
    warehouse.query("DROP TABLE counts")
    assert (run_range(), look(workflow)) == ("failed", ("success", []))


def test_a_run_that_skips_the_failed_step_is_no_recovery(acme, orders, shop, warehouse, look):
    workflow = apply(acme, LOAD_ORDERS + COUNT % "if: steps.load.rows > 0,")
    failed = run_now(workflow)
    assert (run_now(workflow).status, look(workflow)) == ("success", ("failed", [failed.pk]))
    assert (run_now(workflow).status, look(workflow)) == ("no_work", ("failed", [failed.pk]))

    warehouse.query("CREATE TABLE counts (n)")
    shop.sell(4)
    run_now(workflow)
    assert look(workflow) == ("success", [])


def test_a_failed_day_is_work_even_with_no_new_rows(acme, orders, warehouse, look):
    note = "      - {id: note, sql: {connection: warehouse, run: INSERT INTO days VALUES (:run_date)}}\n"
    workflow = apply(acme, LOAD_ORDERS + note)
    run_now(workflow, for_date=MONDAY)
    warehouse.query("CREATE TABLE days (day)")

    statuses = [run_now(workflow, for_date=day).status for day in (TUESDAY, MONDAY, MONDAY)]

    assert (statuses, look(workflow)) == (["success", "success", "no_work"], ("success", []))


def test_another_days_clean_load_leaves_rejected_rows_open(daily, inbox, warehouse, look):
    warehouse.query("CREATE TABLE prices (sku TEXT, name TEXT, price NUMERIC(10, 2))")
    (inbox / f"{MONDAY}.csv").write_text(PRICES + "A-4,Pump,free\n")
    monday = run_now(daily, for_date=MONDAY)
    run_now(daily, for_date=TUESDAY)
    assert look(daily) == ("success", [monday.pk])

    (inbox / f"{MONDAY}.csv").write_text(PRICES)
    run_now(daily, for_date=MONDAY)
    assert look(daily) == ("success", [])


@pytest.mark.parametrize(
    ("first", "last", "way"),
    [(MONDAY, TUESDAY, "run"), (TUESDAY, MONDAY, "run"), (TUESDAY, MONDAY, "reload")],
)
def test_rejected_rows_stay_open_for_each_day(daily, inbox, warehouse, look, operator, first, last, way):
    warehouse.query("CREATE TABLE prices (sku TEXT, name TEXT, price NUMERIC(10, 2))")
    runs = {}
    for day in MONDAY, TUESDAY, TUESDAY:
        (inbox / f"{day}.csv").write_text(PRICES + "A-4,Pump,free\n")
        runs[day] = run_now(daily, for_date=day)
    assert look(daily)[1] == [runs[TUESDAY].pk]
    warehouse.query("ALTER TABLE prices DROP COLUMN price")
    warehouse.query("ALTER TABLE prices ADD COLUMN price TEXT")

    if way == "run":
        run_now(daily, for_date=first)
    else:
        reload_rejects(member=operator, node=runs[first].nodes.get(kind="copy"))
        work_off()

    assert look(daily)[1] == [runs[last].pk]
    assert Incident.objects.get().reason == (
        f"Run {runs[last].pk} succeeded, but rejected 1 of 4 rows. "
        "The cause: a value is not a number, in the column price. "
        f"It was for {last}, and no later run has done the same work."
    )
    run_now(daily, for_date=last)
    assert look(daily)[1] == []


@pytest.mark.parametrize("steps", [1, 2])
def test_rejected_rows_recover_over_several_reloads(acme, inbox, warehouse, look, operator, steps):
    source = LOAD % ("twice", "prices.csv")
    step = source.partition("steps:\n")[2]
    workflow = apply(acme, source + step.replace("id: load", "id: again") * (steps - 1))
    warehouse.query("CREATE TABLE prices (sku TEXT, price INTEGER)")
    (inbox / "prices.csv").write_text("sku,price\na,1\nb,2\nc,3\nd,1.5\ne,free\n")
    run = run_now(workflow)

    def load_again(node, price_type):
        warehouse.query("ALTER TABLE prices DROP COLUMN price")
        warehouse.query(f"ALTER TABLE prices ADD COLUMN price {price_type}")
        again = reload_rejects(member=operator, node=node)
        work_off()
        return again.nodes.get(kind="copy")

    still_rejecting = [load_again(node, "NUMERIC(20, 2)") for node in run.nodes.filter(kind="copy")]
    assert [(node.received, node.failed) for node in still_rejecting] == [(2, 1)] * steps
    for node in still_rejecting:
        assert look(workflow)[1] == [run.pk]
        load_again(node, "TEXT")
    assert look(workflow)[1] == []


def test_a_volume_alert_stays_open_until_each_day_has_its_rows(daily, inbox, look, monkeypatch):
    # Whatever the history, an empty load is unusual.
    monkeypatch.setattr(evaluate, "check_row_count", lambda load, *_: Verdict("" if load.rows else "no_rows"))
    runs = []
    for day in MONDAY, TUESDAY:
        (inbox / f"{day}.csv").write_text(PRICES.partition("\n")[0])
        runs.append(run_now(daily, for_date=day).pk)
    assert look(daily)[1] == [runs[1]]
    assert {run.pk for run in find_failures(Incident.objects.get())} == set(runs)

    for day, left in (TUESDAY, [runs[0]]), (MONDAY, []):
        (inbox / f"{day}.csv").write_text(PRICES)
        run_now(daily, for_date=day)
        assert look(daily)[1] == left


def test_rejected_rows_from_before_an_upgrade_wait_for_their_day(daily, inbox, warehouse, look):
    warehouse.query("CREATE TABLE prices (sku TEXT, name TEXT, price NUMERIC(10, 2))")
    (inbox / f"{MONDAY}.csv").write_text(PRICES + "A-4,Pump,free\n")
    monday = run_now(daily, for_date=MONDAY)
    tick()
    call_command("migrate", "alerts", "0002", verbosity=0)
    call_command("migrate", verbosity=0)

    run_now(daily, for_date=TUESDAY)

    assert look(daily) == ("success", [monday.pk])


def test_a_job_in_another_namespace_is_other_work(operator):
    def report(uid, kind, second, namespace):
        event = make_event(uid, kind, second, name="dag")
        event["job"]["namespace"] = namespace
        send(operator, event)
        tick()
        return Incident.objects.filter(closed_at=None).count()

    assert report("one", "FAIL", 1, "production") == 1
    assert report("two", "FAIL", 2, "staging") == 1
    assert report("three", "COMPLETE", 3, "staging") == 1
    assert report("four", "COMPLETE", 4, "production") == 0


def test_a_day_that_will_never_load_is_dismissed(daily, operator, look):
    monday = run_now(daily, for_date=MONDAY)
    tick()
    pages, address = client_for(operator), f"/t/acme/alerts/{Incident.objects.get().pk}/dismiss/"
    assert address in pages.get("/t/acme/alerts/").text
    wednesday = run_now(daily, for_date=WEDNESDAY)
    run_now(daily, for_date=TUESDAY)
    tick()

    changed = pages.post(address, {"confirmation": monday.pk}).text
    assert "since this page was opened" in changed and str(MONDAY) in changed and str(WEDNESDAY) in changed
    assert look(daily) == ("failed", [wednesday.pk])

    pages.post(address, {"confirmation": wednesday.pk})
    assert look(daily) == ("success", [])
    assert "has already closed" in pages.get(address).text


def test_days_that_an_outage_skipped_stay_open_until_each_is_loaded(acme, inbox, warehouse, look):
    daily = apply(acme, LOAD % ("daily", "{{ run.date }}.csv") + "    schedule: {every: 1d, enabled: true}")
    today = Schedule.objects.get().next_slot - timedelta(days=1)
    days = [(today - timedelta(days=back)).date() for back in (2, 1, 0)]
    for day in days:
        (inbox / f"{day}.csv").write_text(PRICES)
    Schedule.objects.update(next_slot=today - timedelta(days=2))

    fire_schedules()
    work_off()

    runs = list(daily.runs.order_by("pk"))
    assert [(run.for_date, run.status) for run in runs] == list(
        zip(days, ["skipped", "skipped", "success"], strict=True)
    )
    assert look(daily) == ("success", [runs[1].pk])
    run_now(daily, for_date=days[1])
    assert look(daily) == ("success", [runs[0].pk])
    run_now(daily, for_date=days[0])
    assert look(daily) == ("success", [])


@pytest.mark.parametrize(("mode", "warnings"), [("append", 0), ("replace", 1)])
def test_restarting_an_older_day_warns_only_if_it_overwrites_a_newer(acme, daily, operator, mode, warnings):
    daily = apply(acme, daily.version.source.replace("table: prices", f"table: prices, mode: {mode}"))
    monday = run_now(daily, for_date=MONDAY)
    run_now(daily, for_date=TUESDAY)
    assert len(preview_restart(monday, member=operator).warnings) == warnings


@pytest.mark.parametrize("is_unresolved", [False, True])
def test_a_failure_from_before_an_upgrade_waits_for_its_day_too(daily, inbox, look, is_unresolved):
    monday = run_now(daily, for_date=MONDAY)
    daily.runs.update(work_key=None, is_unresolved=is_unresolved)
    run_now(daily, for_date=TUESDAY)
    assert look(daily)[1] == [monday.pk]

    (inbox / f"{MONDAY}.csv").write_text(PRICES)
    run_now(daily, for_date=MONDAY)
    assert look(daily) == ("success", [])


def test_an_active_run_shows_over_an_old_failure_but_a_card_shows_no_range(daily, viewer):
    add_run(daily, "failed", is_unresolved=True)
    add_run(daily)

    def look():
        return find_latest_runs(viewer, [daily])[daily.pk].run.status, find_cards(viewer)[0].last.status

    assert look() == ("failed", "failed")
    add_run(daily, "running", window={"start": "1", "end": "2"})
    assert look() == ("running", "failed")
    add_run(daily, "queued")
    assert look() == ("queued", "queued")
