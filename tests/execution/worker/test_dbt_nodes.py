"""What the portal makes of a dbt step's artifacts."""

import pytest
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from apps.alerts.evaluate import evaluate_run
from apps.core.errors import Refused
from apps.engine.worker import attempt
from apps.execution.actions.delete import erase_runs
from apps.execution.actions.restart.service import explain_no_restart
from apps.execution.actions.undo import preview_undo
from apps.nodes.metrics.hierarchy import Folding, Hierarchy
from apps.nodes.models import Node
from tests.monitoring.test_agreement import check_dashboard
from tests.support import after
from tests.support.api import make_client
from tests.support.cast import apply, connect
from tests.support.dbt import install_stand_in, make_artifacts
from tests.support.pages import client_for
from tests.support.running import lose_worker, run_now

pytestmark = pytest.mark.django_db(transaction=True)
WORKFLOW = "name: marts\nsteps:\n  - id: models\n    dbt: {project: shop}\n"
BROKEN = (("model.a", "success"), ("model.<b>", "error", "model.a"), ("model.c", "skipped", "model.<b>"))


@pytest.fixture
def install(acme, settings, tmp_path):
    def make(*nodes, source=WORKFLOW):
        exit_code = int(any(status in ("error", "fail") for _, status, *_ in nodes))
        files = make_artifacts(*nodes)
        settings.TOWPATH_PROGRAMS = install_stand_in(tmp_path / "shop", files, exit_code, profiles=tmp_path)
        return apply(acme, source)

    return make


def test_the_page_the_api_and_the_alert_name_the_model(install, tenant_admin):
    run = run_now(install(*BROKEN))

    assert run.error == "Model <b> failed: “bad value “4111””. dbt skipped 1."
    alert = f"Run {run.pk} failed at the step models (dbt_build_failed). Model <b> failed. dbt skipped 1."
    assert evaluate_run(run).problems["failed"] == alert
    client = client_for(tenant_admin)
    drawn = client.get(f"/t/acme/runs/{run.pk}/?view=hierarchy").text
    for text in (
        "3 nodes, 1 failure",
        "Failures (1)",
        "depends on a",
        "Skipped because model &lt;b&gt; failed.",
    ):
        assert text in drawn
    api = make_client(tenant_admin).get(f"/api/v1/runs/{run.pk}/nodes/").json()["results"]
    assert [(one["name"], one["kind"], one["needs"]) for one in api][-1] == ("c", "model", ["<b>"])
    assert check_dashboard(tenant_admin, "") == {run.pk: [0] * 4}  # A model's rows are not records.
    failed = run.nodes.get(step="<b>")
    page = client.get(f"/t/acme/runs/{run.pk}/nodes/{failed.pk}/exception/")
    assert "Model &lt;b&gt; failed" in page.text
    assert explain_no_restart(tenant_admin, run, failed).endswith("Restart that step.")
    with transaction.atomic():
        erase_runs([run.pk])
    assert not Node.objects.exists()


def test_each_attempt_keeps_its_own_nodes(install):
    source = WORKFLOW + "    idempotent: true\n    retries: 1\n    retry_delay: 0s\n    ignore_errors: true\n"
    run = run_now(install(*BROKEN, source=source))

    assert [step.children.count() for step in run.nodes.filter(parent=None)] == [3, 3]
    assert evaluate_run(run).problems["check_warning"].endswith("Model <b> failed. dbt skipped 1.")


def test_many_nodes_cost_few_statements_and_show_their_failure(install, tenant_admin, monkeypatch):
    monkeypatch.setattr(attempt, "MAX_REPORTS", 450)
    workflow = install(*((f"test.t{at}", "pass") for at in range(500)), ("test.last", "fail"))
    with CaptureQueriesContext(connection) as queries:
        run = run_now(workflow)
        page = client_for(tenant_admin).get(
            f"/t/acme/runs/{run.pk}/?view=hierarchy&hierarchy-unfold={run.nodes.first().pk}r0"
        )

    assert len(queries) < 200
    assert "models/t99" in page.text
    rows = Hierarchy(run.nodes.all(), Folding())
    ranges = [f"Nodes {start + 1}–{min(start + 100, 450)}" for start in range(0, 450, 100)]
    assert [row.title or row.node.name for row in rows] == ["models", "Failures (1)", "last", *ranges]
    assert run.log.filter(message__startswith="Of 501 results, 450 are shown").exists()


def test_a_run_with_a_dbt_step_can_be_undone(install, prices, tenant_admin):
    source = prices.version.source.rstrip().replace("steps:", "undo: true\nsteps:")
    source += "\n  - {id: models, dbt: {project: shop}}"
    run = run_now(install(("model.a", "success"), source=source))

    assert preview_undo(member=tenant_admin, run=run).staying == ["models (dbt)"]


@pytest.mark.usefixtures("answered")
def test_a_built_table_starts_what_waits_for_it_once_its_tests_pass(acme, settings, postgres_url, tmp_path):
    connect(acme, "warehouse", postgres_url)
    waiting = after.add(acme, "report", after.on_table("s.a"))
    starts = []
    for status, exit_code in (("fail", 1), ("pass", 0)):
        nodes = (("model.a", "success"), ("test.t", status, "model.a"))
        files = make_artifacts(*nodes, database=postgres_url.rpartition("/")[2])
        settings.TOWPATH_PROGRAMS = install_stand_in(tmp_path / status, files, exit_code)
        run_now(apply(acme, WORKFLOW.replace("shop", "shop, connection: warehouse")))
        starts.append(len(after.list_starts(waiting)))

    assert starts == [0, 1]


def test_a_lost_worker_leaves_the_outcome_unknown(install):
    run, _ = lose_worker(install(("model.a", "success")), after_commit=False)

    run.refresh_from_db()
    assert (run.status, run.error_code, run.nodes.count()) == ("error", "outcome_unknown", 1)


def test_saving_refuses_a_connection_that_has_no_profile(acme, settings, warehouse, tmp_path):
    settings.TOWPATH_PROGRAMS = install_stand_in(tmp_path / "shop", {})
    with pytest.raises(Refused, match="only for PostgreSQL"):
        apply(acme, WORKFLOW.replace("shop", "shop, connection: warehouse"))
