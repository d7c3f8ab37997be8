import json

import pytest

from apps.engine import preview
from apps.engine.monitor import Monitor
from tests.support.web import serve_pages

RECORDS = [{"id": n} for n in range(1, 6)]
GRAPHQL = {"json": {"query": "query($c: String) { orders(after: $c) { nodes { id } } }"}}


def take(at):
    return RECORDS[int(at) :][:2]


def after(at):
    return int(at) + 2 if int(at) < 3 else None


def by_link(sent):
    at = sent.get("at", 0)
    return take(at), 200, {"Link": f"<?at={after(at)}>; rel=next"} if after(at) else {}


def by_url(sent):
    at = sent.get("at", 0)
    return {"results": take(at), "errors": [], "links": {"next": after(at) and f"/v1/orders?at={after(at)}"}}


def by_token(sent):
    at = sent.get("pageToken", "t0")[1:]
    return {"orders": take(at)} | ({"nextPageToken": f"t{after(at)}"} if after(at) else {})


def by_last_id(sent):
    at = sent.get("starting_after", 0)
    return {"object": "list", "data": take(at), "has_more": bool(after(at))}


def by_graphql(sent):
    at = sent.get("body", {}).get("variables", {}).get("c", "c0")[1:]
    info = {"hasNextPage": bool(after(at)), "endCursor": f"c{int(at) + 2}" if take(at) else None}
    return {"data": {"orders": {"nodes": take(at), "pageInfo": info}}}


@pytest.fixture
def api(make_store, monkeypatch):
    monkeypatch.setattr("apps.engine.connectors.web.suggest.TRY_SECONDS", 600)
    with serve_pages() as server:
        server.endpoint = make_store("api", url=server.url).endpoint
        server.answer = lambda query: server.pages(query | {"body": json.loads(server.current.text or "{}")})
        yield server


def suggest(api, pages, **source):
    api.pages = pages
    return preview.suggest_paging(api.endpoint, Monitor(), {"path": "orders", **source})


@pytest.mark.parametrize(
    ("pages", "http", "records", "paging"),
    [
        (by_link, {}, None, {}),
        (by_url, {}, "results", {"next": "links.next"}),
        (by_token, {}, "orders", {"cursor": "nextPageToken", "cursor_parameter": "pageToken"}),
        (by_last_id, {}, "data", {"cursor": "data.-1.id", "cursor_parameter": "starting_after"}),
        (lambda sent: take(2 * int(sent.get("page", 1)) - 2), {}, None, {"page_parameter": "page"}),
        (
            lambda sent: take(2 * int(sent.get("page", 0))),
            {},
            None,
            {"page_parameter": "page", "first_page": 0},
        ),
        (lambda sent: take(sent.get("offset", 0)), {}, None, {"offset_parameter": "offset"}),
        (
            lambda sent: {"startAt": (at := sent["body"].get("startAt", 0)), "total": 5, "issues": take(at)},
            {"json": {"jql": "all"}},
            "issues",
            {"offset_parameter": "body.startAt"},
        ),
        (
            by_graphql,
            GRAPHQL,
            "data.orders.nodes",
            {"cursor": "data.orders.pageInfo.endCursor", "cursor_parameter": "body.variables.c"},
        ),
    ],
)
def test_the_suggestion_is_checked_and_loads_every_record(api, steps, sqlite, pages, http, records, paging):
    found = suggest(api, pages, http=http)
    assert (found["records"], found["paging"], found["is_checked"]) == (records, paging, True)
    steps.copy("api", sqlite, path="orders", records=records, http=http | paging)
    assert sqlite.rows("SELECT count(*), count(DISTINCT id) FROM t") == [(5, 5)]


@pytest.mark.parametrize(
    ("answer", "source", "records", "paging", "note"),
    [
        (RECORDS, {}, None, {}, "No usual way"),
        ({"data": RECORDS, "total": 5}, {}, "data", {}, "No usual way"),
        ({"data": RECORDS, "next_cursor": None}, {}, "data", {"cursor": "next_cursor"}, "no second page"),
        (RECORDS, {"http": {"page_parameter": "typo"}}, None, {}, "did not lead to a second page"),
        ({"id": 1, "items": RECORDS}, {}, ".", {}, "one record"),
        ({"order": {"id": 1, "items": RECORDS}}, {}, "order", {"one_page": True}, "one record"),
    ],
)
def test_what_could_not_be_checked_is_said(api, answer, source, records, paging, note):
    found = suggest(api, lambda sent: answer, **source)
    assert (found["records"], found["paging"], found["is_checked"]) == (records, paging, False)
    assert note in found["note"]


def test_paging_is_checked_with_a_parent_that_has_a_second_page(api):
    def answer(sent):
        if api.current.path.endswith("/orders"):
            return take(0)
        return by_link(sent) if "/2/" in api.current.path else take(0)

    found = suggest(api, answer, path="orders/{id}/comments", parent={"path": "orders"})
    assert (found["paging"], found["is_checked"]) == ({}, True)
