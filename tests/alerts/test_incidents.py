from datetime import UTC, datetime, timedelta

import pytest
from django.utils import timezone
from hypothesis import given
from hypothesis import strategies as st

from apps.alerts.models import Incident
from apps.alerts.usual import Load, judge_rows
from apps.alerts.watching import watch_for_alerts
from apps.execution.foreground import run_in_foreground
from apps.execution.models import RunChange
from apps.execution.starting import record_skipped_slot, start_run
from apps.runs.models import Run, Scope
from apps.workflows.models import Schedule
from benchmarks.alerts import simulate
from tests.alerts.conftest import end, tick
from tests.support.api import make_client
from tests.support.cast import LOAD_PRICES, PRICES, apply
from tests.support.pages import add_run, client_for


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
        run_in_foreground(start_run(member=operator, workflow=prices, foreground=True))
        tick()

    (inbox / "prices.csv").unlink()
    run()
    run()
    [alert] = make_client(operator).get("/api/v1/alerts/?state=open").json()["results"]
    assert (alert["kind"], alert["workflow"]) == ("failed", "prices")
    assert "failed at the step load" in client_for(operator).get("/t/acme/alerts/").text

    (inbox / "prices.csv").write_text(PRICES)
    run()
    assert "succeeded" in Incident.objects.get().recovery


@pytest.mark.parametrize("scope", sorted(set(Scope.values) - {"workflow"}))
def test_only_whole_runs_alert(prices, scope):
    end(prices, "failed", scope=scope)
    assert list_open() == []


def test_a_run_with_no_version_alerts_unless_a_later_one_has_been_judged(prices):
    end(prices)
    for age, expected in (60, []), (0, ["failed"]):
        run = add_run(prices, "failed", finished_at=ago(minutes=age))
        Run.objects.filter(pk=run.pk).update(version=None)
        RunChange.objects.create(run_id=run.pk)
        tick()
        assert list_open() == expected


@pytest.mark.parametrize(("rows", "kind"), [(0, "no_rows"), (500, "fewer_rows"), (10_000, "more_rows")])
def test_an_odd_count_alerts_once_there_is_history(prices, rows, kind):
    end(prices, loaded=rows, started_at=ago(days=50))
    assert list_open() == []
    add_history(prices, range(1, 43), loaded=1000)
    end(prices, loaded=rows, started_at=ago())
    assert list_open() == [kind]
    assert "loaded about 1,000" in Incident.objects.get().reason
    end(prices, loaded=1050, started_at=ago())
    assert list_open() == []


def test_a_run_that_reported_no_counts_is_not_an_empty_load(prices):
    add_history(prices, range(1, 15), loaded=1000)
    end(prices, is_counted=False, started_at=ago())
    assert list_open() == []
    end(prices, started_at=ago())
    assert list_open() == ["no_rows"]


@given(st.lists(st.integers(0, 10**6), min_size=7, max_size=7), st.integers(0, 6))
def test_a_week_that_repeats_never_alerts(week, first):
    history = []
    for day in range(first, 45):
        load = Load(datetime(2026, 1, 5, tzinfo=UTC) + timedelta(days=day), week[day % 7])
        verdict = judge_rows(load, history)
        assert not (verdict and verdict.kind)
        history.insert(0, load)


def test_planted_faults_are_caught():
    shares = simulate(0.1, workflows=16)
    assert shares.pop("false") < 0.01
    assert min(shares.values()) > 0.85


def test_rejected_rows_alert_until_a_clean_run(prices):
    end(prices, "warning", received=10, loaded=8, failed=2)
    assert "rejected 2 of 10 rows" in Incident.objects.get(kind="rejected_rows").reason
    end(prices, loaded=10)
    assert list_open() == []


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
    RunChange.objects.create(run_id=last.pk)
    tick()
    assert list_open() == expected
    end(prices)
    assert list_open() == []


def test_finding_no_work_for_unusually_long_alerts(hourly):
    add_history(hourly, range(3, 15))
    add_run(hourly, "no_work", finished_at=ago(hours=2))
    tick()
    assert list_open() == ["no_work"]
    end(hourly)
    assert list_open() == []


def test_an_idle_tick_reads_no_schedule(hourly, django_assert_max_num_queries):
    tick()
    with django_assert_max_num_queries(4) as queries:
        watch_for_alerts()
    assert "schedule" not in str(queries.captured_queries)
