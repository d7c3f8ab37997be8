"""Headers, bodies, and paging by parameters in a body."""

import json
import random
from urllib.parse import parse_qs

import pytest
from pydantic import ValidationError

from apps.engine.connectors.web.fetch import fetch_pages
from apps.engine.definition.copy import SourceSpec
from apps.engine.definition.placeholders import fill_spec
from apps.engine.errors import StepError, remove_citations
from apps.engine.monitor import Monitor
from apps.engine.webclient import WebClient
from tests.support.web import serve_pages

ROWS = [{"id": number} for number in range(5)]
GRAPHQL = "query($after: String) { orders(first: 2, after: $after) { nodes { id } } }"


@pytest.fixture(scope="module")
def server():
    with serve_pages() as running:
        yield running


@pytest.fixture
def api(server, make_store):
    server.requests.clear()
    server.endpoint = make_store("api", url=server.url).endpoint
    server.read_json = lambda: json.loads(server.current.text)
    return server


@pytest.fixture
def fetch(api):
    def run(records=None, since=None, variables=None, **http):
        source = fill_spec(SourceSpec(connection="api", path="orders", records=records, http=http), variables)
        fetched = fetch_pages(WebClient(api.endpoint.access, Monitor(), api.endpoint), source, since=since)
        with fetched.file as file:
            file.seek(0)
            return [json.loads(line)["id"] for line in file]

    return run


def test_graphql_pages_by_a_variable_and_waits_when_throttled(api, fetch):
    def answer(query):
        if len(api.requests) == 2:
            return {"errors": [{"extensions": {"code": "THROTTLED"}}]}, 200, {"Retry-After": "0"}
        at = int(api.read_json()["variables"].get("after", "c0")[1:])
        rows = ROWS[at : at + 2]
        info = {"hasNextPage": at + 2 < 5, "endCursor": f"c{at + len(rows)}" if rows else None}
        return {"data": {"orders": {"nodes": rows, "pageInfo": info}}}

    api.answer = answer
    paging = {"cursor": "data.orders.pageInfo.endCursor", "cursor_parameter": "body.variables.after"}
    body = {"query": GRAPHQL, "variables": {"shop": 7}}
    assert fetch("data.orders.nodes", json=body, **paging) == [0, 1, 2, 3, 4]
    assert json.loads(api.requests[-1].text) == {"query": GRAPHQL, "variables": {"shop": 7, "after": "c5"}}
    assert {(one.command, one.path) for one in api.requests} == {("POST", "/v1/orders")}


@pytest.mark.parametrize(
    ("data", "http"),
    [
        (None, {"json": {"query": GRAPHQL}}),
        ({"orders": ROWS}, {"json": {"query": GRAPHQL}}),
        ({"orders": ROWS}, {"query": {"query": GRAPHQL}}),
        ({"orders": ROWS}, {"json": {"operationName": "StoredOrders"}}),
    ],
)
def test_graphql_errors_fail_even_beside_records(api, fetch, data, http):
    api.answer = lambda query: {"data": data, "errors": [{"message": "No access to total"}]}
    with pytest.raises(StepError, match="No access to total") as raised:
        fetch("data.orders", **http)
    assert "total" not in remove_citations(raised.value.message)


def test_a_cursor_in_json_keeps_its_type_and_digits(api, fetch):
    first = '[{"id": 1, "sort": [0.12345678901234567890123, "a", 9007199254740993]}]'
    api.answer = lambda query: [] if "search_after" in api.current.text else first
    assert fetch(json={"size": 1}, cursor="-1.sort", cursor_parameter="body.search_after") == [1]
    assert api.requests[1].text.endswith(
        '"search_after": [0.12345678901234567890123, "a", 9007199254740993]}'
    )


@pytest.mark.parametrize(
    ("default", "since", "sent"),
    [
        ("0", None, "0"),
        ("0", "17", "17"),
        (0, "17", 17),
        (None, "2024-03-10", "2024-03-10"),
        (0, "007", "007"),
    ],
)
def test_the_watermark_takes_the_place_and_type_of_a_value(api, fetch, default, since, sent):
    api.answer = lambda query: ROWS
    fetch(json={"filters": [{"gt": default}, 1]}, since_parameter="body.filters.0.gt", since=since)
    assert json.loads(api.requests[0].text) == {"filters": [{"gt": sent}, 1]}


def test_a_flag_is_sent_as_it_was_typed(api, fetch):
    api.answer = lambda query: ROWS
    fetch(query={"open": True}, headers={"X-Test": False}, form={"paid": [True, False]})
    (sent,) = api.requests
    assert (sent.path, sent.headers["X-Test"]) == ("/v1/orders?open=true", "false")
    assert sent.text == "paid=true&paid=false"


@pytest.mark.parametrize(("way", "size"), [("offset_parameter", 1), ("page_parameter", 3)])
def test_a_deletion_that_empties_the_second_of_two_short_pages_hides_no_record(api, fetch, way, size):
    api.answer = lambda query: ROWS[len(api.requests) > 1 : 4][int(query["at"]) * size :][:3]
    assert fetch(**{way: "at"}, **({"first_page": 0} if size > 1 else {})) == [1, 2, 3]


def test_an_offset_that_counts_from_one_is_named_as_the_cause(api, fetch):
    api.answer = lambda query: ROWS[max(int(query["start"]) - 1, 0) :][:3]
    with pytest.raises(StepError, match="If start counts from 1"):
        fetch(offset_parameter="start")
    assert fetch(offset_parameter="start", query={"start": 1}) == [0, 1, 2, 3, 4]


def test_placeholders_stay_values(api, fetch):
    api.answer = lambda query: ROWS
    text = 'a", "admin": true&b=é'
    variables = {"params": {"text": text, "ids": [1, 2], "line": "a\r\nX-Admin: 1"}}
    fetch(json={"q": "is {{ params.text }}", "ids": "{{ params.ids }}"}, variables=variables)
    fetch(form={"query": "{{ params.text }}", "tag": ["x", "y"]}, variables=variables)
    with pytest.raises(StepError, match="line break"):
        fetch(headers={"X-Shop": "{{ params.line }}"}, variables=variables)

    as_json, as_form = api.requests
    assert json.loads(as_json.text) == {"q": f"is {text}", "ids": [1, 2]}
    assert parse_qs(as_form.text) == {"query": [text], "tag": ["x", "y"]}
    assert as_form.headers["Content-Type"] == "application/x-www-form-urlencoded"


@pytest.mark.parametrize(
    ("status", "link", "method"),
    [(200, "?p=2", "POST"), (200, "results/2", "GET"), (307, "b", "POST"), (303, "b", "GET")],
)
def test_a_link_keeps_the_body_unless_it_leads_to_a_result(api, fetch, status, link, method):
    onward = [], status, {"Link": f"<{link}>; rel=next", "Location": link}
    api.answer = lambda query: onward if len(api.requests) == 1 else ROWS[:1]
    assert fetch(json={"open": True}) == [0]
    assert (api.requests[1].command, bool(api.requests[1].text)) == (method, method == "POST")


@pytest.mark.parametrize(
    ("answer", "http", "cause"),
    [
        (("", 302, {"Location": "b"}), {}, "redirects to"),
        (("Unknown field colour", 400, {}), {}, "Unknown field colour"),
        (ROWS, {"offset_parameter": "from"}, "named like body.offset"),
        (ROWS, {"offset_parameter": "body.ignored", "limit": 5}, "repeats the page"),
        (ROWS, {"since_parameter": "body.a.3"}, "names no place"),
        (ROWS, {"json": {"size": 5}}, "as full as body.size"),
        (ROWS, {"limit": 5, "limit_parameter": "n"}, "as full as limit"),
    ],
)
def test_a_post_that_may_lack_records_fails(api, fetch, answer, http, cause):
    api.answer = lambda query: answer
    with pytest.raises(StepError, match=cause):
        fetch(**{"json": {"a": []}, **http})


@pytest.mark.parametrize(
    ("http", "cause"),
    [
        ({"json": {}, "form": {}}, "not both"),
        ({"json": {}, "method": "get"}, "no body"),
        ({"json": '{"a": 1}'}, "no quotes"),
        ({"headers": {"Host": "b"}}, "itself"),
        ({"headers": {"authorization": "Bearer b"}}, "on the connection"),
        ({"limit_parameter": "n"}, "needs `limit`"),
    ],
)
def test_a_contradictory_request_is_refused(http, cause):
    with pytest.raises(ValidationError, match=cause):
        SourceSpec(connection="api", path="orders", http=http)


@pytest.mark.parametrize("seed", range(24))
def test_offsets_give_every_lasting_record_once_or_fail(api, fetch, seed):
    """The service caps the limit, may ignore the offset, and may gain and lose records between pages."""
    chance = random.Random(seed)
    ids = list(range(0, 100 * chance.randrange(45), 100))
    lasting, place = set(ids), ("query", "form", "json")[seed % 3]
    cap, limit, start = chance.randint(2, 20), chance.randint(10, 30), chance.randrange(2)
    is_deaf, has_total = seed % 8 == 7, chance.random() < 0.5
    changes = [] if seed % 2 else chance.sample(range(2, 6), 2)

    def answer(query):
        if len(api.requests) in changes and ids and chance.random() < 0.5:
            lasting.discard(ids.pop(chance.randrange(len(ids))))
        elif len(api.requests) in changes:
            ids.insert(chance.randint(0, len(ids)), len(api.requests))
        sent = api.read_json() if place == "json" else query or dict(parse_qs(api.current.text))
        skip, take = (int(sent[name][0] if place == "form" else sent[name]) for name in ("skip", "take"))
        assert take == limit
        rows = ids[0 if is_deaf else skip - start :][: min(take, cap)]
        return {"rows": [{"id": one} for one in rows], **({"total": len(ids)} if has_total else {})}

    api.answer = answer
    prefix = "body." * (place != "query")
    http = {place: {"skip": start}, "offset_parameter": f"{prefix}skip", "limit_parameter": f"{prefix}take"}
    if is_deaf and ids and not (has_total and len(ids) <= min(cap, limit)):
        with pytest.raises(StepError, match="repeats the page"):
            fetch("rows", limit=limit, **http)
        return
    found = fetch("rows", limit=limit, **http)
    assert len(found) == len(set(found))
    assert lasting <= set(found)
    assert changes or found == ids
