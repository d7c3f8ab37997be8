"""The outbox of ended runs, and the alerts' races with what changes a run."""

from datetime import timedelta

import pytest
from django.core.management import call_command
from django.db import connection
from django.utils import timezone

from apps.alerts.ended_runs import evaluate_ended_runs
from apps.alerts.models import Incident
from apps.alerts.services import dismiss
from apps.core.db.locks import lock_run, lock_tenant
from apps.execution.actions.delete import erase_runs
from apps.execution.models import Consumer, RunChange
from apps.execution.orchestration.finish import Outcome, end_run
from apps.execution.outbox import find_pending, publish_end
from apps.monitoring.models import Share
from apps.monitoring.rollups import update_rollups
from apps.runs.models import Run
from apps.runs.status import Status
from tests.alerts.conftest import end
from tests.support.cast import connect, reload
from tests.support.pages import add_run, add_workflow
from tests.support.races import held, in_background, on_postgresql, race, wait_until_blocked

commits = pytest.mark.django_db(transaction=True)


def publish(workflow, status, **values):
    run = add_run(workflow, status, **values)
    publish_end(run.pk, status)
    return run


def list_open():
    return list(Incident.objects.filter(closed_at=None).values_list("run", flat=True))


@pytest.mark.parametrize(
    ("status", "consumers"),
    [("failed", {"alerts", "rollups"}), ("no_work", {"alerts"}), ("skipped", {"alerts"})],
)
def test_an_end_is_one_statement(db, status, consumers, django_assert_num_queries):
    publish_end(6, status)  # The first call may also prepare the statement.
    with django_assert_num_queries(1):
        publish_end(7, status)

    assert {one for one in Consumer if find_pending(one).filter(run_id=7)} == consumers


@pytest.mark.parametrize(
    "order", [(update_rollups, evaluate_ended_runs), (evaluate_ended_runs, update_rollups)]
)
def test_each_consumer_takes_only_its_own_entry(prices, order):
    run = publish(prices, "failed")

    assert [(consume(), RunChange.objects.count())[1] for consume in order] == [1, 0]
    assert list_open() == [Share.objects.get().run_id] == [run.pk]


def test_a_run_whose_incident_cannot_be_opened_holds_up_no_other(prices, caplog):
    bad, other = publish(prices, "failed"), publish(add_workflow(prices.tenant, "other"), "failed")

    def fail_one_insert(execute, sql, parameters, *rest):
        if sql.startswith('INSERT INTO "alerts_incident"') and not caplog.records:
            parameters = [None] * len(parameters)
        return execute(sql, parameters, *rest)

    with connection.execute_wrapper(fail_one_insert):
        evaluate_ended_runs()

    assert (list_open(), find_pending(Consumer.ALERTS).count()) == ([other.pk], 0)
    assert f"could not open an incident after run {bad.pk}" in caplog.text


@commits
def test_entries_from_before_an_upgrade_are_processed(prices):
    uncounted, unevaluated = add_run(prices), add_run(prices, "failed")
    call_command("migrate", "execution", "0006", verbosity=0)
    with connection.cursor() as cursor:
        cursor.execute(
            f"INSERT INTO execution_runchange (run_id, is_deletion) VALUES ({uncounted.pk}, false)"
        )
        cursor.execute(f"INSERT INTO alerts_unjudged (run_id) VALUES ({unevaluated.pk})")
    call_command("migrate", verbosity=0)

    update_rollups(), evaluate_ended_runs()

    assert (Share.objects.get().run_id, list_open()) == (uncounted.pk, [unevaluated.pk])


@pytest.mark.parametrize("statuses", [("success", "failed"), ("failed", "success")])
def test_a_failure_alerts_when_two_ends_commit_out_of_order(prices, statuses):
    now = timezone.now()
    for seconds, status in enumerate(statuses):
        finished_at = now - timedelta(seconds=seconds)
        end(prices, status, finished_at=finished_at, work_key=status, is_unresolved=status == "failed")

    assert list_open() == [Run.objects.get(status="failed").pk]


@commits
@on_postgresql
def test_an_entry_that_commits_after_a_later_one_is_processed(prices):
    slow = add_run(prices, "failed")
    with held(lambda: lock_run(slow.tenant_id, slow.pk), lambda: publish_end(slow.pk, "failed")):
        publish(prices, "success")
        update_rollups(), evaluate_ended_runs()
        assert not RunChange.objects.exists()

    update_rollups(), evaluate_ended_runs()

    assert (Share.objects.count(), list_open()) == (2, [slow.pk])


@commits
@on_postgresql
def test_two_schedulers_process_each_entry_once(prices):
    for status in ("failed", "success") * 5:
        publish(prices, status)

    while find_pending(Consumer.ALERTS).exists():
        race(evaluate_ended_runs, evaluate_ended_runs)

    assert (Incident.objects.count(), list_open()) == (5, [])


@commits
@on_postgresql
def test_a_run_that_is_being_deleted_holds_up_no_other_tenant(prices, globex, tmp_path, monkeypatch):
    monkeypatch.setattr("apps.alerts.ended_runs.BUDGET_SECONDS", 0)
    connect(globex, "warehouse", f"sqlite:///{tmp_path}/other.db")
    deleted, other = publish(prices, "failed"), publish(add_workflow(globex, "other"), "failed")

    with held(lambda: lock_tenant(deleted.tenant_id), lambda: erase_runs([deleted.pk])):
        in_background(evaluate_ended_runs).result(30)
        assert list_open() == [other.pk]
    evaluate_ended_runs()

    assert (list_open(), find_pending(Consumer.ALERTS).count()) == ([other.pk], 0)


@commits
@on_postgresql
def test_a_dismissal_does_not_cover_a_failure_that_it_races(prices, operator):
    run = end(prices, "failed", is_unresolved=True)
    incident = Incident.objects.get()
    Run.objects.update(status="running", finished_at=None)

    def fail_again():
        end_run(reload(run), Outcome(Status.FAILED), timezone.now())

    with held(lambda: lock_run(run.tenant_id, run.pk), fail_again):
        dismissal = in_background(lambda: dismiss(member=operator, incident=incident))
        wait_until_blocked()
    dismissal.result(30)
    end(prices, work_key="other work")

    assert list_open() == [run.pk]
