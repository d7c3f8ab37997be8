import ssl
from dataclasses import replace

import pytest

from apps.engine import preview
from apps.engine.errors import StepError, Stopped
from apps.engine.job import Window
from apps.engine.monitor import Monitor
from tests.support.waiting import wait_for
from tests.support.web import make_certificate, serve_pages

PAGES = [[{"id": 1}, {"id": 2}], [], [{"id": 3}]]


@pytest.fixture
def api(make_store):
    with serve_pages() as server:
        server.endpoint = make_store("api", url=server.url).endpoint
        yield server


@pytest.fixture
def load(steps, api, sqlite):
    def run(**reading):
        steps.copy("api", sqlite, path="orders", **reading)
        return [row[0] for row in sqlite.rows("SELECT id FROM t ORDER BY id")]

    return run


def by_link(query):
    at = int(query.get("at", 0))
    return PAGES[at], 200, {"Link": f'<?at=0>; rel="first", <?at={at + 1}>; rel="next"'} if at < 2 else {}


def by_key(query):
    at = int(query.get("at", 0))
    more = {"cursor": at + 1, "url": f"/v1/orders?at={at + 1}"} if at < 2 else {"cursor": None, "url": ""}
    return {"result": {"items": PAGES[at]}, "meta": more}


def test_link_headers_continue_past_an_empty_page(api, load):
    api.answer = by_link
    assert load() == [1, 2, 3]


@pytest.mark.parametrize("http", [{"next": "meta.url"}, {"cursor": "meta.cursor", "cursor_parameter": "at"}])
def test_a_key_continues_past_an_empty_page(api, load, http):
    api.answer = by_key
    assert load(records="result.items", http=http) == [1, 2, 3]


def test_numbered_pages_end_at_an_empty_one_and_keep_the_query(api, load):
    api.answer = lambda query: PAGES[int(query["p"])]
    assert load(http={"page_parameter": "p", "first_page": 0, "query": {"q": "a&b"}}) == [1, 2]
    assert api.asked == [{"q": "a&b", "p": page} for page in "010"]


def test_values_are_exact(api, steps, postgres):
    api.answer = lambda query: '[{"n": 12345678901234567890.123456789, "zip": "007", "more": {"a": 0.10}}]'
    steps.copy("api", postgres, path="orders")
    assert postgres.rows("SELECT n::text, zip, more->>'a' FROM t") == [
        ("12345678901234567890.123456789", "007", "0.10")
    ]


@pytest.mark.parametrize(
    ("answer", "reading", "code"),
    [
        (([], 200, {"Link": "</v1/orders>; rel=next"}), {}, "paging_loop"),
        (PAGES[0], {"http": {"page_parameter": "ignored"}}, "paging_loop"),
        ({"data": PAGES[0], "next": "?p=2"}, {"records": "data"}, "more_pages"),
        ({"data": PAGES[0], "has_more": True}, {"records": "data", "http": {"cursor": "typo"}}, "more_pages"),
        ({"data": PAGES[0]}, {}, "no_records"),
        ({"data": PAGES[0]}, {"records": "typo"}, "no_records"),
        ([1, 2], {}, "not_a_record"),
        ("<html>", {}, "invalid_json"),
        pytest.param("[" * 100_000, {}, "invalid_json", id="deep"),
        (("", 500, {}), {}, "http_status"),
        (("", 429, {"Retry-After": "0"}), {}, "rate_limited"),
        (("", 503, {"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}), {}, "rate_limited"),
    ],
)
def test_a_bad_answer_loads_nothing(api, load, sqlite, answer, reading, code):
    api.answer = lambda query: answer
    with pytest.raises(StepError) as raised:
        load(**reading)
    assert raised.value.code == code
    assert not sqlite.has_table("t")


@pytest.mark.parametrize("status", [200, 302])
def test_a_link_to_another_server_is_not_followed(api, load, status):
    with serve_pages() as other:
        api.answer = lambda query: (
            PAGES[0],
            status,
            {"Link": f"<{other.url}>; rel=next", "Location": other.url},
        )
        with pytest.raises(StepError, match="another host"):
            load()
    assert not other.asked


def test_pages_and_bytes_are_limited(api, load, monkeypatch):
    api.answer = by_link
    with pytest.raises(StepError, match="over 2 pages"):
        load(http={"max_pages": 2})
    monkeypatch.setattr("apps.engine.connectors.web.fetch.MAX_TOTAL_BYTES", 10)
    with pytest.raises(StepError, match="over 10 bytes"):
        load()


def test_a_busy_service_is_asked_again(api, load):
    answers = iter([("", 429, {"Retry-After": "0"}), ("", 503, {"Retry-After": "0"}), PAGES[0]])
    api.answer = lambda query: next(answers)
    assert load() == [1, 2]


def test_stop_ends_the_wait(api, load, steps, background):
    api.answer = lambda query: ("", 429, {"Retry-After": "600"})
    running = background(load)
    wait_for(lambda: "again in 600 s" in steps.log)
    steps.job.monitor.stop()
    with pytest.raises(Stopped):
        running.result(30)
    assert len(api.asked) == 1


def test_no_records_keep_a_table_unless_it_may_be_emptied(api, load):
    api.answer = by_link
    load()
    api.answer = lambda query: []
    assert load() == [1, 2, 3]
    with pytest.raises(StepError, match="allow_empty"):
        load(mode="replace")
    assert load(mode="replace", options={"allow_empty": True}) == []


@pytest.mark.parametrize("zone", ["Z", ""])
def test_only_new_records_are_asked_for_and_loaded(api, follow, sqlite, zone):
    records = []
    api.answer = lambda query: [one for one in records if one["at"] > query.get("since", "")]
    feed = follow("api", sqlite, reading={"path": "orders", "http": {"since_parameter": "since"}})
    assert feed.run().received == 0

    records += [{"id": 1, "at": f"2024-03-09T10:00:00{zone}", "rare": "x"}]
    records += [{"id": 2, "at": f"2024-03-10T14:30:00{zone}"}]
    feed.run()
    assert not feed.has_work()
    records += [{"id": 3, "at": f"2024-03-10T14:20:00{zone}"}, {"id": 4, "at": f"2024-03-10T15:00:00{zone}"}]
    assert feed.has_work()
    feed.run()
    assert api.asked[-1] == {"since": f"2024-03-10T{14 if zone else 13}:19:59{zone}"}
    kept = records[:]
    records.clear()
    feed.run()
    records += kept
    feed.run()
    assert feed.ids == [1, 2, 3, 4]


def test_a_preview_reads_only_the_first_pages(api):
    api.answer = lambda query: {"data": [{"id": f"{query.get('p')}-{n}"} for n in range(15)]}
    source = {"path": "orders", "http": {"page_parameter": "p"}}
    assert preview.preview(api.endpoint, Monitor(), source)["problem"]["options"] == ["records"]
    found = preview.preview(api.endpoint, Monitor(), source | {"records": "data"})
    assert (len(found["rows"]), found["row_count"], len(api.asked)) == (20, None, 3)


def test_a_private_ca_is_trusted_only_when_it_is_given(steps, make_store, sqlite, tmp_path):
    certificate, key = make_certificate(tmp_path / "server")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with serve_pages(tls) as server:
        server.answer = by_link
        endpoint = make_store("api", url=server.url).endpoint
        with pytest.raises(StepError, match="unknown issuer"):
            steps.copy("api", sqlite, path="orders")
        steps.endpoints["api"] = replace(endpoint, options={"ca_certificate": certificate.read_text()})
        assert steps.copy("api", sqlite, path="orders").loaded == 3


def test_a_range_with_no_records_loads_nothing(api, follow, sqlite):
    api.answer = lambda query: []
    feed = follow("api", sqlite, reading={"path": "orders"})
    assert feed.run(window=Window("2024-01-01", "2024-02-01")).received == 0
