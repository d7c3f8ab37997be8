"""A back-fill beside the workflow's other runs, and beside its alerts."""

from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from unittest.mock import patch

import pytest
from django.utils import timezone

from apps.alerts.backfills import check_backfills
from apps.alerts.ended_runs import evaluate_ended_runs
from apps.alerts.models import Channel, Delivery, Incident
from apps.alerts.periodic import watch_for_alerts
from apps.alerts.services import dismiss
from apps.core.errors import Refused
from apps.execution.actions.delete import delete_run
from apps.execution.actions.restart.service import restart_run
from apps.execution.actions.start import record_skipped_slot
from apps.execution.backfills.advance import advance_all_backfills
from apps.execution.backfills.calendar import read_calendar
from apps.execution.backfills.progress import explain_wait, read_progress
from apps.execution.backfills.service import Options, plan_backfill, retry_backfill
from apps.execution.triggers import schedule
from apps.execution.triggers.after.start import notice_new_data
from apps.execution.triggers.schedule import fire_schedules
from apps.execution.worker.dispatch import claim_node
from apps.execution.worker.execute import work_on
from apps.runs.models import Run
from apps.workflows.models import Schedule
from tests.support.backfills import finish, march
from tests.support.cast import apply, reload
from tests.support.pages import client_for
from tests.support.races import race
from tests.support.running import run_now, start, work_off

NIGHTLY = "schedule: {every: 1d, enabled: true}"


def fire(daily):
    now = timezone.now()
    (daily.inbox / f"sales-{now.date()}.csv").write_text("day\n99\n")
    Schedule.objects.update(next_slot=now)
    with patch.object(schedule, "database_now", lambda: now):
        fire_schedules()
    return Run.objects.get(trigger="schedule")


def list_open():
    evaluate_ended_runs()
    return sorted(Incident.objects.filter(closed_at=None).values_list("kind", "run__for_date"))


def test_the_scheduled_run_waits_for_the_running_days_and_goes_before_the_rest(daily):
    daily.edit(add=NIGHTLY)
    backfill = daily.start(1, 4, parallel=2)
    nightly = fire(daily)
    # The day that it follows ends first.
    while node := claim_node("default", run=nightly.follows):
        work_on(node)
    assert not nightly.nodes.exists()
    assert f"Waiting for run {nightly.pk}" in explain_wait(daily.member, backfill)
    finish()

    assert (reload(nightly).status, daily.loaded) == ("success", [2, 1, 99, 3, 4])


def test_a_run_that_follows_new_data_goes_before_the_remaining_days(daily):
    step = "{id: note, sql: {connection: warehouse, run: SELECT 1}}"
    source = apply(daily.tenant, f"name: source\nsteps: [{step}]")
    daily.edit(add="after: {workflows: [source], enabled: true}")
    run_now(source, for_date=march(7))
    daily.start(1, 2)
    notice_new_data()
    finish()

    assert daily.loaded == [1, 7, 2]


def test_a_slot_is_not_skipped_for_a_backfill_that_nests_its_workflow(daily):
    daily.edit(add=NIGHTLY)
    daily.workflow = apply(daily.tenant, "name: outer\nsteps: [{id: call, workflow: daily}]")
    daily.start(1, 2)
    fire(daily)
    finish()

    assert daily.loaded == [1, 99, 2]


def test_no_other_run_begins_for_a_date_that_is_being_backfilled(daily):
    daily.remove(1)
    failed = run_now(daily.workflow, for_date=march(1))
    daily.write(1)
    daily.start(1, 1)
    outer = apply(daily.tenant, "name: outer\nsteps: [{id: call, workflow: {name: daily, date: 2024-03-01}}]")

    with pytest.raises(Refused, match="A back-fill is loading 2024-03-01"):
        start(daily.workflow, for_date=march(1))
    with pytest.raises(Refused, match="A back-fill is loading 2024-03-01"):
        restart_run(member=daily.member, run=failed)
    assert start(outer).error_code == "being_backfilled"
    finish()
    assert daily.loaded == [1]


def test_today_is_left_to_a_schedule_that_has_yet_to_run(daily, monkeypatch):
    daily.edit(add=NIGHTLY)
    now = timezone.now()
    Schedule.objects.update(next_slot=now)
    monkeypatch.setattr("apps.execution.backfills.service.database_now", lambda: now)
    options = Options(now.date() - timedelta(1), now.date())

    assert plan_backfill(member=daily.member, workflow=daily.workflow, options=options).to_run == 1


def test_a_scheduler_that_comes_back_repeats_no_day_that_was_backfilled(daily, monkeypatch):
    daily.edit(add=NIGHTLY)
    Schedule.objects.update(next_slot=datetime.fromisoformat("2024-03-01T00:00Z"))
    daily.fill(2, 4)
    monkeypatch.setattr(schedule, "database_now", lambda: datetime.fromisoformat("2024-03-03T12:00Z"))
    fire_schedules()
    assert list(Run.objects.filter(backfill=None).values_list("for_date", "status")) == [
        (march(1), "skipped")
    ]

    # The 4th was loaded before its slot, so a person must judge whether it is complete.
    Run.objects.filter(for_date=march(4)).update(finished_at=datetime.fromisoformat("2024-03-03T13:00Z"))
    monkeypatch.setattr(schedule, "database_now", lambda: datetime.fromisoformat("2024-03-04T00:00Z"))
    fire_schedules()
    work_off()

    assert "A back-fill had already loaded 2024-03-04" in Run.objects.first().warning
    assert daily.loaded == [2, 3, 4]


def test_racing_backfills_schedulers_and_a_manual_run_load_each_day_once(daily):
    def start_by_hand():
        with suppress(Refused):
            start(daily.workflow, for_date=march(1))

    fill = partial(daily.start, parallel=2, reload=True)
    race(partial(fill, 1, 3), partial(fill, 1, 4), start_by_hand, advance_all_backfills)
    race(work_off, work_off, advance_all_backfills, advance_all_backfills)
    finish()

    assert sorted(daily.loaded) == [1, 2, 3, 4]
    assert Run.objects.count() == 4


def test_a_backfills_day_closes_only_the_alerts_of_its_own_date(daily):
    daily.remove(7)
    daily.remove(2)
    tonight = run_now(daily.workflow, for_date=march(7))
    noon = datetime.fromisoformat("2024-03-06T12:00Z")
    skipped = record_skipped_slot(daily.workflow, noon, timezone.now(), "No scheduler was running.")
    before = list_open()
    assert before == [("failed", march(7)), ("skipped_slots", march(6))]

    daily.fill(1, 2)
    assert list_open() == before
    assert not Incident.objects.filter(is_overtaken=True).exists()

    daily.write(7)
    daily.fill(6, 7)
    assert list_open() == []
    assert not reload(tonight).is_unresolved
    assert not reload(skipped).is_unresolved


def test_failed_days_make_one_alert_that_closes_when_they_are_loaded_or_given_up(daily):
    def check():
        check_backfills(timezone.now())
        return list(Incident.objects.filter(closed_at=None).values_list("reason", flat=True))

    Channel.objects.create(tenant=daily.tenant, name="hook", medium="webhook").rules.create()
    daily.remove(1), daily.remove(2)
    backfill = daily.fill(1, 2)
    watch_for_alerts()
    [event] = Delivery.objects.get().events
    assert event["kind"] == "backfill_failed"
    assert event["reason"] == (
        f"{backfill} did not load 2 days: 2024-03-01, 2024-03-02. "
        f"Run {event['run']} failed at the step load: a file is missing (missing_file)."
    )

    daily.write(1)
    run_now(daily.workflow, for_date=march(1))
    [reason] = check()
    assert reason.startswith(f"{backfill} did not load 1 day: 2024-03-02. Run ")
    daily.write(2)
    retry_backfill(member=daily.member, backfill=backfill)
    assert check()
    finish()
    assert (check(), Incident.objects.count()) == ([], 1)

    daily.fill(9, 9)
    assert check()
    dismiss(member=daily.member, incident=Incident.objects.first())
    assert check() == []


@pytest.mark.parametrize(("kind", "bad"), [("rejected_rows", "x"), ("check_warning", "-1")])
def test_days_with_warnings_stand_out_and_are_sent_once(daily, operator, monkeypatch, kind, bad):
    daily.workflow = apply(
        daily.tenant,
        """
        name: careful
        steps:
          - id: load
            copy:
              from: {connection: inbox, path: "sales-{{ run.date }}.csv"}
              to: {connection: warehouse, table: sales, mode: replace, scope: {sold: "{{ run.date }}"}}
              max_error_percent: 60
          - id: positive
            check:
              connection: warehouse
              query: SELECT * FROM sales WHERE day < 0 AND sold = :run_date
              severity: warn
        """,
    )
    daily.warehouse.query("ALTER TABLE sales ADD sold text")
    for day in 1, 3:
        (daily.inbox / f"sales-{march(day)}.csv").write_text(f"day\n{day}\n{bad}\n")
    Channel.objects.create(tenant=daily.tenant, name="hook", medium="webhook").rules.create()
    backfill = daily.start(1, 3)
    with monkeypatch.context() as patch:  # The back-fill gets no further than its first day.
        patch.setattr("apps.execution.backfills.advance._begin_days", lambda *_: None)
        work_off()
    watch_for_alerts()
    run_now(daily.workflow, for_date=march(7))  # After a clean run, a regular run's problem is sent again.
    finish()
    watch_for_alerts()

    [event] = [event for one in Delivery.objects.all() for event in one.events]
    assert (event["kind"], f"back-fill {backfill.pk}" in event["reason"]) == (kind, True)
    assert Incident.objects.get().findings.count() == 2
    page = client_for(operator).get(f"/t/acme/runs/backfills/{backfill.pk}/").text
    assert 'aria-label="2024-03-03: With warnings' in page

    delete_run(member=daily.member, run=Run.objects.get(for_date=march(1)))
    calendar = [day.status for day in read_calendar(daily.member, daily.workflow, march(1), march(3))]
    assert calendar == daily.list_statuses(backfill) == ["warning", "loaded", "warning"]
    [progress] = read_progress([reload(backfill)])
    assert (progress.status, progress.summary) == ("warning", "1 loaded, 2 with warnings")
