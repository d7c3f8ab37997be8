"""The read-only admin lists of workflows, runs, nodes and locks in the site console."""

import html
import re

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from apps.locks.models import Lock
from apps.nodes.models import Node
from apps.runs.models import Run
from apps.ui.sites import console, tenant_site
from apps.workflows.models import Workflow
from tests.support.cast import connect
from tests.support.pages import add_node, add_run, add_workflow, client_for

MODELS = {"workflows": Workflow, "runs": Run, "nodes": Node, "locks": Lock}


def add_records(tenant, name, status="success", state="held"):
    workflow = add_workflow(tenant, name)
    run = add_run(workflow, status)
    node = add_node(run, f"load-{name}", status)
    lock = Lock.objects.create(node=node, key=name, label=name, state=state, requested_at=timezone.now())
    return dict(zip(MODELS, (workflow, run, node, lock), strict=True))


@pytest.fixture
def orders(acme, warehouse):
    return add_records(acme, "orders")


@pytest.fixture
def payroll(globex, tmp_path):
    connect(globex, "warehouse", f"sqlite:///{tmp_path}/globex.db")
    return add_records(globex, "payroll", "failed", "waiting")


@pytest.fixture
def client(site_admin):
    return client_for(site_admin)


def list_rows(client, model, query=""):
    return client.get(f"/admin/records/{model}/?{query}").context["cl"].result_list


def find_links(response, pattern):
    return {html.unescape(url) for url in re.findall(f'href="({pattern}[^"]*)"', response.text)}


def test_the_menu_leads_to_lists_that_search_and_filter_every_tenant(client, orders, payroll, globex):
    assert find_links(client.get("/admin/"), "/admin/records/") == {f"/admin/records/{m}/" for m in MODELS}
    for model in MODELS:
        assert set(list_rows(client, model)) == {orders[model], payroll[model]}
        assert list_rows(client, model, "q=PAYR") == [payroll[model]]
        assert list_rows(client, model, f"q=%23{orders[model].pk}") == [orders[model]]
        by_tenant = find_links(client.get(f"/admin/records/{model}/"), rf"\?\w*tenant__id__exact={globex.pk}")
        assert list_rows(client, model, by_tenant.pop()[1:]) == [payroll[model]]
    for model, query in (
        ("runs", "status__exact=failed"),
        ("runs", f"workflow__id__exact={payroll['workflows'].pk}"),
        ("nodes", "status__exact=failed"),
        ("nodes", f"run__id__exact={payroll['runs'].pk}"),
        ("locks", "state__exact=waiting"),
    ):
        assert list_rows(client, model, query) == [payroll[model]]


def test_every_link_of_a_row_opens(client, orders):
    links = set()
    for model, row in orders.items():
        for page in "", f"{row.pk}/change/":
            links |= find_links(
                client.get(f"/admin/records/{model}/{page}"), r"(?:/t/acme/\w|/admin/records/)"
            )

    run_page = f"/t/acme/runs/{orders['runs'].pk}/"
    assert {"/t/acme/workflows/orders/", run_page, f"{run_page}?node={orders['nodes'].pk}"} <= links
    assert {url: client.get(url).status_code for url in links} == dict.fromkeys(links, 200)


def test_nothing_can_be_added_changed_or_deleted(client, orders):
    for model, row in orders.items():
        url = f"/admin/records/{model}/"
        assert client.post(f"{url}add/").status_code == 404
        assert client.post(f"{url}{row.pk}/delete/", {"post": "yes"}).status_code == 404
        assert client.post(f"{url}{row.pk}/change/", {"name": "x"}).status_code == 403
        listed = client.post(url, {"action": "delete_selected", "_selected_action": row.pk, "post": "yes"})
        assert listed.context["action_form"] is None
        assert list(MODELS[model].objects.all()) == [row]


def test_an_outsider_sees_nothing(orders, outsider):
    client = client_for(outsider)
    for model, row in orders.items():
        for page in "", f"{row.pk}/change/":
            assert client.get(f"/admin/records/{model}/{page}").status_code == 403
            assert client.get(f"/t/globex/records/{model}/{page}").status_code == 404


def test_internal_fields_and_starts_that_found_no_work_are_not_shown(client, orders):
    Workflow.objects.update(managed_from="/srv/withheld", stream_prefix="withheld")
    Run.objects.update(payload="withheld", work_key="withheld", system_steps=["withheld"])
    Node.objects.update(context={"item": "withheld"}, outputs={"value": "withheld"})
    Lock.objects.update(key="withheld")
    idle = add_run(orders["workflows"], "no_work")
    hidden = {"runs": idle, "nodes": add_node(idle, "probe")}

    for model, row in orders.items():
        assert "withheld" not in client.get(f"/admin/records/{model}/{row.pk}/change/").text
        assert list_rows(client, model) == [row]
        assert list_rows(client, model, "q=withheld") == []
    for model, row in hidden.items():
        assert client.get(f"/admin/records/{model}/{row.pk}/change/").status_code == 404
    assert client.get("/admin/records/workflows/?managed_from__contains=srv").status_code == 400


@pytest.mark.parametrize(
    ("query", "status"),
    [
        ("q=" + "+".join(["a"] * 600), 200),
        ("q=%00", 200),
        ("p=99999999999999999999999", 200),
        ("p=-1&o=99.x&all=", 200),
        ("run__id__exact=99999999999999999999999", 200),
        ("run__id__exact=x", 302),
        ("status__exact=%00", 400),
    ],
    ids=range(7),
)
def test_a_mistyped_url_is_no_server_error(client, orders, query, status):
    assert client.get(f"/admin/records/nodes/?{query}").status_code == status


def test_a_long_list_takes_few_queries_and_is_never_counted_or_sorted_in_full(client, orders, monkeypatch):
    monkeypatch.setattr("apps.ui.pagination.COUNT_LIMIT", 110)
    run, node = orders["runs"], orders["nodes"]
    shared = {"tenant": run.tenant, "type": run.type}
    workflows = Workflow.objects.bulk_create(Workflow(name=f"w{n}", **shared) for n in range(120))
    runs = Run.objects.bulk_create(Run(workflow=w, workflow_name=w.name, **shared) for w in workflows)
    nodes = Node.objects.bulk_create(Node(run=one, tenant=run.tenant, path=node.path) for one in runs)
    Lock.objects.bulk_create(
        Lock(node=one, label="t", state="waiting", requested_at=run.queued_at) for one in nodes
    )

    for model, row in orders.items():
        with CaptureQueriesContext(connection) as queries:
            response = client.get(f"/admin/records/{model}/?p=2")
        assert "51–100 of more than 110" in response.text
        assert len(queries) <= 11
        assert not [query for query in queries if "COUNT(" in query["sql"]]
        with CaptureQueriesContext(connection) as queries:
            client.get(f"/admin/records/{model}/{row.pk}/change/")
        assert len(queries) <= 8

    assert list_rows(client, "nodes", "p=2") == nodes[::-1][50:100]
    assert list_rows(client, "nodes", "o=1") == list_rows(client, "nodes")  # The path has no index.
    assert [one.workflow_name for one in list_rows(client, "runs", "o=1")[:3]] == ["orders", "w0", "w1"]


def test_every_model_admin_passes_djangos_checks():
    for site in console, tenant_site:
        assert site.urls[0]
        assert site.check(None) == []
