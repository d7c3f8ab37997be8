from datetime import UTC, date, datetime, timedelta

import pytest
from django.utils import timezone

from apps.execution.actions.stop import stop_run
from apps.permissions.members import command_line_member
from tests.support.cast import apply, connect, reload
from tests.support.pages import client_for
from tests.support.running import read_log, run_now, work_off

pytestmark = pytest.mark.django_db(transaction=True)

LOAD = """\
name: drop
steps:
  - id: load
    copy:
      from: {connection: drop, path: "*.csv", %s}
      to: {connection: warehouse, table: t}
      incremental: {files: true}
"""


@pytest.fixture
def drop(acme, warehouse, tmp_path):
    (tmp_path / "drop").mkdir()
    connect(acme, "drop", f"file://{tmp_path}/drop")
    return tmp_path / "drop"


def look_again(run, **changes):
    run.nodes.update(ready_at=timezone.now() - timedelta(seconds=1), **changes)
    work_off()
    return reload(run)


def test_a_step_waits_for_a_new_file_without_a_worker_or_a_lock(acme, drop, warehouse, viewer):
    workflow = apply(acme, LOAD % "wait_for: 2h")
    for number, what in enumerate(["*.csv", "a new file that matches *.csv"]):
        run = look_again(run_now(workflow))
        node = run.nodes.get()
        assert (run.status, node.lease_until, node.locks.count()) == ("waiting", None, 0)
        assert read_log(run).count(f"Waiting for {what}, until") == 1
        assert f"Waiting for {what}" in client_for(viewer).get(f"/t/acme/runs/{run.pk}/").text
        (drop / f"{number}.csv").write_text(f"id\n{number}\n")
        assert look_again(run).status == "success"
    assert warehouse.query("SELECT id FROM t") == [(0,), (1,)]


def test_a_wait_ends_at_its_deadline_or_on_stop(acme, drop):
    workflow = apply(acme, LOAD % "wait_for: 2h")
    late = look_again(run_now(workflow), queued_at=timezone.now() - timedelta(hours=3))
    assert (late.status, late.error_code) == ("failed", "missing_file")
    assert "The wait ended at" in late.error

    run = run_now(workflow)
    stop_run(member=command_line_member(acme), run=run)
    assert (reload(run).status, run.nodes.get().waits_for) == ("cancelled", "")


def test_a_file_that_is_being_written_is_waited_for_unasked(acme, drop):
    (drop / "a.csv").write_text("id\n1\n")
    run = run_now(apply(acme, LOAD % "quiet_for: 5m"))
    node = run.nodes.get()
    assert (run.status, node.waits_for, node.locks.count()) == ("waiting", "a.csv to stop growing", 0)


def test_a_run_that_starts_after_its_time_of_day_looks_once(acme, drop):
    workflow = apply(acme, LOAD % 'wait_until: "00:00"')

    late = run_now(workflow)
    assert (late.status, late.error_code) == ("failed", "missing_file")
    assert f"The wait ended at {late.for_date} 00:00" in late.error
    assert run_now(workflow, for_date=late.for_date + timedelta(days=2)).status == "waiting"

    (drop / "a.csv").write_text("id\n1\n")
    assert run_now(workflow).status == "success"


def test_a_late_run_still_waits_for_a_file_that_is_being_written(acme, drop):
    (drop / "a.csv").write_text("id\n1\n")
    assert run_now(apply(acme, LOAD % 'wait_until: "00:00", quiet_for: 5m')).status == "waiting"


@pytest.mark.parametrize(
    ("cron", "hour", "day"),
    [("0 6 * * *", 6, 1), ("0 7 * * *", 7, 1), ("0 22 * * *", 22, 2), ("0 * * * *", 22, 1)],
)
def test_only_the_last_slot_of_an_evening_waits_for_the_next_morning(acme, drop, cron, hour, day):
    workflow = apply(acme, LOAD % 'wait_until: "06:30"' + f"schedule: {{cron: '{cron}'}}")
    run = run_now(workflow, slot=datetime(2024, 3, 1, hour, tzinfo=UTC), for_date=date(2024, 3, 1))
    assert f"The wait ended at 2024-03-0{day} 06:30" in run.error
