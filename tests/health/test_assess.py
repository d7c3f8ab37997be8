import os
from datetime import date, timedelta
from importlib import import_module

import pytest
from django.apps import apps
from django.db import transaction
from django.utils import timezone

from apps.execution.actions.reset import reset_workflow
from apps.execution.actions.restart.service import restart_run
from apps.execution.actions.undo import undo_run
from apps.execution.backfills.service import Options, start_backfill
from apps.execution.orchestration.freshness import record_end
from apps.execution.triggers.schedule import fire_schedules
from apps.health import periodic
from apps.health.assess import assess, classify, explain
from apps.permissions.members import command_line_member
from apps.runs.models import Run
from apps.tenants.models import Tenant
from apps.workflows.archive import archive_workflow
from apps.workflows.freshness import replan_outdated
from apps.workflows.models import Freshness, Schedule, Version, Workflow
from apps.workflows.schedules import switch_schedule
from tests.support import stack
from tests.support.after import add, deliver, tick
from tests.support.backfills import finish
from tests.support.cast import LOAD_PRICES, PRICES, apply, reload
from tests.support.health import apply_with, judge
from tests.support.openlineage import make_event, send
from tests.support.orders import LOAD_ORDERS
from tests.support.pages import add_run, add_workflow
from tests.support.races import held, in_background, wait_until_blocked
from tests.support.running import run_now, start, work_off

pytestmark = pytest.mark.django_db(transaction=True)

DAILY = "expect: {max_age: 26h}"
HOURLY = "schedule: {every: 1h, enabled: true}"
MERGE = LOAD_PRICES.replace("mode: replace", "mode: merge, key: sku")
NEW_FILES = LOAD_PRICES.replace("replace}", "append}\n          incremental: {files: true}")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (LOAD_PRICES, "loaded the same file again"),
        (MERGE, "same file again"),
        (NEW_FILES, "found nothing new"),
        (MERGE + "          incremental: {column: price, lookback: 100}\n", "found nothing new"),
    ],
    ids=["replace", "merge", "new files", "cursor"],
)
def test_a_touched_resent_or_renamed_file_is_not_new_data(acme, inbox, warehouse, source, cause):
    prices, file = apply_with(acme, DAILY, source=source.replace("prices.csv", '"*.csv"')), inbox / "a.csv"
    assert (judge(prices).health, judge(prices, hours=27).health) == ("never_run", "stale")

    def drop(path, text, age):
        path.write_text(text)
        os.utime(path, (age, age))
        return run_now(prices)

    first = drop(file, PRICES, 1e9)
    drop(file, PRICES, 1.1e9)
    file.unlink()
    again = drop(inbox / "b.csv", PRICES, 1.2e9)

    late = judge(prices, hours=27)
    assert (judge(prices).health, judge(prices).data_as_of) == ("ok", first.new_data_at)
    assert (late.health, late.run_id, late.is_unhealthy) == ("stale", again.pk, True)
    assert cause in late.reason
    (inbox / "b.csv").unlink()
    changed = drop(inbox / "c.csv", PRICES.replace("7.25", "8.00"), 1.3e9)
    assert judge(prices).data_as_of == changed.new_data_at > first.new_data_at


def test_the_age_outlives_the_runs_and_counts_when_expect_is_added(acme, orders):
    loaded, _ = run_now(orders), run_now(orders)
    Run.objects.all().delete()
    assert judge(orders, days=30).health == "ok"

    late = judge(apply_with(acme, DAILY, source=LOAD_ORDERS), hours=27)

    assert (late.health, late.data_as_of, late.run_id) == ("stale", loaded.new_data_at, None)
    assert late.find_url("acme") == "/t/acme/workflows/orders/"
    assert judge(apply(acme, LOAD_ORDERS), days=30).health == "ok"


def test_a_late_file_is_named_while_it_is_awaited_and_once_the_run_has_failed(
    acme, inbox, warehouse, operator
):
    failed = run_now(prices := apply_with(acme, DAILY))
    found = judge(prices)
    assert (found.health, found.run_id, found.error_code) == ("failing", failed.pk, "missing_file")
    assert "at the step load: No file in connection inbox matches prices.csv" in found.reason
    restart_run(member=operator, run=failed)
    assert judge(prices).reason == f"Run {failed.pk} failed, and is being restarted."
    (inbox / "prices.csv").write_text(PRICES)
    work_off()
    assert judge(prices).health == "ok"

    run_now(apply_with(acme, DAILY, source=LOAD_PRICES.replace(".csv", "2.csv, wait_for: 2d")))
    assert judge(prices, hours=27).reason.endswith("It is waiting for prices2.csv.")


def test_a_schedule_that_is_off_is_paused_until_it_breaks_an_expectation(acme, prices, operator):
    run_now(prices := apply_with(acme, "schedule: {every: 1h}"))
    assert judge(prices).reason == "Its schedule has not been switched on."
    for enabled in (True, False):
        switched = switch_schedule(member=operator, workflow=prices, enabled=enabled)
    cause = f"Its schedule was switched off by operator on {switched.switched_at:%Y-%m-%d %H:%M} UTC."
    paused = judge(prices, days=30)
    assert (paused.health, paused.reason, paused.is_unhealthy) == ("paused", cause, False)

    apply_with(acme, "schedule: {every: 1h}", DAILY)
    late = judge(prices, hours=27)
    assert (judge(prices).health, late.health, late.reason.endswith(cause)) == ("paused", "stale", True)


def test_without_expect_a_workflow_is_stale_once_it_has_missed_its_slots(acme, prices, operator):
    run_now(prices := apply_with(acme, HOURLY))
    slot = Freshness.objects.get().due_slot

    def judge_at(minutes):
        return assess(Workflow.objects.all(), slot + timedelta(minutes=minutes))[0]

    assert [judge_at(minutes).health for minutes in (14, 16)] == ["ok", "stale"]
    assert judge_at(16).reason.endswith("the scheduler is down or behind.")

    # A run that was started has until the next slot.
    Schedule.objects.update(next_slot=slot + timedelta(hours=1))
    queued = start(prices)
    assert [judge_at(minutes).health for minutes in (59, 61)] == ["ok", "stale"]
    assert judge_at(61).reason.endswith(f"Run {queued.pk} is queued. The agent default has no worker.")


def test_a_run_by_hand_makes_up_for_the_slots_of_a_dead_scheduler(acme, prices):
    apply_with(acme, HOURLY)
    long_ago = timezone.now() - timedelta(days=2)
    Schedule.objects.update(next_slot=long_ago)
    Freshness.objects.update(slots_since=long_ago, time_zone="")
    assert judge(prices).health == "stale"
    run_now(prices)
    assert judge(prices).health == "ok"


def test_a_definition_that_has_become_invalid_says_why_its_slot_was_missed(acme, prices):
    apply_with(acme, HOURLY)
    Version.objects.update(source="name: prices\nsteps: []")
    slot = timezone.now() - timedelta(hours=2)
    Schedule.objects.update(next_slot=slot)
    Freshness.objects.update(slots_since=slot)
    fire_schedules()
    found = judge(prices)
    assert (found.health, found.run_id) == ("stale", Run.objects.get().pk)
    assert "could not be started. Version 2 of prices is no longer valid." in found.reason


def test_a_scheduler_that_starts_finds_the_definitions_that_have_become_invalid(acme, prices, monkeypatch):
    def start_with(source):
        Version.objects.update(source=source)
        monkeypatch.setattr(periodic, "_checked_until", 0)
        periodic.check_definitions()
        return judge(prices).health, judge(prices).error_code

    run_now(prices)
    valid = prices.version.source
    assert start_with("name: prices\nsteps: []") == ("failing", "invalid_definition")
    assert start_with(valid) == ("ok", "")
    start_with("name: prices\nsteps: []")
    assert judge(apply_with(acme, DAILY)).health == "ok"


def test_a_short_expectation_names_a_dead_scheduler(acme, prices):
    run_now(prices := apply_with(acme, "schedule: {every: 2s, enabled: true}", "expect: {max_age: 5s}"))
    assert judge(prices, minutes=1).reason.endswith("the scheduler is down or behind.")


def test_the_deadline_follows_the_tenants_time_zone_without_a_scheduler(acme, prices):
    run_now(prices := apply_with(acme, "expect: {fresh_by: 07:00}"))
    assert "07:00 UTC" in judge(prices, days=2).reason
    Tenant.objects.update(time_zone="Asia/Tokyo")
    before = judge(prices, days=2)
    replan_outdated()
    assert Freshness.objects.get().stale_at.hour == 22
    assert (judge(prices, days=2), "07:00 JST" in before.reason) == (before, True)


def test_undo_and_truncate_take_the_age_back(acme, shop, warehouse, answered):
    orders, member = apply_with(acme, "undo: 3", source=LOAD_ORDERS), command_line_member(acme)

    def undo(run):
        undo_run(member=member, run=run)
        work_off()
        return judge(orders)

    first = run_now(orders)
    shop.sell(4)
    assert undo(run_now(orders)).data_as_of == first.new_data_at

    reset_workflow(member=member, workflow=orders)
    work_off()
    assert (judge(orders).health, judge(orders).data_as_of) == ("ok", first.new_data_at)
    emptied = reset_workflow(member=member, workflow=orders, truncate=True)
    work_off()
    found = judge(orders)
    assert (found.health, found.data_as_of, found.run_id) == ("stale", None, emptied.pk)
    again = run_now(orders)
    assert (judge(orders).health, judge(orders).data_as_of) == ("ok", again.new_data_at)
    assert undo(again).data_as_of is None


def test_a_run_for_a_past_date_is_as_old_as_its_date(acme, inbox, warehouse):
    prices = apply_with(acme, DAILY, source=LOAD_PRICES.replace("prices.csv", '"{{ run.date }}.csv"'))
    days = [timezone.now().date() - timedelta(days=ago) for ago in (5, 9)]
    for day in days:
        (inbox / f"{day}.csv").write_text(f"sku\n{day}\n")
        assert run_now(prices, for_date=day).new_data_at

    found = judge(prices)

    assert (found.health, str(found.data_as_of)) == ("stale", f"{days[0]} 23:59:59+00:00")
    assert found.reason.endswith("The last run loaded an earlier date.")

    newer = days[0] + timedelta(days=1)
    (inbox / f"{newer}.csv").write_text(f"sku\n{newer}\n")
    run_now(apply(acme, f"name: all\nsteps: [{{id: call, workflow: {{name: prices, date: '{newer}'}}}}]"))
    assert judge(prices).data_as_of.date() == newer


@pytest.mark.parametrize("kind", [{"scope": "test"}, {"scope": "single_node"}, {"window": {"start": "1"}}])
def test_only_regular_runs_count(prices, kind):
    record_end(add_run(prices, new_data_at=timezone.now(), **kind))
    assert judge(prices).health == "never_run"


def test_a_back_fill_makes_a_workflow_neither_fresh_nor_failing(acme, inbox, warehouse, operator):
    prices = apply(acme, MERGE.replace("prices.csv", '"{{ run.date }}.csv"'))
    (inbox / "2026-03-01.csv").write_text(PRICES)
    start_backfill(member=operator, workflow=prices, options=Options(date(2026, 3, 1), date(2026, 3, 2)))
    finish()
    assert sorted(Run.objects.values_list("status", flat=True)) == ["failed", "success"]
    assert (judge(prices).health, judge(prices).data_as_of) == ("never_run", None)


def test_a_nested_workflow_is_as_fresh_as_its_callers_run_made_it(acme, prices):
    caller = apply(acme, "name: all\nsteps: [{id: call, workflow: prices}]")
    first, _ = run_now(caller), run_now(caller)
    assert {(one.health, one.data_as_of) for one in map(judge, (caller, prices))} == {
        ("ok", first.new_data_at)
    }


def test_a_workflow_that_waits_for_others_says_so(acme, prices, monkeypatch):
    other = add(acme, "other")
    report = apply_with(
        acme, DAILY, "after: {workflows: [prices, other]}", source=LOAD_PRICES.replace("prices", "report")
    )
    assert judge(report, hours=27).reason.endswith("It waits for new data from prices and 1 more.")

    deliver(prices), tick()
    assert judge(report, hours=27).reason.endswith("It waits for new data from other.")

    deliver(other), deliver(prices, "failed"), tick()
    assert "Every input has new data, but a load of one is unfinished" in judge(report, hours=27).reason

    monkeypatch.setattr("apps.health.assess.MAX_NAMED_IDS", 0)
    assert judge(report, hours=27).reason.endswith("It is waiting for what its `after` names.")


def test_another_tools_job_is_judged_as_it_reports_in_any_order(acme):
    def report(uid, kind, second):
        send(command_line_member(acme), make_event(uid, kind, second, name="job"))
        found = judge(Workflow.objects.get())
        return found.health, found.data_as_of and found.data_as_of.second

    assert report("a", "START", 1) == ("never_run", None)
    assert report("a", "COMPLETE", 10) == ("ok", 10)
    assert report("late", "FAIL", 5) == ("ok", 10)
    assert report("b", "COMPLETE", 20) == ("ok", 20)
    assert report("b", "FAIL", 21) == ("failing", 10)
    assert report("c", "COMPLETE", 30) == ("ok", 30)


def test_archived_workflows_have_no_health_and_a_suspended_tenants_are_paused(acme, prices):
    apply_with(acme, DAILY)
    archive_workflow(member=command_line_member(acme), workflow=add_workflow(acme, "old"))
    Tenant.objects.update(suspended_at=timezone.now())
    [found] = assess(Workflow.objects.all(), timezone.now() + timedelta(days=9))
    assert (found.workflow_name, found.health, found.reason) == (
        "prices",
        "paused",
        "Its tenant is suspended.",
    )


def test_the_queries_do_not_grow_with_the_workflows(acme, warehouse, django_assert_max_num_queries):
    for number in range(6):
        source = f"name: w{number}\nsteps: [{{id: a, sql: {{connection: warehouse, run: x}}}}]\n"
        add_run(
            apply_with(acme, DAILY, source=source),
            "failed" if number % 2 else "queued",
            is_unresolved=number % 2,
        )
    with django_assert_max_num_queries(8):
        found = assess(Workflow.objects.all(), timezone.now() + timedelta(days=2))
    assert [one.health for one in found] == ["stale", "failing"] * 3
    with django_assert_max_num_queries(2):
        found = classify(Workflow.objects.all(), timezone.now())
    Run.objects.all().delete()
    assert explain(found, timezone.now())[1].reason == "Its health changed a moment ago."


def test_an_upgraded_site_takes_its_health_from_history(acme, warehouse, prices, operator):
    paused = apply_with(acme, HOURLY)
    switch_schedule(member=operator, workflow=paused, enabled=False)
    loaded, tidied = add_run(reload(paused), loaded=3), add_run(add_workflow(acme, "tidy"))
    add_run(reload(paused)), add_run(reload(paused), "no_work"), add_workflow(acme, "unused")
    Freshness.objects.all().delete()
    Schedule.objects.update(switched_at=None, switched_by="")

    import_module("apps.health.migrations.0001_seed_freshness").seed(apps, None)

    found = assess(Workflow.objects.all(), timezone.now())
    assert [(one.health, one.data_as_of) for one in found] == [
        ("paused", loaded.finished_at),
        ("ok", tidied.finished_at),
        ("never_run", None),
    ]
    assert "switched off by operator" in found[0].reason


@pytest.mark.skipif(not stack.PRODUCTION, reason="SQLite has one writer at a time")
def test_a_save_and_a_runs_end_do_not_lose_each_others_change(acme, prices):
    run = add_run(prices, new_data_at=timezone.now() + timedelta(hours=5))
    with held(transaction.atomic, lambda: record_end(run)):
        saving = in_background(apply_with, acme, DAILY)
        wait_until_blocked()
    saving.result(30)
    assert Freshness.objects.get().stale_at == run.new_data_at + timedelta(hours=26)
