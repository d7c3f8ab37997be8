from textwrap import dedent

import pytest

from tests.support.api import make_client
from tests.support.cast import LOAD_PRICES
from tests.support.running import start, wait_until_ended


def test_a_client_applies_runs_and_follows_a_workflow(prices, editor, warehouse, worker):
    client = make_client(editor)
    definition = dedent(LOAD_PRICES).replace("name: prices", "name: prices.v2")

    assert client.post("/api/v1/workflows/", {"definition": definition}).status_code == 201
    started = client.post("/api/v1/workflows/prices.v2/run/")
    url = f"/api/v1/runs/{started.json()['id']}/"
    wait_until_ended(editor.tenant.runs.get())

    run = client.get(url).json()
    assert (run["workflow"], run["status"], run["error"], run["trigger"]) == (
        "prices.v2",
        "success",
        "",
        "api",
    )
    assert run["rows"] == {"received": 3, "loaded": 3, "skipped": 0, "failed": 0}
    assert [node["step"] for node in client.get(f"{url}nodes/").json()["results"]] == ["load"]
    *_, before, last = client.get(f"{url}log/").json()["results"]
    assert client.get(f"{url}log/?after={before['id']}").json() == {"results": [last], "next": None}
    last = client.get("/api/v1/workflows/prices.v2/").json()["last_run"]
    details = {"causes", "progress_percent", "targets", "trace", "wait_reasons"}
    assert last == {key: run[key] for key in run.keys() - details}
    assert warehouse.query("SELECT count(*) FROM prices") == [(3,)]


def test_lists_filter_and_page(prices, operator):
    client = make_client(operator)
    ids = [start(prices).pk for _ in range(3)]
    assert client.post(f"/api/v1/runs/{ids[1]}/stop/").json()["status"] == "cancelled"

    first = client.get("/api/v1/runs/?status=queued&limit=1").json()
    second = client.get(first["next"]).json()

    assert [first["results"][0]["id"], second["results"][0]["id"], second["next"]] == [ids[2], ids[0], None]


def test_errors_share_one_shape(prices, editor, client):
    api = make_client(editor)
    run = start(prices)
    api.post(f"/api/v1/runs/{run.pk}/stop/")

    answers = [
        client.get("/api/v1/runs/"),
        api.get("/api/v1/runs/?status=broken"),
        api.post("/api/v1/workflows/", {"definition": "name: x"}),
        api.post(f"/api/v1/runs/{run.pk}/stop/"),
        api.post("/api/v1/workflows/prices/run"),
    ]

    assert [(one.status_code, one.json()["code"]) for one in answers] == [
        (401, "not_authenticated"),
        (400, "invalid"),
        (400, "invalid"),
        (409, "refused"),
        (404, "not_found"),
    ]
    assert answers[2].json()["problems"] == [{"line": 1, "message": "`steps` is missing. Add it."}]


@pytest.mark.parametrize(
    "call",
    [
        *("get runs/{}/", "get runs/{}/nodes/", "get runs/{}/log/", "post runs/{}/stop/"),
        *("get workflows/prices/", "post workflows/prices/run/"),
    ],
)
def test_another_tenants_token_finds_nothing(prices, outsider, call):
    method, path = call.format(start(prices).pk).split()

    assert getattr(make_client(outsider), method)(f"/api/v1/{path}").status_code == 404


def test_a_viewer_sees_no_definition(prices, viewer):
    assert make_client(viewer).get("/api/v1/workflows/prices/").json()["definition"] is None
