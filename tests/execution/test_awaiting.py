from datetime import timedelta

import pytest
from django.utils import timezone

from apps.execution.stopping import stop_run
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
