import pytest
import yaml
from playwright.sync_api import expect

from apps.workflows.models import Workflow
from tests.support.api import make_client
from tests.support.cast import connect
from tests.support.pages import client_for, sign_in
from tests.support.running import run_now
from tests.support.shop_api import serve_shop
from tests.support.web import serve_pages


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr("apps.engine.connectors.web.suggest.TRY_SECONDS", 600)


def test_a_web_service_is_previewed_and_its_paging_is_kept(answered, acme, editor, warehouse):
    client = client_for(editor)
    with serve_pages() as server:
        server.answer = lambda query: {"data": [{"boat": "Ada"}] * (query.get("p", "1") == "1")}
        connect(acme, "api", server.url)
        client.post("/t/acme/new/", {"connection": "api"})
        assert "Which paths" in client.get("/t/acme/new/choose/").text
        client.post("/t/acme/new/choose/", {"paths": "boats\r\n"})
        assert "No usual way of paging" in client.get("/t/acme/new/preview/").text
        options = {"records": "data", "page_parameter": "p", "query": "limit=5", "check_total": "False"}
        assert ">Ada<" in client.post("/t/acme/new/preview/", options, follow=True).text
        client.post("/t/acme/new/preview/", options | {"go": "next"})
    client.post("/t/acme/new/load/", {"go": "next", "connection": "warehouse"})

    [step] = yaml.safe_load(client.get("/t/acme/new/review/").context["definition"])["steps"]
    http = {"query": {"limit": "5"}, "page_parameter": "p", "check_total": False}
    assert step["copy"]["from"] == {"connection": "api", "path": "boats", "records": "data", "http": http}


def test_a_request_is_kept_when_it_is_refused_and_is_sent_once_it_is_right(answered, acme, editor, warehouse):
    client = client_for(editor)
    with serve_pages() as server:
        server.answer = lambda query: [{"id": 1}] if server.current.command == "POST" else ("", 405, {})
        connect(acme, "api", server.url)
        client.post("/t/acme/new/", {"connection": "api"})
        assert "405" in client.post("/t/acme/new/choose/", {"paths": "search"}, follow=True).text
        options = {"headers": "Api-Version: 2", "body": '{"boats": tru}'}
        refused = client.post("/t/acme/new/preview/", options).text
        assert "not valid JSON at line 1, column 11" in refused and "tru}" in refused
        client.post("/t/acme/new/preview/", options | {"body": '{"boats": true}', "go": "next"})
    assert (server.requests[-1].headers["Api-Version"], server.requests[-1].text) == ("2", '{"boats": true}')
    client.post("/t/acme/new/load/", {"go": "next", "connection": "warehouse"})

    [step] = yaml.safe_load(client.get("/t/acme/new/review/").context["definition"])["steps"]
    assert step["copy"]["from"]["http"] == {"headers": {"Api-Version": "2"}, "json": {"boats": True}}


def test_the_api_drafts_children_and_a_parent_that_is_not_loaded(answered, acme, editor, warehouse):
    client = make_client(editor)
    with serve_shop() as server:
        connect(acme, "api", server.url)
        orders = {"name": "orders", "children": ["items"], "options": {"http": {"since_parameter": "s"}}}

        def draft(source):
            body = {"connection": "api", "into": "warehouse", "sources": [source]}
            return client.post("/api/v1/definitions/draft/", body).json()

        assert "parent's key" in str(draft(orders | {"mode": "append"}))
        nested, refunds = draft(orders), draft({"name": "orders/{id}/refunds", "mode": "merge"})
    assert nested["new"] == ["orders", "orders_items"]
    assert "since_parameter" not in nested["definition"]
    [step] = yaml.safe_load(refunds["definition"])["steps"]
    parent = {"path": "orders", "records": "data", "http": {"cursor": "meta.next_cursor"}}
    assert (step["copy"]["from"]["parent"], step["copy"]["to"]["key"]) == (parent, ["_parent_id", "id"])


def test_an_api_is_loaded_from_the_pages(page, live_server, answered, acme, editor, warehouse):
    def press(name):
        with page.expect_navigation():
            page.get_by_role("button", name=name, exact=True).click()

    with serve_shop() as server:
        connect(acme, "api", server.url)
        sign_in(page, live_server.url, editor)
        page.goto(f"{live_server.url}/t/acme/new/")
        page.get_by_role("radio", name="api http").check()
        press("Next")
        page.get_by_label("Paths").fill("orders")
        press("Next")
        expect(page.get_by_role("status").filter(has_text="That was checked")).to_contain_text(
            "meta.next_cursor"
        )
        for name in ("customer.address", "items", "items.*.taxes"):
            page.locator(f'input[type=checkbox][value="{name}"]').check()
        press("Show what is ticked")
        expect(page.get_by_role("columnheader", name="customer__address__city")).to_be_visible()
        expect(page.get_by_role("columnheader", name="price__amount")).to_be_visible()
        page.get_by_text("Send a request for each of these records").click()
        page.get_by_label("Path for each record").fill("orders/{id}/refunds")
        press("Add this request")
        expect(page.get_by_label("Offset parameter")).to_have_value("offset")
        press("Next")
        page.get_by_label("Load into").select_option("warehouse")
        press("Next")
        press("Save")
        run = run_now(Workflow.objects.get())
    assert (run.status, run.error) == ("success", "")
    tables = ("orders", "orders_items", "orders_items_taxes", "orders_refunds")
    assert [len(warehouse.query(f"SELECT * FROM {name}")) for name in tables] == [3, 3, 3, 3]
