"""A workflow step that gives the workflow that it calls a date."""

import pytest

from apps.core.errors import Invalid
from apps.execution.actions.delete import delete_run
from apps.execution.actions.restart.service import restart_run
from apps.execution.orchestration.same_work import uses_date
from apps.runs.models import Run
from tests.support.cast import apply
from tests.support.running import run_now, work_off


def make_caller(daily, call, items="[2024-03-01, 2024-03-02]"):
    return apply(daily.tenant, f"name: outer\nsteps: [{{id: call, for_each: {items}, workflow: {call}}}]")


def test_a_nested_workflow_keeps_its_date_through_a_restart_and_its_days_count_as_loaded(daily):
    apply(daily.tenant, "name: middle\nsteps: [{id: call, workflow: daily}]")
    outer = make_caller(daily, "{name: middle, date: '{{ item }}'}")
    daily.bar(2)
    run = run_now(outer)
    assert "Restart that run" in daily.list_days(daily.fill(2, 2))[0].note
    daily.bar()
    restart_run(member=daily.member, run=run, newest=True)
    work_off()
    assert daily.warehouse.query("SELECT day FROM noted") == [("2024-03-01",), ("2024-03-02",)]
    assert not uses_date(outer.version)

    assert daily.list_statuses(daily.fill(1, 1)) == ["skipped"]
    delete_run(member=daily.member, run=run)
    daily.fill(1, 3)
    assert daily.loaded == [1, 2, 3]


def test_a_queued_run_is_for_the_date_that_it_was_given(daily):
    run = run_now(make_caller(daily, "{name: daily, date: '{{ item }}', wait: false}", "[2024-03-02, soon]"))

    assert (str(Run.objects.get(caused_by=run).for_date), daily.loaded) == ("2024-03-02", [2])
    assert (run.error_code, run.error) == (
        "bad_call",
        "`date` must be a day, such as 2024-03-10, and is 'soon'.",
    )
    with pytest.raises(Invalid, match="must be a day"):
        make_caller(daily, "{name: daily, date: 03/02/2024}")
