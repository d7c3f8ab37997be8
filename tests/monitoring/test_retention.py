from datetime import timedelta

import pytest
from django.core.files.base import ContentFile
from django.core.files.storage import default_storage
from django.utils import timezone

from apps.alerts.ended_runs import evaluate_ended_runs
from apps.alerts.models import Incident
from apps.alerts.services import dismiss
from apps.core.errors import Refused
from apps.execution.actions.reload_rejects import reload_rejects
from apps.execution.outbox import publish_end
from apps.execution.scheduler import tick
from apps.locks.models import Lock
from apps.monitoring.models import Rollup
from apps.monitoring.rollups import rebuild, update_rollups
from apps.ops import retention
from apps.permissions.models import AuditEvent
from apps.runs.models import Run
from apps.tenants.models import Tenant
from tests.support.api import make_client
from tests.support.cast import LOAD_PRICES, apply, connect, reload
from tests.support.orders import list_loaded
from tests.support.pages import add_log, add_node, add_run, add_workflow, client_for
from tests.support.running import run_now
from tests.support.waiting import wait_for


def ago(days):
    return timezone.now() - timedelta(days=days)


def sweep(**periods):
    Tenant.objects.update(retention_due_at=ago(1), **periods)
    retention.work_on_retention()


def test_only_old_runs_that_nothing_needs_are_removed(acme, globex, warehouse, tmp_path):
    workflow = add_workflow(acme, "tidy")
    old, locked, pending, active = (add_run(workflow, finished_at=ago(401)) for _ in range(4))
    add_run(workflow, finished_at=ago(366))
    add_run(workflow, finished_at=ago(401))  # the last success
    add_run(workflow, "failed", finished_at=ago(401))  # the last run
    Lock.objects.create(node=add_node(locked, "a"), key="k", state="unsettled", requested_at=ago(401))
    publish_end(pending.pk, "no_work")
    Run.objects.filter(pk=active.pk).update(status="running")
    Tenant.objects.filter(pk=globex.pk).update(keep_runs_days=None)
    connect(globex, "warehouse", f"sqlite:///{tmp_path}/other.db")
    other = add_workflow(globex, "tidy")
    for _ in range(2):
        add_run(other, finished_at=ago(5000))
    before = set(Run.objects.all())
    sweep()
    assert before - set(Run.objects.all()) == {old}


def test_a_run_is_kept_while_its_finding_holds_an_alert_open(acme, warehouse, operator):
    workflow = add_workflow(acme, "daily")

    def load(work_key, failed):
        run = add_run(workflow, finished_at=ago(500), work_key=work_key, received=9, failed=failed)
        publish_end(run.pk, run.status)
        update_rollups(), evaluate_ended_runs()
        return run

    rejected, clean, _ = load("monday", 1), load("tuesday", 0), load("wednesday", 0)
    sweep()
    last = load("thursday", 0)

    incident = Incident.objects.get()
    assert (incident.closed_at, incident.run) == (None, rejected)
    assert not Run.objects.contains(clean)

    dismiss(member=operator, incident=incident)
    sweep()
    assert list(Run.objects.all()) == [last]


def test_the_charts_and_the_watermark_outlive_the_runs(transactional_db, orders, shop, warehouse):
    first = run_now(orders)
    shop.sell(4)
    run_now(orders)
    Run.objects.update(finished_at=ago(500))
    update_rollups(), evaluate_ended_runs()
    sweep()
    assert not Run.objects.filter(pk=first.pk).exists()
    rebuild()
    assert sum(Rollup.objects.values_list("loaded", flat=True)) == 4
    shop.sell(5)
    run_now(orders)
    assert list_loaded(warehouse) == [1, 2, 3, 4, 5]


def test_a_run_says_that_its_log_and_rejects_have_gone(transactional_db, acme, inbox, warehouse, editor):
    warehouse.query("CREATE TABLE prices (price INTEGER)")
    (inbox / "prices.csv").write_text("price\n1\nmany\n")
    run = run_now(apply(acme, LOAD_PRICES.replace("replace}", "append}\n          max_error_percent: 60")))
    stored = run.reject_parts.get().file.name
    Run.objects.update(finished_at=ago(10))
    update_rollups(), evaluate_ended_runs()
    sweep(keep_logs_days=9, keep_rejects_days=11)
    assert default_storage.exists(stored)
    assert not run.log.exists()
    sweep(keep_rejects_days=9)
    assert not default_storage.exists(stored)
    page = client_for(editor).get(f"/t/acme/runs/{run.pk}/?view=errors").text
    assert "Retention removed the lines" in page
    assert "Retention removed the rows" in page
    assert make_client(editor).get(f"/api/v1/runs/{run.pk}/").json()["rejects_removed_at"]
    with pytest.raises(Refused, match="Retention"):
        reload_rejects(member=editor, node=reload(run.nodes.get(kind="copy")))


def test_a_backlog_goes_in_batches_over_several_time_budgets(acme, warehouse, monkeypatch):
    monkeypatch.setattr(retention, "BUDGET_SECONDS", 0)
    monkeypatch.setattr(retention, "BATCH_RUNS", 2)
    workflow = add_workflow(acme, "tidy")
    for _ in range(5):
        add_log(add_run(workflow, finished_at=ago(500)), "Done")
    sweep()
    assert Run.objects.count() == 3
    retention.work_on_retention()
    assert Run.objects.count() == 1


def test_the_scheduler_has_a_worker_do_it(transactional_db, acme, warehouse, worker):
    workflow = add_workflow(acme, "tidy")
    for _ in range(2):
        add_run(workflow, finished_at=ago(500))
    Tenant.objects.update(retention_due_at=ago(1))
    tick()
    wait_for(lambda: Run.objects.count() == 1)


def test_a_pruned_no_work_run_takes_its_body_with_it(transactional_db, orders):
    run_now(orders)
    body = default_storage.save("bodies/old", ContentFile(b"id\n"))
    add_run(orders, "no_work", finished_at=ago(1), payload=body)
    assert run_now(orders).status == "no_work"
    assert not default_storage.exists(body)


def test_admins_set_it_and_the_change_is_audited(tenant_admin):
    client = make_client(tenant_admin)
    assert client.patch("/api/v1/retention/", {"keep_runs_days": 0}, format="json").status_code == 400
    answer = client.patch("/api/v1/retention/", {"keep_runs_days": None, "keep_logs_days": 30}, format="json")
    assert answer.json() == {"keep_runs_days": None, "keep_logs_days": 30, "keep_rejects_days": 400}
    assert AuditEvent.objects.get(action="retention.change").details["after"] == answer.json()
