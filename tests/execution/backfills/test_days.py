"""Every day of a back-fill lands once."""

from datetime import timedelta

import pytest
from django.utils import timezone

from apps.core.errors import Refused
from apps.execution.actions.delete import delete_run
from apps.execution.actions.reload_rejects import reload_rejects
from apps.execution.actions.reset import reset_workflow
from apps.execution.actions.undo import undo_run
from apps.execution.backfills.calendar import read_calendar
from apps.execution.backfills.progress import list_days
from apps.execution.backfills.service import retry_backfill, stop_backfill
from apps.execution.models import RunChange
from apps.ops.retention import work_on_retention
from apps.runs.backfills import Backfill
from apps.runs.models import Run
from apps.tenants.models import Tenant
from tests.support.backfills import finish, march, read_status
from tests.support.cast import apply, reload
from tests.support.running import run_now, work_off


def retry(daily, backfill, **options):
    retry_backfill(member=daily.member, backfill=backfill, **options)
    finish()


def test_days_run_in_order_past_a_failure_and_a_retry_restarts_only_that_day(daily):
    daily.bar(2)
    backfill = daily.start(1, 3)
    assert Run.objects.count() == 1
    work_off()  # with no scheduler

    assert daily.list_statuses(backfill) == ["loaded", "failed", "loaded"]
    assert read_status(backfill) == "failed"
    assert "barred" in daily.list_days(backfill)[1].note

    daily.bar()
    retry(daily, backfill)

    assert (read_status(backfill), daily.loaded, Run.objects.count()) == ("success", [1, 2, 3], 3)
    with pytest.raises(Refused, match="No day of this back-fill has failed"):
        retry(daily, backfill)


def test_loaded_days_are_skipped_and_a_half_loaded_one_is_restarted(daily):
    daily.bar(2)
    loaded, half = (run_now(daily.workflow, for_date=march(day)) for day in (1, 2))
    delete_run(member=daily.member, run=loaded)
    daily.bar()

    assert daily.list_statuses(daily.fill(1, 3)) == ["skipped", "loaded", "loaded"]
    assert (daily.loaded, reload(half).status) == ([1, 2, 3], "success")

    daily.fill(1, 1, reload=True)
    assert daily.loaded == [1, 2, 3, 1]


def test_a_day_whose_half_loaded_run_was_deleted_is_left_to_a_person(daily):
    daily.bar(1)
    backfill = daily.fill(1, 1)
    delete_run(member=daily.member, run=Run.objects.get())
    daily.bar()
    retry(daily, backfill)

    [day] = daily.list_days(backfill)
    assert (day.status, daily.loaded) == ("failed", [1])
    assert "deleted loaded part of it" in day.note


def test_retention_forgets_no_loaded_day(daily):
    daily.fill(1, 2)
    run_now(daily.workflow, for_date=march(3))
    long_ago = timezone.now() - timedelta(days=40)
    Run.objects.update(finished_at=long_ago)
    Backfill.objects.update(finished_at=long_ago)
    RunChange.objects.all().delete()
    Tenant.objects.update(keep_runs_days=30, retention_due_at=long_ago)
    work_on_retention()
    assert (Run.objects.count(), Backfill.objects.count()) == (1, 0)

    daily.fill(1, 4)

    assert daily.loaded == [1, 2, 3, 4]


def test_a_scoped_replace_is_reloaded_by_default_and_may_run_days_at_once(daily):
    daily.workflow = apply(
        daily.tenant,
        """
        name: scoped
        steps:
          - id: load
            copy:
              from: {connection: inbox, path: "sales-{{ run.date }}.csv"}
              to: {connection: warehouse, table: by_day, mode: replace, scope: {sold: "{{ run.date }}"}}
        """,
    )
    daily.fill(1, 2, parallel=2)
    (daily.inbox / "sales-2024-03-01.csv").write_text("day\n10\n")

    assert daily.list_statuses(daily.fill(1, 2, reload=False)) == ["skipped"] * 2
    assert daily.list_statuses(daily.fill(1, 2)) == ["loaded"] * 2
    rows = daily.warehouse.query("SELECT sold, day FROM by_day ORDER BY 1")
    assert rows == [("2024-03-01", 10), ("2024-03-02", 2)]


def test_an_undone_or_truncated_day_is_loaded_again(daily):
    daily.edit(add="undo: 2")
    first = daily.fill(1, 2)
    undo_run(member=daily.member, run=Run.objects.first())
    work_off()
    assert daily.list_statuses(first) == ["loaded", "undone"]

    assert daily.list_statuses(daily.fill(1, 2)) == ["skipped", "loaded"]

    reset = reset_workflow(member=daily.member, workflow=daily.workflow, truncate=True)
    work_off()
    delete_run(member=daily.member, run=reset)
    daily.fill(1, 2)
    assert daily.loaded == [1, 2]


def test_a_partly_undone_day_has_a_warning_and_is_not_loaded_twice(daily):
    backfill = daily.fill(1, 2)
    Run.objects.filter(for_date=march(2)).update(undone_in=["warehouse"], undo_status="partly_undone")

    for days in (
        list_days(daily.member, backfill),
        read_calendar(daily.member, daily.workflow, march(1), march(2)),
    ):
        assert [(day.status, day.note) for day in days] == [
            ("loaded", ""),
            ("warning", "Its run is partly undone."),
        ]
    assert daily.list_statuses(daily.fill(1, 3)) == ["skipped", "skipped", "loaded"]


def test_a_day_whose_file_had_not_come_is_tried_again(daily):
    daily.workflow = apply(
        daily.tenant,
        """
        name: new-files
        steps:
          - id: load
            copy:
              from: {connection: inbox, path: "sales-{{ run.date }}.csv"}
              to: {connection: warehouse, table: sales}
              incremental: {files: true}
        """,
    )
    daily.remove(2)
    assert daily.list_statuses(daily.fill(1, 3, parallel=3)) == ["loaded", "no_rows", "loaded"]
    daily.write(2)

    assert daily.list_statuses(daily.fill(1, 3)) == ["skipped", "loaded", "skipped"]
    assert daily.loaded == [1, 3, 2]


def test_steps_run_for_each_day_although_a_copy_finds_nothing_new(daily):
    daily.edit('"sales-{{ run.date }}.csv"}', '"sales-*.csv"}\n          incremental: {files: true}')
    daily.fill(1, 2)
    runs = [run_now(daily.workflow, for_date=march(3)).status for _ in range(2)]

    assert runs == ["success", "no_work"]
    assert daily.warehouse.query("SELECT day FROM noted") == [(str(march(day)),) for day in (1, 2, 3)]


def test_a_day_without_its_file_is_never_called_loaded(daily):
    daily.edit('.csv"}', '.csv"}\n          incremental: {files: true}')
    daily.remove(1)
    assert daily.list_statuses(daily.fill(1, 1)) == ["no_rows"]
    assert run_now(daily.workflow, for_date=march(9)).status == "no_work"  # Its steps wait for the file.
    daily.write(1)

    assert read_calendar(daily.member, daily.workflow, march(1), march(1))[0].status == "no_rows"
    assert "found no rows" in daily.list_days(daily.fill(1, 1))[0].note

    delete_run(member=daily.member, run=Run.objects.get(for_date=march(1)))
    assert daily.list_statuses(Backfill.objects.last()) == ["no_rows"]
    assert read_calendar(daily.member, daily.workflow, march(1), march(1))[0].status == "no_rows"
    assert "found no rows" in daily.list_days(daily.fill(1, 1))[0].note
    assert daily.warehouse.query("SELECT day FROM noted") == [(str(march(1)),)]


def test_a_past_day_does_not_wait_for_its_file(daily):
    daily.edit('.csv"}', '.csv", wait_for: 6h}')
    daily.remove(1)

    assert daily.list_statuses(daily.fill(1, 2)) == ["failed", "loaded"]


def test_a_day_is_not_resumed_on_another_days_staging_table(daily):
    daily.workflow = apply(
        daily.tenant,
        """
        name: staged
        steps:
          - id: stage
            copy:
              from: {connection: inbox, path: "sales-{{ run.date }}.csv"}
              to: {connection: warehouse, table: staging, mode: replace}
          - id: load
            sql:
              connection: warehouse
              run: INSERT INTO sales SELECT day FROM staging; INSERT INTO noted VALUES (:run_date)
        """,
    )
    daily.bar(2)
    backfill = daily.fill(1, 3)
    assert daily.list_statuses(backfill) == ["loaded", "failed", "stopped"]
    assert "2024-03-02 did not load" in backfill.error
    run_now(daily.workflow, for_date=march(7))
    daily.bar()
    retry(daily, backfill)

    assert daily.loaded == [1, 7, 2, 3]


def test_stop_begins_no_more_days_and_resume_runs_the_rest(daily):
    backfill = stop_backfill(member=daily.member, backfill=daily.start(1, 3, parallel=2))
    work_off()
    assert (read_status(backfill), daily.loaded) == ("cancelled", [])

    retry(daily, backfill, resume=True)

    assert (read_status(backfill), sorted(daily.loaded), Run.objects.count()) == ("success", [1, 2, 3], 3)


def test_an_edit_that_drops_the_date_ends_the_backfill(daily):
    backfill = daily.start(1, 3)
    apply(daily.tenant, "name: daily\nsteps: [{id: note, sql: {connection: warehouse, run: SELECT 1}}]")
    work_off()

    assert (read_status(backfill), daily.list_statuses(backfill)) == ("error", ["loaded", *["stopped"] * 2])
    assert "No step of this workflow reads" in reload(backfill).error

    daily.edit()
    retry(daily, backfill)  # No day failed, and this is no Resume.
    assert (read_status(backfill), daily.loaded) == ("success", [1, 2, 3])


def test_rejected_rows_are_loaded_again_under_their_own_date(daily):
    daily.warehouse.query("CREATE TABLE strict (day integer CHECK (day > 0), sold text)")
    (daily.inbox / "sales-2024-03-01.csv").write_text("day\n1\n-1\n")
    daily.edit(
        "table: sales}", 'table: strict, scope: {sold: "{{ run.date }}"}}\n          max_error_percent: 60'
    )
    daily.fill(1, 1)
    daily.warehouse.query("DROP TABLE strict")
    daily.warehouse.query("CREATE TABLE strict (day integer, sold text)")
    reload_rejects(member=daily.member, node=Run.objects.get().nodes.get(step="load"))
    work_off()

    assert daily.warehouse.query("SELECT * FROM strict") == [(-1, "2024-03-01")]
