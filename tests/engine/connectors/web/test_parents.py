import itertools
import json
import threading
from urllib.parse import urlsplit

import pytest
from pydantic import ValidationError

from apps.engine.definition.copy import CopySpec
from apps.engine.errors import StepError, Stopped
from tests.support.waiting import wait_for
from tests.support.web import serve_pages

ITEMS = "orders/{id}/items"
NOT_FOUND = "", 404, {}


@pytest.fixture
def api(make_store):
    """`routes` holds, by path, an answer or a function of the query."""
    with serve_pages() as server:
        make_store("api", url=server.url)

        def answer(query):
            found = server.routes.get(urlsplit(server.current.path).path.removeprefix("/v1/"), NOT_FOUND)
            return found(query) if callable(found) else found

        server.routes, server.answer = {}, answer
        yield server


@pytest.fixture
def load(steps, api, sqlite):
    def run(path=ITEMS, parent=(), **reading):
        steps.copy("api", sqlite, path=path, parent={"path": "orders", **dict(parent)}, **reading)
        return sqlite.rows("SELECT * FROM t ORDER BY 1, 2")

    return run


def test_each_parent_is_paged_and_gives_its_values(api, load, steps):
    orders = [{"id": "a/b?c é%", "shop": {"name": "N"}}, {"id": 2**70}, {"id": 2**70}, {"id": "none"}]
    api.routes = {
        "orders": {"data": orders},
        "orders/a%2Fb%3Fc%20%C3%A9%25/items": lambda query: (
            {"data": [{}], "next": None} if "cursor" in query else {"data": [{"sku": "x"}], "next": "2"}
        ),
        f"orders/{2**70}/items": {"data": [{"sku": "y", "_parent_id": "own"}], "next": None},
        "orders/none/items": {"data": [], "next": None},
    }
    rows = load(parent={"records": "data", "columns": "shop.name"}, records="data", http={"cursor": "next"})
    assert rows == [
        (str(2**70), None, "y", "own"),
        ("a/b?c é%", "N", "x", None),
        ("a/b?c é%", "N", None, None),
    ]
    assert "in 4 page(s), for 3 record(s) of orders" in steps.log


def test_values_go_into_the_query_and_keep_their_type_in_a_body(api, load):
    api.routes = {"orders": [{"id": 7}], "find": [{"sku": "x"}]}
    load("find", http={"query": {"q": "order:{id}"}, "json": {"text": "{ a {id} }", "ids": ["{id}"]}})
    assert api.asked[-1] == {"q": "order:7"}
    assert json.loads(api.requests[-1].text) == {"text": "{ a {id} }", "ids": [7]}


@pytest.mark.parametrize(
    ("answer", "reading"),
    [
        ({"next": "week", "tags": []}, {"records": "."}),
        ({"order": {"next": "week", "tags": []}}, {"records": "order", "http": {"one_page": True}}),
    ],
)
def test_an_answer_can_be_one_record(api, load, answer, reading):
    api.routes = {"orders": [{"id": 1}], "orders/1": answer}
    assert load("orders/{id}", **reading) == [(1, "week", "[]")]


def test_a_parent_can_have_a_parent(api, load):
    api.routes = {"shops": [{"id": "n"}], "shops/n/orders": [{"id": 1}], "shops/n/orders/1": [{"sku": "x"}]}
    parent = {"path": "shops/{id}/orders", "parent": {"path": "shops"}}
    assert load("shops/{_parent_id}/orders/{id}", parent) == [("n", 1, "x")]


def test_as_many_requests_run_at_once_as_allowed(api, load):
    together, running, most = threading.Barrier(3), set(), []

    def answer(query):
        running.add(query["n"])
        most.append(len(running))
        together.wait(20)
        running.remove(query["n"])
        return [{"n": int(query["n"])}]

    api.routes = {"orders": [{"id": n} for n in range(12)], "items": answer}
    assert load("items", {"concurrency": 3}, http={"query": {"n": "{id}"}}) == [(n, n) for n in range(12)]
    assert max(most) == 3


def test_a_parent_that_goes_between_its_pages_leaves_no_rows(api, load, steps):
    def vanish(query):
        if not query:
            return [{"sku": "half"}], 200, {"Link": "<?after=x>; rel=next"}
        api.routes["orders"] = [{"id": 2}]
        return NOT_FOUND

    api.routes = {
        "orders": [{"id": 1}, {"id": 2}],
        "orders/1/items": vanish,
        "orders/2/items": [{"sku": "x"}],
    }
    assert load() == [(2, "x")]
    assert "1 record(s) of orders have gone" in steps.log


def test_a_404_for_a_listed_parent_fails_early_unless_it_is_expected(api, load):
    api.routes = {"orders": [{"id": n} for n in range(60)], "orders/1/items": [{"sku": "x"}]}
    with pytest.raises(StepError, match="404 for record 1 of orders, which is still listed"):
        load()
    assert len(api.requests) < 40
    api.routes["orders"] = [{"id": 1}, {"id": 2}, {"id": None}]
    assert load(parent={"not_found": "skip"}) == [(1, "x")]


@pytest.mark.parametrize(
    ("orders", "parent", "message"),
    [
        ([{"number": 1}], {}, "Record 1 of orders has no id"),
        ([{"id": [1]}], {}, "neither a text nor a whole number"),
        ([{"id": "."}], {}, "only dots"),
        ([{"id": 1}, {"id": 2}], {"max_records": 1}, "has 2 records"),
        (
            [{"id": "secret"}],
            {},
            r"For record 1 of orders: Page 1 of orders/\{id\}/items was answered with 500",
        ),
    ],
)
def test_a_bad_parent_loads_nothing(api, load, sqlite, orders, parent, message):
    api.routes = {"orders": orders, "orders/secret/items": ("", 500, {})}
    with pytest.raises(StepError, match=message):
        load(parent=parent)
    assert not sqlite.has_table("t")


@pytest.mark.parametrize("ending", [Stopped, StepError])
def test_stop_or_a_failure_ends_the_other_requests(api, load, steps, background, ending):
    fails = threading.Event()
    api.routes = {f"orders/{n}/items": ("", 429, {"Retry-After": "600"}) for n in (2, 3)}
    api.routes["orders/1/items"] = lambda query: fails.wait(20) and ("", 500, {})
    api.routes["orders"] = [{"id": n} for n in (1, 2, 3)]
    loading = background(load)
    wait_for(lambda: len(api.requests) == 4)
    (steps.job.monitor.stop if ending is Stopped else fails.set)()
    with pytest.raises(ending):
        loading.result(15)
    fails.set()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("towpath-parent")]


def since(*records):
    return lambda query: [one for one in records if one["at"] > query.get("since", "")]


def test_a_new_parent_is_asked_for_its_old_records_too(api, load):
    options = {"mode": "merge", "key": ["n"], "options": {"incremental": {"column": "at"}}}
    options["http"] = {"since_parameter": "since"}
    api.routes = {
        "orders": [{"id": 1}],
        "orders/1/items": since({"n": 1, "at": "2024-03-10T12:00:00Z"}),
        "orders/2/items": since({"n": 2, "at": "2001-01-01T00:00:00Z"}),
    }
    load(**options)
    api.routes["orders"] = [{"id": 1}, {"id": 2}]
    for asked_since in (1, 2):
        api.asked.clear()
        assert [row[:2] for row in load(**options)] == [(1, 1), (2, 2)]
        assert sum("since" in query for query in api.asked) == asked_since


def test_a_record_that_arrives_during_a_long_read_is_loaded_by_the_next(api, load, monkeypatch):
    options = {"mode": "merge", "key": ["n"], "options": {"incremental": {"column": "at"}}}
    options["http"] = {"since_parameter": "since"}
    monkeypatch.setattr("apps.engine.incremental.pages.monotonic", itertools.count(step=7200).__next__)
    last = since({"n": 2, "at": "2024-03-10T14:00:00Z"})
    api.routes = {"orders": [{"id": 1}, {"id": 2}], "orders/1/items": [], "orders/2/items": last}
    load(**options)
    load(**options)
    api.routes["orders/1/items"] = since({"n": 1, "at": "2024-03-10T12:01:00Z"})
    assert [row[:2] for row in load(**options)] == [(1, 1), (2, 2)]


def test_with_the_parents_cursor_only_changed_parents_are_asked_about(api, load):
    parent = {"columns": ["at"], "http": {"since_parameter": "since"}}
    options = {"mode": "merge", "key": ["n"], "options": {"incremental": {"column": "_parent_at"}}}
    orders = [{"id": n, "at": f"2024-03-1{n}T12:00:00Z"} for n in range(3)]
    api.routes = {f"orders/{n}/items": [{"n": n}] for n in range(3)} | {"orders": since(*orders[:2])}
    load(parent=parent, **options)
    api.routes["orders"] = since(*orders)
    api.requests.clear()
    assert [row[-1] for row in load(parent=parent, **options)] == [0, 1, 2]
    assert "/v1/orders/0/items" not in [request.path for request in api.requests]


@pytest.mark.parametrize(
    ("reading", "mode", "message"),
    [
        ({"path": "orders/{{ run.id }}"}, "merge", "must name a key"),
        ({}, "append", "needs `mode: merge`"),
        ({"parent": {"path": "orders", "http": {"since_parameter": "s"}}}, "merge", "cursor of the parent's"),
    ],
)
def test_definitions_that_would_lose_records_are_refused(reading, mode, message):
    source = {"connection": "api", "path": ITEMS, "parent": {"path": "orders"}, **reading}
    target = {"connection": "db", "table": "t", "mode": mode}
    with pytest.raises(ValidationError, match=message):
        CopySpec.model_validate({"from": source, "to": target, "incremental": {"column": "at"}})
