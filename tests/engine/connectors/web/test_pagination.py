"""A web service's records load exactly once, or the step fails, whichever way the service pages."""

import random

import pytest

from apps.engine import preview
from apps.engine.errors import StepError
from apps.engine.job import Window
from apps.engine.monitor import Monitor
from tests.support.web import serve_pages

TWO = [{"id": 1}, {"id": 2}]


@pytest.fixture(scope="module")
def server():
    with serve_pages() as running:
        yield running


@pytest.fixture
def api(server, make_store):
    server.asked.clear()
    server.endpoint = make_store("api", url=server.url).endpoint
    return server


@pytest.fixture
def load(steps, api, sqlite):
    def run(records="rows", column="id", **http):
        steps.copy("api", sqlite, path="orders", records=records, http=http, mode="replace")
        return [row[0] for row in sqlite.rows(f"SELECT {column} FROM t ORDER BY 1")]

    return run


def page(ids, at, size=2):
    return [{"id": one} for one in ids[at : at + size]]


def numbered(ids, query, **more):
    return {"rows": page(ids, (int(query.get("page", 1)) - 1) * 2), **more}


@pytest.mark.parametrize(
    ("keys", "headers"),
    [
        ({"total_count": 4, "incomplete_results": False}, {}),  # GitHub
        ({"has_more": True}, {}),  # Stripe
        ({"@odata.count": 4}, {}),
        ({"d": {"__next": "/x"}}, {}),
        ({"totalSize": 2, "done": False}, {}),  # Salesforce
        ({"startAt": 0, "maxResults": 2, "total": 4}, {}),  # Jira
        ({"isLast": False}, {}),
        ({"paging": {"next": {"after": "abc"}}}, {}),  # HubSpot
        ({"end_of_stream": False}, {}),  # Zendesk
        ({"meta": {"after_cursor": "abc"}}, {}),
        ({"count": 4}, {}),  # Django REST framework
        ({"count": 2, "next": "/x"}, {}),
        ({"hits": {"total": {"value": 4, "relation": "eq"}}}, {}),  # Elasticsearch
        ({"_scroll_id": "abc"}, {}),
        ({"exceededTransferLimit": True}, {}),  # ArcGIS
        ({"offset": "itr1/rec2"}, {}),  # Airtable
        ({"LastEvaluatedKey": {"id": 2}}, {}),  # DynamoDB
        ({"IsTruncated": "true"}, {}),
        ({"link": [{"relation": "next", "url": "/x"}]}, {}),  # FHIR
        ({"page": {"size": 2, "totalElements": 4, "number": 0}}, {}),  # Spring
        ({"meta": {"pagination": {"pageCount": 2}}}, {}),
        ({"nbPages": 3}, {}),
        ({"numFound": 4}, {}),
        ({"total_orders": "4"}, {}),
        ({"continuationToken": "abc"}, {}),
        ({"next_max_id": 77}, {}),
        ({"limit": 2}, {}),
        ({"page": 1}, {}),
        ({}, {"Content-Range": "0-1/4"}),  # PostgREST
        ({}, {"Content-Range": "0-1/*"}),
        ({}, {"X-Next-Page": "2"}),  # GitLab
        ({}, {"X-Total-Count": "4"}),
        ({}, {"X-WP-TotalPages": "2"}),
        ({}, {"x-ms-continuation": "abc"}),
        ({}, {"Sforce-Locator": "abc"}),
        ({}, {"Link": "</x>; rel=last"}),
    ],
    ids=str,
)
def test_a_first_page_that_may_have_more_after_it_is_not_all(api, load, keys, headers):
    api.answer = lambda query: ({"rows": TWO, **keys}, 200, headers)
    with pytest.raises(StepError, match=r"more pages.*one_page"):
        load()


@pytest.mark.parametrize(
    ("keys", "headers"),
    [
        ({"total": 2, "offset": 0, "limit": 2}, {}),
        ({"count": 2, "next": None, "previous": None}, {}),
        ({"page": 1, "per_page": 50}, {}),
        ({"start": 0, "limit": 25, "size": 2}, {}),
        ({"page": 1, "pagelen": 10, "size": 2}, {}),
        ({"pageInfo": {"hasNextPage": False, "endCursor": "abc"}}, {}),
        ({"meta": {"has_more": False}, "links": {"next": "/x"}}, {}),
        ({"_links": {"next": {"href": None}}, "total_pages": 1}, {}),
        ({"_shards": {"total": 5}, "timed_out": False, "took": 30}, {}),
        ({"nextSyncToken": "abc", "@odata.deltaLink": "/x", "next_update": "2030-01-01"}, {}),
        ({"total_amount": 900, "subtotal": 800, "discount": 100, "csrf_token": "abc"}, {}),
        ({"status": 200, "errors": [], "more_info": "/docs", "rate_limit": {"remaining": 9}}, {}),
        ({}, {"X-RateLimit-Remaining": "99", "X-RateLimit-Limit": "2", "X-CSRF-Token": "a", "Age": "9"}),
        ({}, {"X-Auth-Token": "a", "X-Request-Id": "7", "X-Retry-Count": "9", "X-Cache-Hits": "9"}),
        ({}, {"Content-Range": "0-1/2", "X-Next-Page": "", "Sforce-Locator": "null"}),
    ],
    ids=str,
)
def test_a_whole_answer_loads_with_one_request(api, load, keys, headers):
    api.answer = lambda query: ({"rows": TWO, **keys}, 200, headers)
    assert (load(), len(api.asked)) == ([1, 2], 1)


def test_a_page_that_fills_its_limit_may_have_more_after_it(api, load):
    api.answer = lambda query: TWO
    with pytest.raises(StepError, match=r"as full as \$top"):
        load(None, query={"$top": "2"})
    assert load(None, query={"$top": "3"}) == load(None, query={"$top": "2"}, one_page=True) == [1, 2]
    api.answer = lambda query: (page(range(1000), 0, 1000), 200, {"X-SODA2-Fields": '["id"]'})
    with pytest.raises(StepError, match="more pages"):
        load(None)


def test_an_only_page_may_leave_out_the_next_key(api, load):
    api.answer = lambda query: {"rows": TWO, "page": 1}
    assert load(next="next") == [1, 2]


@pytest.mark.parametrize("mode", ["append", "merge"])
def test_a_range_with_no_records_leaves_the_rows_and_the_watermark(api, follow, sqlite, mode):
    reading = {"path": "orders", "records": "rows", "http": {"since_parameter": "since"}}
    feed = follow("api", sqlite, mode, reading=reading)
    for rows, window in (
        ([{"id": 1, "at": "2024-03-09T10:00:00Z"}], None),
        ([], Window("2024-01-01", "2024-02-01")),
    ):
        api.answer = lambda query, rows=rows: {"rows": rows, "total": len(rows)}
        assert feed.run(window=window).loaded == len(rows)
    assert not feed.has_work()
    assert (feed.ids, api.asked[-1]) == ([1], {"since": "2024-03-09T09:49:59Z"})


def by_offset(query):
    return {"rows": page(range(1, 6), int(query["offset"])), "total": 5}


def from_one(query):
    return {"rows": page(range(1, 6), int(query["startIndex"]) - 1), "totalResults": 5}


def by_range(query):
    at = int(query["offset"])
    return ({"rows": page(range(1, 6), at)}, 206, {"Content-Range": f"{at}-/5"}) if at < 5 else ("", 416, {})


def by_last_id(query):
    at = int(query.get("starting_after", 0))
    return {"rows": page(range(1, 6), at), "has_more": at < 3}


def by_header(query):
    at = int(query.get("page", 1))
    return numbered(range(1, 6), query), 200, {"X-Next-Page": str(at + 1) if at < 3 else ""}


def by_links(query):
    at = int(query.get("page", 1))
    return numbered(range(1, 6), query, links=[{"rel": "next", "href": f"?page={at + 1}"}][: at < 3])


def by_mark(query):
    at = int(query.get("mark", "m0")[1:])
    return {"rows": page(range(1, 6), at), "nextCursorMark": f"m{min(at + 2, 5)}"}


def ends_with_404(query):
    return numbered(range(1, 6), query, count=5) if int(query["page"]) < 4 else ("", 404, {})


def repeats_its_last(query):
    return numbered(range(1, 6), {"page": min(int(query["page"]), 3)}, total_pages=3)


def has_an_empty_page(query):
    at = int(query["page"])
    return {"rows": page(range(1, 6), {1: 0, 3: 3}.get(at, 9), 3), "has_more": at < 3}


@pytest.mark.parametrize(
    ("answer", "http"),
    [
        (by_offset, {"offset_parameter": "offset"}),
        (from_one, {"offset_parameter": "startIndex", "query": {"startIndex": "1"}}),
        (by_range, {"offset_parameter": "offset"}),
        (by_last_id, {"cursor": "rows.-1.id", "cursor_parameter": "starting_after"}),
        (by_header, {"cursor": "X-Next-Page", "cursor_parameter": "page"}),
        (by_links, {"next": "links.next"}),
        (by_mark, {"cursor": "nextCursorMark", "cursor_parameter": "mark"}),
        (ends_with_404, {"page_parameter": "page"}),
        (repeats_its_last, {"page_parameter": "page"}),
        (has_an_empty_page, {"page_parameter": "page"}),
    ],
)
def test_each_pagination_style_gives_all_records(api, load, answer, http):
    api.answer = answer
    assert load(**http) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("name", ["id", "boat"])
def test_an_offset_that_is_taken_for_a_page_number_is_named(api, load, name):
    api.answer = lambda query: [{name: one} for one in range(4)][int(query["offset"]) :][:2]
    with pytest.raises(StepError, match=r"overlap.*offset_parameter"):
        load(None, page_parameter="offset", first_page=0)
    assert load(None, name, offset_parameter="offset") == [0, 1, 2, 3]


def test_a_total_that_the_pages_do_not_reach_fails(api, load):
    api.answer = lambda query: numbered(range(4), query, total=9)
    with pytest.raises(StepError, match=r"gave 4 record.*total states 9.*check_total"):
        load(page_parameter="page")
    assert load(page_parameter="page", check_total=False) == [0, 1, 2, 3]


def test_a_service_that_counts_pages_from_zero_is_noticed(api, load):
    api.answer = lambda query: {"rows": page(range(6), int(query["page"]) * 2), "totalPages": 3}
    with pytest.raises(StepError, match="first_page"):
        load(page_parameter="page")
    assert load(page_parameter="page", first_page=0) == list(range(6))


@pytest.mark.parametrize(
    ("keys", "code"),
    [
        ({"rows": TWO, "timed_out": True}, "partial_answer"),
        ({"rows": None, "error": "No data access"}, "service_error"),
        ({"rows": [], "error": {"code": 7}}, "service_error"),
    ],
)
def test_a_page_that_reports_a_failure_is_not_the_end(api, load, keys, code):
    api.answer = lambda query: keys if query["page"] == "2" else numbered([7, 8], query)
    with pytest.raises(StepError) as raised:
        load(page_parameter="page")
    assert raised.value.code == code


@pytest.mark.parametrize("key", [(), "id"])
def test_an_unstable_order_that_hides_a_record_fails(api, load, key):
    api.answer = lambda query: numbered([1, 2, 4, 1], query)
    with pytest.raises(StepError, match="overlap"):
        load(page_parameter="page", key=key)


def test_equal_records_are_not_an_overlap(api, load):
    def serve(name, values):
        api.answer = lambda query: [{name: one} for one in values][int(query["at"]) :][:2]

    serve("boat", [1, 2, 1, 3])
    assert load(None, "boat", offset_parameter="at") == [1, 1, 2, 3]
    serve("boat", [1, 2, 2, 3])
    with pytest.raises(StepError, match="allow_repeats"):
        load(None, "boat", offset_parameter="at")
    assert load(None, "boat", offset_parameter="at", allow_repeats=True) == [1, 2, 2, 3]


def test_a_key_loads_a_record_that_a_cursor_repeats_once(api, load, sqlite):
    pages = {"": ([(1, "a"), (2, "a")], "x"), "x": ([(2, "a"), (1, "b"), (3, "a")], None)}

    def answer(query):
        rows, cursor = pages[query.get("cursor", "")]
        return {"rows": [{"id": one, "v": v} for one, v in rows], "cursor": cursor}

    api.answer = answer
    with pytest.raises(StepError, match="`key`"):
        load(cursor="cursor")
    load(cursor="cursor", key="id")
    assert sqlite.rows("SELECT id, v FROM t ORDER BY id") == [(1, "b"), (2, "a"), (3, "a")]


@pytest.mark.parametrize("seed", range(24))
def test_a_change_between_two_pages_loses_and_duplicates_nothing(api, load, seed):
    chance = random.Random(seed)
    ids, moment = list(range(9)), chance.randint(2, 4)
    change = ("delete", "insert", "delete and append", "move to the end")[seed % 4]
    http = ({"page_parameter": "page"}, {"offset_parameter": "at"}, {})[seed % 3]
    gone = chance.randrange(2)

    def answer(query):
        if len(api.asked) == moment:
            if change != "insert":
                ids.remove(gone)
            if change != "delete":
                ids.insert(0 if change == "insert" else 99, gone if change == "move to the end" else 100)
        at = int(query.get("at", 0)) + (int(query.get("page", 1)) - 1) * 2
        link = {"Link": f"<?at={at + 2}>; rel=next"} if at + 2 < len(ids) and not http else {}
        return {"rows": page(ids, at), **({"total": len(ids)} if seed >= 12 else {})}, 200, link

    api.answer = answer
    assert load(**http) == sorted(ids)


def test_a_service_that_keeps_changing_fails_or_needs_a_key(api, load):
    ids = list(range(6))

    def answer(query):
        if query["page"] == "2":
            ids.insert(0, len(ids))
        return numbered(ids, query)

    api.answer = answer
    with pytest.raises(StepError, match="`key`"):
        load(page_parameter="page")
    before = sorted(ids)
    assert load(page_parameter="page", key="id") == [*before, len(before)]


@pytest.mark.parametrize("http", [{"offset_parameter": "at"}, {"cursor": "after"}], ids=str)
def test_a_list_that_records_keep_leaving_loads_by_its_key(api, load, http):
    chance, ids = random.Random(1), list(range(200))

    def answer(query):
        if len(api.asked) % 2:
            ids.remove(chance.choice(ids))
        at = int(query.get("at", 0)) + sum(one <= int(query.get("cursor", -1)) for one in ids)
        rows = page(ids, at, 40)
        return {"rows": rows, "total": len(ids), "after": rows[-1]["id"] if rows else None}

    api.answer = answer
    with pytest.raises(StepError, match="leaving, name their `key`"):
        load(**http)
    before, loaded = set(ids), load(key="id", **http)
    assert set(ids) <= set(loaded) <= before
    assert len(set(loaded)) == len(loaded)


def test_a_key_does_not_hide_an_unstable_page_order(api, load):
    chance = random.Random(2)
    api.answer = lambda query: page(chance.sample(range(60), 60), int(query["at"]), 15)
    with pytest.raises(StepError, match="sort the records"):
        load(None, offset_parameter="at", key="id")


def test_part_of_a_key_may_be_null(api, load):
    api.answer = lambda query: [{"id": 1, "region": None}, {"id": 1, "region": "north"}]
    assert load(None, key=["id", "region"]) == [1, 1]


@pytest.mark.parametrize(
    "http", [{"page_parameter": "page"}, {"offset_parameter": "at"}, {"next": "to"}], ids=str
)
def test_a_flag_that_means_something_else_can_be_overridden(api, load, http, monkeypatch):
    def answer(query):
        at = int(query.get("at", 0)) + (int(query.get("page", 1)) - 1) * 2
        return {"rows": page(range(3), at), "to": None if at else "?at=2", "report": {"is_final": False}}

    monkeypatch.setattr("apps.engine.connectors.web.pagination.MAX_PROMISED_PAGES", 5)
    api.answer = answer
    with pytest.raises(StepError, match=r"is_final.*check_total: false"):
        load(max_pages=20, **http)
    assert load(check_total=False, **http) == [0, 1, 2]


@pytest.mark.parametrize("check_total", [True, False])
def test_empty_pages_that_promise_more_are_passed(api, load, monkeypatch, check_total):
    def answer(query):
        number = int(query["page"])
        return {"rows": [{"id": number}] * (number in (1, 6, 11)), "has_more": number < 11}

    monkeypatch.setattr("apps.engine.connectors.web.pagination.MAX_PROMISED_PAGES", 5)
    api.answer = answer
    assert load(page_parameter="page", check_total=check_total) == [1, 6, 11]


def test_a_filter_that_the_answer_repeats_is_no_sign(api, load):
    api.answer = lambda query: {"rows": TWO, "filters": {"done": False, "incomplete": True}}
    assert load(query={"done": "false", "incomplete": "true"}) == [1, 2]


def test_an_only_page_may_have_a_cursor_beside_the_configured_style(api, load):
    api.answer = lambda query: {"rows": TWO, "paging": {"cursors": {"before": "a", "after": "b"}}}
    assert load(next="paging.next") == [1, 2]
    api.answer = lambda query: {"rows": TWO, "newStartPageToken": "77"}
    with pytest.raises(StepError, match=r"has no nextPageToken.*check_total: false"):
        load(cursor="nextPageToken")
    assert load(cursor="nextPageToken", check_total=False) == [1, 2]


@pytest.mark.parametrize(
    ("error", "more"),
    [("No more records", {}), ("0", {}), ({"code": 0, "message": "OK"}, {}), ("Bad page", {"total": 3})],
    ids=str,
)
def test_an_empty_page_whose_error_is_no_failure_is_the_end(api, load, error, more):
    api.answer = lambda query: numbered(range(3), query, error=error, **more)
    assert load(page_parameter="page") == [0, 1, 2]


def test_a_cursor_costs_no_second_read(api, load):
    api.answer = by_last_id
    load(cursor="rows.-1.id", cursor_parameter="starting_after")
    assert len(api.asked) == 4


def test_a_preview_asks_how_pages_follow_and_then_reads_few(api):
    api.answer = lambda query: {"rows": page(range(999), int(query.get("at", 0)), 15), "total": 999}
    source = {"path": "orders", "records": "rows"}
    assert "offset_parameter" in preview.preview(api.endpoint, Monitor(), source)["problem"]["options"]
    found = preview.preview(api.endpoint, Monitor(), source | {"http": {"offset_parameter": "at"}})
    assert (found["problem"], len(found["rows"]), len(api.asked)) == (None, 20, 3)
