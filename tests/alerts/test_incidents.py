from datetime import UTC, datetime, timedelta

import pytest
from django.utils import timezone
from hypothesis import given
from hypothesis import strategies as st

from apps.alerts import history
from apps.alerts.baselines import Load, check_row_count
from apps.alerts.ended_runs import evaluate_ended_runs
from apps.alerts.models import Incident, Watch
from apps.alerts.overdue import delete_expired
from apps.alerts.periodic import watch_for_alerts
from apps.execution.actions.reload_rejects import reload_rejects
from apps.execution.actions.start import record_skipped_slot
from apps.execution.models import Consumer
from apps.execution.outbox import find_pending, publish_end
from apps.interop.openlineage.intake import mark_silent_runs
from apps.runs.models import Run, Scope
from apps.workflows.models import Schedule
from benchmarks.portal.alerts import simulate
from tests.alerts.conftest import end, tick
from tests.support.api import make_client
from tests.support.cast import LOAD_PRICES, PRICES, apply
from tests.support.openlineage import make_event, send
from tests.support.pages import add_run, client_for
from tests.support.running import run_now, work_off


def list_open():
    return sorted(Incident.objects.filter(closed_at=None).values_list("kind", flat=True))


def ago(**length):
    return timezone.now() - timedelta(**length)


def add_history(workflow, days, **values):
    for day in sorted(days, reverse=True):
        run = add_run(workflow, started_at=ago(days=day), finished_at=ago(days=day), **values)
    return run


@pytest.fixture
def hourly(acme, prices):
    return apply(acme, LOAD_PRICES + "    schedule: {every: 1h, enabled: true}\n")


@pytest.mark.django_db(transaction=True)
def test_a_real_failure_shows_once_with_no_set_up_and_recovers(prices, inbox, operator):
    def run():
        run_now(prices)
        tick()

    (inbox / "prices.csv").unlink()
    run()
    run()
    latest = Run.objects.first()
    [alert] = make_client(operator).get("/api/v1/alerts/?state=open").json()["results"]
    assert (alert["kind"], alert["workflow"]) == ("failed", "prices")
    assert alert["run"] == latest.pk
    pages = client_for(operator)
    assert f"Run {latest.pk} failed at the step load" in pages.get("/t/acme/").text
    assert "matches prices.csv" in pages.get("/t/acme/alerts/").text

    (inbox / "prices.csv").write_text(PRICES)
    run()
    assert "succeeded" in Incident.objects.get().recovery
    assert "All alerts" not in pages.get("/t/acme/").text


@pytest.mark.parametrize("scope", sorted(set(Scope.values) - {"workflow", "verify"}))
def test_only_whole_runs_alert(prices, scope):
    end(prices, "failed", scope=scope)
    assert list_open() == []


def test_a_job_that_runs_elsewhere_alerts_and_recovers(operator):
    def report(uid, kind, second, **values):
        send(operator, make_event(uid, kind, second, **values))
        tick()
        return list_open()

    assert report("one", "START", 1, name="dag") == []
    assert report("task", "FAIL", 2, parent="one", error="Out of memory") == []
    assert report("one", "FAIL", 3, name="dag") == ["failed"]
    assert "failed at the step task" in Incident.objects.get().reason
    assert "Out of memory" in client_for(operator).get("/t/acme/alerts/").text
    assert report("three", "COMPLETE", 30, name="dag") == []
    assert report("two", "FAIL", 20, name="dag") == []  # It comes late, after a later run went well.
    assert report("three", "FAIL", 29, name="dag") == ["failed"]  # It comes after its own COMPLETE.


def test_a_job_that_goes_silent_elsewhere_alerts(operator, settings):
    send(operator, make_event("dag"))
    settings.TOWPATH_SILENT_HOURS = 0
    mark_silent_runs()
    tick()
    assert "has stopped reporting (silent)" in Incident.objects.get().reason


def test_runs_evaluated_together_open_and_close_in_their_order(prices):
    runs = [add_run(prices, status) for status in ("failed", "success", "failed", "failed", "success")]
    for run in runs:
        publish_end(run.pk, run.status)
    runs.pop().delete()
    tick()
    assert list(Incident.objects.with_state().values_list("run", "state")) == [
        (runs[3].pk, "open"),
        (runs[0].pk, "recovered"),
    ]


def test_a_normal_run_costs_one_query_for_its_history(prices, django_assert_max_num_queries):
    for _ in range(20):
        publish_end(add_run(prices, loaded=5).pk, "success")
    with django_assert_max_num_queries(20 + 14):
        evaluate_ended_runs()
    assert not find_pending(Consumer.ALERTS).exists()


def test_a_frequent_workflow_is_compared_with_its_hour_in_earlier_weeks(prices, monkeypatch):
    monkeypatch.setattr(history, "RECENT_RUNS", 8)
    noon = ago(days=1).replace(hour=12, minute=30)
    for weeks in range(6, 0, -1):
        add_run(prices, started_at=noon - timedelta(weeks=weeks), loaded=5000)
    for hours in range(8, 0, -1):
        add_run(prices, started_at=noon - timedelta(hours=hours), loaded=100)
    end(prices, started_at=noon, loaded=100)
    assert "about 5,000" in Incident.objects.get(kind="fewer_rows").reason


def test_only_long_recovered_incidents_are_deleted(prices):
    for status in "failed", "success", "failed":
        end(prices, status)
    delete_expired(ago(days=-399))
    assert Incident.objects.count() == 2
    delete_expired(ago(days=-401))
    assert Incident.objects.get().closed_at is None


@pytest.mark.parametrize(("rows", "kind"), [(0, "no_rows"), (500, "fewer_rows"), (10_000, "more_rows")])
def test_an_unusual_count_alerts_once_there_is_history(prices, rows, kind):
    end(prices, loaded=rows, started_at=ago(days=50))
    assert list_open() == []
    add_history(prices, range(1, 43), loaded=1000)
    end(prices, loaded=rows, started_at=ago())
    assert list_open() == [kind]
    assert "loaded about 1,000" in Incident.objects.get().reason
    end(prices, loaded=1050, started_at=ago())
    assert list_open() == []


@pytest.mark.parametrize(
    ("copied", "sql", "said"), [(40, 9000, "It loaded 0 rows"), (0, 0, "It wrote 0 rows")]
)
def test_the_rows_of_sql_count_only_where_nothing_is_copied(prices, copied, sql, said):
    def count(copied, sql):
        return {"received": copied + sql, "loaded": copied + sql, "sql_received": sql, "sql_loaded": sql}

    add_history(prices, range(1, 43), **count(copied, 9000))
    end(prices, **count(0, sql), started_at=ago())
    assert said in Incident.objects.get(kind="no_rows").reason


def test_undone_loads_are_no_baseline(prices):
    add_history(prices, range(43, 85), received=1000, loaded=1000)
    add_history(prices, range(1, 43), received=9000, loaded=9000, undo_status="undone")
    end(prices, received=9000, loaded=9000, started_at=ago())
    assert "loaded about 1,000" in Incident.objects.get(kind="more_rows").reason


def test_a_run_that_reported_no_counts_is_not_an_empty_load(prices):
    add_history(prices, range(1, 43), loaded=1000)
    end(prices, is_counted=False, started_at=ago())
    assert list_open() == []
    end(prices, started_at=ago())
    assert list_open() == ["no_rows"]


@given(st.lists(st.integers(0, 10**6), min_size=7, max_size=7), st.integers(0, 6))
def test_a_week_that_repeats_never_alerts(week, first):
    loads = []
    for day in range(first, 45):
        load = Load(datetime(2026, 1, 5, tzinfo=UTC) + timedelta(days=day), week[day % 7])
        verdict = check_row_count(load, loads)
        assert not (verdict and verdict.kind)
        loads.insert(0, load)


def test_injected_anomalies_are_caught():
    shares = simulate(0.1, workflows=16)
    assert shares.pop("false") < 0.01
    assert min(shares.values()) > 0.85


def test_rejected_rows_alert_until_a_clean_run(prices):
    end(prices, "warning", received=10, loaded=8, failed=2)
    assert "rejected 2 of 10 rows" in Incident.objects.get(kind="rejected_rows").reason
    end(prices)
    assert list_open() == ["rejected_rows"]
    end(prices, received=10, loaded=10)
    assert list_open() == []


def test_loading_the_rejected_rows_again_is_a_recovery(transactional_db, acme, inbox, warehouse, operator):
    warehouse.query("CREATE TABLE prices (price INTEGER)")
    (inbox / "prices.csv").write_text("price\n1\nmany\n")
    run = run_now(apply(acme, LOAD_PRICES.replace("replace}", "append}\n          max_error_percent: 60")))
    tick()
    warehouse.query("ALTER TABLE prices RENAME TO old")
    warehouse.query("CREATE TABLE prices AS SELECT CAST(price AS TEXT) AS price FROM old")
    reload_rejects(member=operator, node=run.nodes.get(kind="copy"))
    work_off()
    tick()
    assert "loaded the rejected rows" in Incident.objects.get().recovery


def test_a_slot_that_nothing_started_is_late(hourly):
    Schedule.objects.update(next_slot=ago(minutes=20))
    tick()
    assert list_open() == ["late"]
    Schedule.objects.update(next_slot=ago(minutes=-40))
    run = add_run(hourly, "queued", queued_at=ago(minutes=20))
    tick()
    assert list_open() == ["late"]
    Run.objects.filter(pk=run.pk).update(status="running", started_at=ago())
    tick()
    assert (list_open(), Incident.objects.count()) == ([], 1)


def test_a_long_run_alerts_while_it_runs(prices):
    run = add_run(prices, "running", started_at=ago(minutes=30))
    tick()
    assert list_open() == []
    add_history(prices, range(1, 7), duration=timedelta(minutes=10))
    tick()
    assert list_open() == ["too_long"]
    Run.objects.filter(pk=run.pk).update(status="success")
    tick()
    assert list_open() == []


def test_skipped_slots_alert_until_a_later_slot_runs(hourly):
    for age in 3, 2:
        record_skipped_slot(hourly, ago(minutes=age), ago(), "Run 1 had not ended.")
    end(hourly, slot=ago(minutes=4))
    assert list_open() == ["skipped_slots"]
    end(hourly, slot=ago(minutes=1))
    assert (list_open(), Incident.objects.count()) == ([], 1)


@pytest.mark.parametrize(("silent_days", "expected"), [(3, []), (5, ["missing"])])
def test_a_silence_longer_than_its_weekends_is_a_missing_run(prices, silent_days, expected):
    last = add_history(prices, [silent_days + day for day in range(21) if day % 7 < 5])
    Run.objects.update(trigger="api")
    publish_end(last.pk, last.status)
    tick()
    assert list_open() == expected
    end(prices)
    assert list_open() == []


def test_a_real_start_with_no_work_is_noticed(transactional_db, orders):
    assert [run_now(orders).status for _ in range(2)] == ["success", "no_work"]
    tick()
    assert Watch.objects.get().is_idle


def test_finding_no_work_for_unusually_long_alerts(hourly):
    add_history(hourly, range(3, 15))
    end(hourly, "no_work", finished_at=ago(hours=2))
    assert list_open() == ["no_work"]
    end(hourly)
    assert list_open() == []


@pytest.mark.parametrize("is_enabled", [True, False])
def test_a_schedule_is_never_missing_and_a_paused_one_is_left_alone(hourly, is_enabled):
    add_history(hourly, range(3, 15))
    Schedule.objects.update(is_enabled=is_enabled)
    end(hourly, "success" if is_enabled else "no_work", finished_at=ago(days=2))
    assert (list_open(), Watch.objects.get().look_at) == ([], None)


def test_an_idle_tick_reads_no_schedule(hourly, django_assert_max_num_queries):
    tick()
    with django_assert_max_num_queries(4) as queries:
        watch_for_alerts()
    assert "schedule" not in str(queries.captured_queries)
