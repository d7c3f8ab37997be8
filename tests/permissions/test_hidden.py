"""What a role may not view stays hidden where it touches something that the role may."""

import re

import pytest

from apps.execution.actions.restart.service import restart_run
from apps.execution.actions.start import start_run
from apps.execution.worker.dispatch import claim_node
from apps.execution.worker.execute import work_on
from apps.permissions.actions import Action
from apps.permissions.roles import save_role
from tests.support.api import make_client
from tests.support.cast import apply, join, reload
from tests.support.pages import add_run, client_for
from tests.support.running import run_now, start, work_off

pytestmark = pytest.mark.django_db(transaction=True)

PAYROLL = """
    name: payroll
    type: warehouse
    steps:
      - id: wages
        copy:
          from: {connection: inbox, path: wages.csv}
          to: {connection: warehouse, table: wages, mode: append}
          max_error_percent: 50
      - id: bonuses
        sql: {connection: warehouse, run: INSERT INTO bonuses VALUES (1)}
"""
OUTER = """
    name: outer
    steps:
      - {id: call, workflow: {name: payroll}}
      - {id: later, needs: [], workflow: {name: payroll, wait: false}}
"""
SECRETS = re.compile("payroll|wages|bonuses|Mallory")


@pytest.fixture
def outer(acme, inbox, warehouse):
    warehouse.query("CREATE TABLE wages (sku TEXT, name TEXT, price INTEGER CHECK (price < 3))")
    (inbox / "wages.csv").write_text("sku,name,price\nA,Rope,1\nB,Cleat,2\nC,Mallory,3\n")
    apply(acme, PAYROLL)
    return apply(acme, OUTER)


def join_as(admin, grants, **options):
    save_role(member=admin, name="narrow", grants=grants, **options)
    return join(admin.tenant, "narrow", "narrow")


def read_all(member, run):
    """By address, all that the member is shown of a run."""
    pages = ["", "runs/", "locks/", *(f"runs/{run.pk}/{page}" for page in ("", "restart/", "trace/"))]
    pages += [
        f"runs/restart/?ids={run.pk}",
        *(f"runs/{run.pk}/nodes/{n.pk}/restart/" for n in run.nodes.all()),
    ]
    calls = ["runs/", "runs/export.json", "workflows/"]
    calls += [f"runs/{run.pk}/{call}" for call in ("", "nodes/", "log/", "rejects/", "rejects/summary/")]
    browser, api = client_for(member), make_client(member)
    return {page: browser.get(f"/t/acme/{page}").text for page in pages} | {
        f"api/{call}": api.get(f"/api/v1/{call}").getvalue().decode() for call in calls
    }


def list_leaks(member, run):
    return {url: found for url, text in read_all(member, run).items() if (found := SECRETS.findall(text))}


def test_a_nested_workflow_of_a_hidden_type_shows_only_that_it_failed(outer, tenant_admin, operator):
    member = join_as(tenant_admin, {"lake": Action.values})

    run = run_now(outer)

    assert (run.status, run.error_step) == ("failed", "call")
    assert list_leaks(member, run) == {}
    api, inner = make_client(member), run.nodes.get(step="wages")
    assert api.get("/api/v1/runs/?q=bonuses").json()["results"] == []
    assert api.post(f"/api/v1/runs/{run.pk}/restart/", {"node": inner.pk}).status_code == 400
    assert "no such rejected rows" in api.post(f"/api/v1/runs/{run.pk}/rejects/reload/").json()["detail"]
    assert client_for(member).post(f"/t/acme/runs/{run.pk}/nodes/{inner.pk}/reload/").status_code == 404

    shown = read_all(operator, run)
    assert "Step “call/bonuses” failed" in shown[f"runs/{run.pk}/"]
    assert "no such table: bonuses" in shown[f"api/runs/{run.pk}/"]
    assert "Mallory" in shown[f"api/runs/{run.pk}/rejects/"]


def test_it_stays_hidden_while_it_runs_and_after_a_restart(acme, outer, warehouse, tenant_admin):
    member = join_as(tenant_admin, {"lake": Action.values})
    slow = "      - {id: last, needs: [later], sql: {connection: warehouse, run: SELECT 1}}\n"
    run = start(apply(acme, OUTER + slow + slow.replace("last", "end").replace("later", "last")))
    while reload(run).status != "running_error":
        work_on(claim_node("default"))
    assert list_leaks(member, run) == {}
    work_off()

    warehouse.query("CREATE TABLE bonuses (a)")
    restart_run(member=tenant_admin, run=run, node=run.nodes.get(step="bonuses"))
    work_off()

    assert reload(run).status == "warning"
    assert list_leaks(member, run) == {}


def test_values_and_traces_of_a_nested_workflow_need_view_objects_on_its_type(outer, tenant_admin):
    member = join_as(tenant_admin, {"lake": Action.values, "warehouse": ["view"]})
    run = run_now(outer)

    shown = "".join(read_all(member, run).values())

    assert "no such table: bonuses" in shown
    assert "apps.engine" in run.nodes.get(step="bonuses").trace
    assert not re.search(r"Mallory|apps\.engine", shown)
    inner = run.nodes.get(step="bonuses")
    refusal = make_client(member).post(f"/api/v1/runs/{run.pk}/restart/", {"node": inner.pk})
    assert "may not run the nested workflow" in refusal.json()["detail"]


def test_a_role_limited_to_its_own_runs_learns_nothing_of_others(prices, tenant_admin):
    member = join_as(tenant_admin, {"lake": Action.values}, own_runs_only=True)
    own = add_run(prices, "failed", starter=member.user)
    reset = add_run(
        prices,
        "error",
        scope="reset",
        system_steps=[{"reset": {"truncate": []}}],
        id=own.pk + 770_000,  # later than its own, and unlike any other number on a page
        error="Mallory",
    )
    other = add_run(prices, "queued", id=reset.pk + 1, started_by="Mallory")
    api = make_client(member)

    refusals = [api.post(f"/api/v1/{call}/") for call in (f"runs/{own.pk}/restart", "workflows/prices/reset")]

    assert ["another run" in one.json()["detail"] for one in refusals] == [True, True]
    assert not re.search(f"{reset.pk}|{other.pk}|Mallory", "".join(read_all(member, own).values()))
    assert api.post(f"/api/v1/runs/{other.pk}/stop/").status_code == 404
    assert api.post(f"/api/v1/runs/{start_run(member=member, workflow=prices).pk}/stop/").status_code == 200
