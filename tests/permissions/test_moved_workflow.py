"""A workflow that moves to a hidden type, and is renamed there, shows nothing from after the move."""

import pytest
from django.utils import timezone

from apps.alerts.ended_runs import evaluate_ended_runs
from apps.alerts.models import Delivery
from apps.alerts.routes import route_incidents
from apps.alerts.services import save_channel, save_rule
from apps.locks.models import Lock
from apps.permissions.actions import Action
from apps.permissions.roles import save_role
from apps.runs.models import Run
from apps.workflows.models import TableUse
from tests.portal.access_table import API, TENANT
from tests.portal.test_access import list_keys, send
from tests.support.api import make_client
from tests.support.cast import LOAD_PRICES, PRICES, apply, join
from tests.support.pages import client_for
from tests.support.running import run_now

pytestmark = pytest.mark.django_db(transaction=True)

MOVED = LOAD_PRICES.replace("name: prices", "name: layoffs\n    renamed_from: prices\n    type: warehouse")
VIEWS = ("flat", "hierarchy", "diagram", "files", "errors", "tasks", "timeline&runs=1")
MORE = [
    *(("GET", f"runs/{{run}}/?view={view}", None) for view in VIEWS),
    *(("GET", f"{route}?q=layoff", None) for route in ("runs/", "locks/", "alerts/")),
    ("GET", "monitoring/?by=workflow", None),
    ("GET", "monitoring/?source=inbox", None),
]


@pytest.fixture
def lake_only(acme, tenant_admin):
    save_role(member=tenant_admin, name="lake-only", grants={"lake": Action.values})
    return join(acme, "lake-only", "lake-only")


def test_no_page_gives_its_new_name(acme, prices, inbox, lake_only):
    caller = apply(acme, "name: caller\nsteps: [{id: inner, workflow: prices}]")
    nesting = run_now(caller)
    apply(acme, "name: caller\nsteps: [{id: one, sql: {connection: warehouse, run: SELECT 1 FROM prices}}]")
    run_now(caller)
    (inbox / "prices.csv").unlink()
    failed = run_now(prices)
    node = failed.nodes.get()
    lock = Lock.objects.create(node=node, key="k", label="t", state="unsettled", requested_at=timezone.now())
    evaluate_ended_runs()
    apply(acme, MOVED)
    table = TableUse.objects.filter(workflow=caller, name__gt="").first().identity
    ids = {"run": failed.pk, "node": node.pk, "lock": lock.pk, "workflow": "prices", "table": table}

    naming, shown = [], ""
    for prefix, client, rows in (
        ("/t/acme/", client_for(lake_only), TENANT),
        ("/api/v1/", make_client(lake_only), API),
    ):
        for row in [*rows, *MORE]:
            if list_keys(row) <= ids.keys() and len(row) == 3:
                for run in [failed, nesting] if list_keys(row) == {"run"} else [failed]:
                    response = send(client, prefix, row, ids | {"run": run.pk})
                    shown += response.body
                    if "layoffs" in f"{response.body} {response.notices} {response.headers}":
                        naming.append(f"{row[0]} {prefix}{row[1]}")

    assert naming == []
    assert f"prices #{failed.pk}" in shown
    api = make_client(lake_only)
    assert api.get("/api/v1/alerts/").json()["results"] == []
    assert api.get("/api/v1/runs/?q=layoffs").json()["results"] == []
    assert api.get("/api/v1/locks/?q=layoffs").json()["results"] == []


def test_its_earlier_figures_stay_under_its_earlier_name(acme, prices, lake_only):
    run_now(prices)
    later = run_now(apply(acme, MOVED))
    pages = client_for(lake_only)

    [line] = make_client(lake_only).get("/api/v1/monitoring/?by=workflow").json()["results"]
    assert (line["workflow"], line["ingested"]) == ("prices", 3)
    links = [f"/t/acme/monitoring/workflows/{name}/" for name in ("prices", "layoffs")]
    assert [pages.get(link).status_code for link in links] == [200, 404]

    Run.objects.exclude(pk=later.pk).delete()
    page = pages.get("/t/acme/monitoring/?by=workflow").text
    assert "A former workflow" in page and "layoffs" not in page


def test_a_rule_for_its_earlier_type_sends_nothing_more(acme, prices, inbox, tenant_admin):
    channel = save_channel(actor=tenant_admin, name="lake", medium="email", recipients=["a@x.test"])
    save_rule(actor=tenant_admin, channel=channel, types=["lake"])

    def run(workflow):
        run_now(workflow)
        evaluate_ended_runs()
        route_incidents(timezone.now())

    (inbox / "prices.csv").unlink()
    run(prices)
    (inbox / "prices.csv").write_text(PRICES)
    run(apply(acme, MOVED))

    assert [event["workflow"] for event in Delivery.objects.get().events] == ["prices"]
