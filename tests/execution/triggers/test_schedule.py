import subprocess
import sys
from datetime import UTC, date, datetime, timedelta
from itertools import pairwise

import pytest
from django.core.exceptions import PermissionDenied
from django.utils import timezone

from apps.core.errors import Invalid
from apps.execution.actions.stop import stop_run
from apps.execution.triggers import schedule as scheduling
from apps.permissions.members import command_line_member
from apps.permissions.models import AuditEvent
from apps.permissions.provision import change_tenant
from apps.runs.models import Run
from apps.workflows.models import Schedule, Version
from apps.workflows.schedules import plan_next_slot, switch_schedule
from tests.support import fast_scheduler
from tests.support.api import make_client
from tests.support.cast import apply, reload
from tests.support.running import start, wait_until_ended
from tests.support.waiting import wait_for

pytestmark = pytest.mark.usefixtures("warehouse")


def add(tenant, rule, name="tidy", more=""):
    steps = "[{id: tidy, sql: {connection: warehouse, run: SELECT 1}}]"
    return apply(tenant, f"name: {name}\nschedule: {{{rule}}}\nsteps: {steps}\n{more}")


def find_schedule(workflow):
    return Schedule.objects.get(workflow=workflow)


def rewind(workflow, moment):
    """As if the schedule had been switched on then, and no scheduler had run since."""
    schedule = find_schedule(workflow)
    plan_next_slot(schedule, moment)
    schedule.save()


def move(tenant, zone):
    change_tenant(member=command_line_member(tenant), name=tenant.name, time_zone=zone, max_running_nodes=8)
    return reload(tenant)


@pytest.fixture
def fire_at(monkeypatch):
    def fire(moment):
        monkeypatch.setattr(scheduling, "database_now", lambda: moment)
        return scheduling.fire_schedules()

    return fire


def test_chicago_runs_once_on_both_days_when_dst_changes(acme, worker, portal_command):
    acme = move(acme, "America/Chicago")
    for name, cron, since, slot in [
        ("spring", "30 2 * * *", datetime(2024, 3, 10, 6, tzinfo=UTC), datetime(2024, 3, 10, 8, tzinfo=UTC)),
        (
            "autumn",
            "30 1 * * *",
            datetime(2024, 11, 3, 5, tzinfo=UTC),
            datetime(2024, 11, 3, 6, 30, tzinfo=UTC),
        ),
    ]:
        workflow = add(acme, f"cron: '{cron}', enabled: true", name)
        rewind(workflow, since)

        day = [since.isoformat(), (since + timedelta(hours=23)).isoformat()]
        env = portal_command.env | {"TOWPATH_TICK_SECONDS": "0.001"}
        subprocess.run([sys.executable, "-P", fast_scheduler.__file__, *day], env=env, check=True, timeout=90)

        assert list(workflow.runs.values_list("status", "slot", "for_date")) == [
            ("success", slot, since.date())
        ]
        Schedule.objects.all().delete()


def test_a_night_s_outage_is_caught_up_once_and_two_schedulers_fire_each_slot_once(
    acme, worker, portal_command
):
    often = add(acme, "every: 1s", "often")
    nightly = add(acme, "every: 10m, enabled: true")
    began = timezone.now()
    rewind(nightly, began - timedelta(hours=9))

    for scheduler in [portal_command.start("beat", TOWPATH_TICK_SECONDS=0.01) for _ in range(2)]:
        scheduler.wait_until_ready()
    switch_schedule(member=command_line_member(acme), workflow=often, enabled=True)
    wait_for(lambda: often.runs.filter(status="success").count() >= 3)

    catch_up = nightly.runs.get(slot__lte=began) if nightly.runs.count() > 1 else nightly.runs.get()
    assert began - catch_up.slot < timedelta(minutes=10)
    assert (wait_until_ended(catch_up).status, catch_up.trigger) == ("success", "schedule")
    slots = list(often.runs.order_by("pk").values_list("slot", flat=True))
    assert all(earlier < later for earlier, later in pairwise(slots))
    assert not any("Traceback" in process.output for process in portal_command._started)


def test_a_slot_that_finds_the_workflow_running_is_skipped(acme, fire_at):
    workflow = add(acme, "every: 10m, enabled: true")
    slot = find_schedule(workflow).next_slot

    for seconds in -1, 0, 1, 600, 601:
        fire_at(slot + timedelta(seconds=seconds))

    skipped, first = workflow.runs.all()
    assert (first.status, first.slot) == ("queued", slot)
    assert (skipped.status, skipped.slot) == ("skipped", slot + timedelta(minutes=10))
    assert f"Run {first.pk} had not ended" in skipped.warning


def test_a_test_run_costs_no_slot_and_a_slot_is_not_audited(acme, fire_at):
    workflow = add(acme, "every: 10m, enabled: true")
    start(workflow, scope="test")

    fire_at(find_schedule(workflow).next_slot)

    assert [(run.scope, run.status) for run in workflow.runs.all()] == [
        ("workflow", "queued"),
        ("test", "queued"),
    ]
    assert AuditEvent.objects.filter(action="run.start").get().channel == "command"


def test_neither_a_skipped_slot_nor_a_test_hides_how_the_last_load_ended(acme, fire_at, operator):
    workflow = add(acme, "every: 10m, enabled: true")
    slot = find_schedule(workflow).next_slot
    fire_at(slot), fire_at(slot + timedelta(minutes=10))
    _, load = workflow.runs.all()
    for run in (load, start(workflow, scope="test")):
        stop_run(member=operator, run=run)

    assert make_client(operator).get("/api/v1/workflows/tidy/").json()["last_run"]["id"] == load.pk


def test_a_refused_start_is_recorded_and_blocks_no_other(acme, fire_at):
    broken, sound = (add(acme, "every: 1h, enabled: true", name) for name in ("broken", "sound"))
    Version.objects.filter(workflow=broken).update(source="name: broken")

    fire_at(find_schedule(sound).next_slot)

    assert "no longer valid" in broken.runs.get().warning
    assert sound.runs.get().status == "queued"
    assert find_schedule(broken).next_slot == find_schedule(sound).next_slot


def test_a_burst_of_schedules_leaves_time_for_other_tasks(acme, fire_at, monkeypatch):
    monkeypatch.setattr(scheduling, "BATCH_SIZE", 2)
    monkeypatch.setattr(scheduling, "BUDGET_SECONDS", 0)
    slot = max(find_schedule(add(acme, "every: 1d, enabled: true", f"w{n}")).next_slot for n in range(5))

    assert [(fire_at(slot), Run.objects.count()) for _ in range(3)] == [(True, 2), (True, 4), (False, 5)]


def test_a_new_time_zone_moves_the_next_slot_and_dates_the_run(acme, fire_at):
    workflow = add(acme, "cron: '30 2 * * *', enabled: true")
    noon = datetime(2024, 6, 1, 12, tzinfo=UTC)
    rewind(workflow, noon)

    move(acme, "Asia/Tokyo")
    fire_at(noon)
    assert find_schedule(workflow).next_slot == datetime(2024, 6, 1, 17, 30, tzinfo=UTC)

    fire_at(noon + timedelta(hours=6))
    assert workflow.runs.get().for_date == date(2024, 6, 2)


def test_a_pause_is_audited_survives_applying_and_is_not_caught_up(acme, operator, viewer):
    workflow = add(acme, "every: 1d, enabled: true")
    rewind(workflow, timezone.now() - timedelta(days=3))
    with pytest.raises(PermissionDenied):
        switch_schedule(member=viewer, workflow=workflow, enabled=False)

    switch_schedule(member=operator, workflow=workflow, enabled=False)
    add(acme, "every: 1d, enabled: true", more="description: Edited")
    assert not find_schedule(workflow).is_enabled
    scheduling.fire_schedules()
    switch_schedule(member=operator, workflow=workflow, enabled=True)
    scheduling.fire_schedules()

    assert not Run.objects.exists()
    events = AuditEvent.objects.filter(actor="operator").values_list("action", flat=True)
    assert sorted(events) == ["schedule.disable", "schedule.enable"]


def test_the_switch_follows_a_definition_only_where_that_changes(acme):
    keys = ["", ", enabled: true", "", ", enabled: false"]

    states = [find_schedule(add(acme, f"every: 1h{key}")).is_enabled for key in keys]

    assert states == [False, True, True, False]


def test_a_schedule_needs_a_default_for_every_parameter(acme):
    with pytest.raises(Invalid, match=r"2.*parameter `region`"):
        add(acme, "every: 1h", more="parameters: {region: {type: text}}")


def test_the_api_switches_and_lists_schedules(acme, operator, viewer, outsider, prices):
    add(acme, "every: 15m")
    url, on = "/api/v1/workflows/tidy/schedule/", {"enabled": True}
    client = make_client(operator)

    assert [make_client(who).post(url, on).status_code for who in (viewer, outsider)] == [403, 404]
    assert client.post("/api/v1/workflows/prices/schedule/", on).status_code == 409
    shown = client.post(url, on).json()

    assert (shown["words"], shown["enabled"], shown["cron"]) == ("Every 15 minutes", True, None)
    assert client.get("/api/v1/schedules/").json()["results"] == [shown]
    assert [one["schedule"] for one in client.get("/api/v1/workflows/").json()["results"]] == [None, shown]
    assert make_client(outsider).get("/api/v1/schedules/").json()["results"] == []


def test_the_command_line_switches_schedules(acme, portal_command):
    workflow = add(acme, "every: 15m")

    assert (
        "Every 15 minutes  yes" in portal_command.run("schedule", "enable", "tidy", "--tenant", "acme").stdout
    )
    assert find_schedule(workflow).next_slot
