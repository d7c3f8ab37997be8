import json
import re
from datetime import timedelta

import pytest
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext
from django.utils import timezone
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from apps.core.errors import Invalid, Refused
from apps.execution.actions.delete import delete_run
from apps.interop.models import Report
from apps.interop.openlineage.intake import mark_silent_runs
from apps.monitoring.models import Rollup
from apps.monitoring.rollups import update_rollups
from apps.runs.models import Run
from tests.support.cast import apply
from tests.support.openlineage import make_event, picture, send

UNDONE_EACH_TIME = [HealthCheck.function_scoped_fixture, HealthCheck.too_slow]
IDS = st.sampled_from("abcd")
EVENTS = st.builds(
    make_event,
    IDS,
    st.sampled_from(["START", None, "COMPLETE", "FAIL", "ABORT"]),
    st.integers(0, 2),
    parent=st.none() | IDS,
    name=st.sampled_from([None, "x/y"]),
    rows=st.none() | st.integers(0, 9),
    error=st.sampled_from([None, "broke"]),
)


def try_out(member, events):
    with transaction.atomic():
        send(member, *events)
        found = picture()
        transaction.set_rollback(True)
    return found


def read_events(folder, pattern):
    events = []
    for path in sorted((folder / "openlineage").glob(pattern)):
        found = json.loads(path.read_text())
        events += found if isinstance(found, list) else [found]
    for event in events:
        # The dbt samples have a placeholder for each id.
        run = event.get("run", {})
        for holder in (event, run.get("facets", {}).get("parent", {})):
            if re.match(r"\{\{", holder.get("run", {}).get("runId", "")):
                holder["run"]["runId"] = holder["job"]["name"]
    return events


@settings(max_examples=20, suppress_health_check=UNDONE_EACH_TIME)
@given(events=st.lists(EVENTS, min_size=3, max_size=7), data=st.data())
def test_any_order_gives_the_same_runs_even_with_cycles_and_contradictions(operator, events, data):
    assert try_out(operator, data.draw(st.permutations(events + events[:1]))) == try_out(operator, events)


@pytest.mark.parametrize("pattern", ["airflow/*", "spark_hive/*", "dbt_*", "edge_cases/*"])
def test_recorded_events_give_the_same_runs_in_any_order(operator, shared_data, pattern):
    events = read_events(shared_data, pattern)
    expected = try_out(operator, events)
    assert expected[0]

    @settings(max_examples=2)
    @given(st.permutations(events[::-1] + events[::5]))
    def check(shuffled):
        assert try_out(operator, shuffled) == expected

    check()


def test_a_recorded_dbt_failure_names_its_model(operator, shared_data):
    send(operator, *read_events(shared_data, "dbt_postgres_failed_run.json"))

    run = Run.objects.get()
    assert (run.workflow_name, run.status) == ("dbt-run-jaffle_shop", "failed")
    assert run.error_step.startswith("model.jaffle_shop.orders")


def test_counts_are_the_latest_and_reach_the_dashboards_once(operator):
    send(operator, make_event("sql", "COMPLETE", 3, parent="task", rows=7), make_event("task", "COMPLETE", 4))
    update_rollups()
    send(operator, make_event("task", "RUNNING", 1, parent="dag", rows=2))
    send(operator, make_event("task", "COMPLETE", 4, rows=7), make_event("dag", "COMPLETE", 5))
    update_rollups()

    run = Run.objects.get()
    assert (run.workflow_name, run.status, run.loaded, run.duration) == ("dag", "success", 7, None)
    assert list(Rollup.objects.values_list("workflow__name", "received", "loaded")) == [("dag", 7, 7)]


def test_a_failure_beats_other_ends_and_nothing_reopens_it(operator):
    send(
        operator,
        *(make_event("a", kind, at) for at, kind in enumerate(["FAIL", "ABORT", "COMPLETE", "START"])),
    )

    assert Run.objects.values_list("status", "is_counted").get() == ("failed", False)


def test_a_job_never_shares_a_workflow_with_a_definition(operator, acme, prices):
    names = ["prices", "a b", "a/b", "🕷", "x" * 400, "nul\0"]
    send(operator, *(make_event(str(index), name=name) for index, name in enumerate(names)))
    send(operator, make_event("plain"))

    assert not prices.runs.exists()
    assert len({run.workflow_id for run in Run.objects.all()}) == 7
    with pytest.raises(Refused, match="another tool"):
        apply(acme, prices.version.source.replace("name: prices", "name: plain"))


def test_a_silent_run_is_marked_and_can_still_end_and_be_deleted(operator, tenant_admin):
    send(operator, make_event("a"), make_event("task", "COMPLETE", parent="unheard"))
    mark_silent_runs()
    assert Run.objects.active().count() == 2

    Report.objects.exclude(heard_at=None).update(heard_at=timezone.now() - timedelta(hours=13))
    mark_silent_runs()
    assert set(Run.objects.values_list("status", "error_code")) == {("error", "silent"), ("success", "")}

    send(operator, make_event("a", "COMPLETE", 9))
    assert set(Run.objects.values_list("status", "error")) == {("success", "")}
    for run in Run.objects.all():
        delete_run(member=tenant_admin, run=run)
    assert not Report.objects.exists()


def test_an_event_costs_no_more_queries_in_a_large_run(operator):
    costs = []
    for index in range(12):
        with CaptureQueriesContext(connection) as queries:
            send(operator, make_event(f"sql{index}", "COMPLETE", parent=f"task{index}", rows=1))
            send(operator, make_event(f"task{index}", "COMPLETE", parent="dag"))
        costs.append(len(queries))

    assert costs[-1] == costs[1]
    assert Run.objects.get().loaded == 12


def test_nesting_has_a_limit(operator, monkeypatch):
    monkeypatch.setattr("apps.interop.openlineage.run_tree.MAX_DEPTH", 3)
    with pytest.raises(Invalid, match="nest 3 deep"):
        send(operator, *(make_event(f"n{index + 1}", parent=f"n{index}") for index in range(4)))
