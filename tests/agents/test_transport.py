"""What is checked before any call is served."""

import json
import logging
import math
from ipaddress import ip_network
from typing import Any

import pytest
from django.db import OperationalError
from hypothesis import given
from hypothesis import strategies as st
from pydantic import JsonValue

from apps.agents.api.http import has_too_many_values
from apps.engine.worker import wire
from tests.agents.caller import Caller, Unreadable, refusal

FAR, PROXY = "203.0.113.9", "10.0.0.2"
TEXT = st.text('ab,[{"\\\0é') | st.text()
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXT, inner, max_size=4),
    max_leaves=12,
)


def test_plain_http_is_served_only_to_this_machine(depot, settings):
    def is_served(peer, proxies=(), **headers):
        settings.TOWPATH_TRUSTED_PROXIES = [ip_network(one) for one in proxies]
        meta = {f"HTTP_X_FORWARDED_{name.upper()}": value for name, value in headers.items()}
        try:
            return bool(depot.post(wire.POLL, depot.describe(), REMOTE_ADDR=peer, **meta))
        except wire.Failure as failure:
            assert failure.code == "insecure"
            return False

    assert is_served("127.0.0.1") and is_served("::1") and is_served("127.0.0.1", ["127.0.0.1"])
    assert is_served(PROXY, [PROXY], proto="https", For=FAR)
    assert not is_served(FAR)
    assert not is_served(FAR, [PROXY], proto="https", For="127.0.0.1")
    assert not is_served(PROXY, [PROXY], proto="http", For="127.0.0.1")
    assert not is_served("127.0.0.1", ["127.0.0.1"], proto="http")
    assert not is_served("127.0.0.1", For=FAR)


def test_a_body_is_not_read_unless_the_token_and_its_length_are_right(depot):
    def send(length, **meta):
        return refusal(depot.post, wire.POLL, CONTENT_LENGTH=length, **{"wsgi.input": Unreadable()}, **meta)

    assert send("100", HTTP_AUTHORIZATION="Bearer tpa_wrong").code == "bad_token"
    assert send(str(wire.MAX_POLL_BYTES + 1)).code == "too_large"
    assert "Content-Length" in send("").detail
    assert depot.client.get("/agent/v1/poll").status_code == 400
    assert "The portal runs Towpath" in depot.client.post("/agent/v2/poll").json()["detail"]


def test_a_wrong_poll_is_refused_by_the_name_of_its_field(depot):
    good = json.loads(depot.describe())
    wrong = {"process": "x", "version": "", "host": "a\0", "pid": 2**31, "concurrency": 0, "free_slots": -1}

    for field, value in wrong.items():
        assert refusal(depot.post, wire.POLL, json.dumps(good | {field: value})).detail.startswith(field)
    assert "nested too deeply" in refusal(depot.post, wire.POLL, b"[" * 10_000).detail
    assert depot.post(wire.POLL, json.dumps(good | {"of_a_later_version": 1}))


def test_too_many_calls_are_refused_and_hold_up_no_other_agent(depot, settings, frozen_meter):
    settings.TOWPATH_API_CALLS_PER_MINUTE = settings.TOWPATH_API_FAILURES_PER_MINUTE = 2
    other, revoked = Caller("other"), Caller("other")
    revoked.token.delete()
    depot.poll(), depot.poll()

    failure = refusal(depot.poll)

    assert (failure.code, failure.retry_after) == ("throttled", 15)
    assert [refusal(revoked.poll).code for _ in range(3)] == ["bad_token", "bad_token", "throttled"]
    assert other.poll()


@pytest.mark.parametrize(("kind", "code"), [(ValueError, "server_error"), (OperationalError, "unavailable")])
def test_an_error_in_the_portal_shows_nothing_of_the_call(depot, monkeypatch, caplog, kind, code):
    secret = "hunter" + "2-secret"

    def fail(*arguments):
        raise kind(secret if kind is ValueError else "the connection is closed")

    monkeypatch.setattr("apps.agents.api.views.answer_poll", fail)
    with caplog.at_level(logging.DEBUG):
        failure = refusal(depot.poll)

    assert failure.code == code
    assert secret not in failure.detail + caplog.text and depot.text not in caplog.text
    # An outage would otherwise log a line for each poll of each agent.
    assert ("/agent/v1/poll" in caplog.text) == (code == "server_error")
    assert ("in fail" in caplog.text) == (kind is ValueError)


def test_bytes_and_numbers_that_json_lacks_survive_the_wire():
    kind, value = tuple[bytes, float, dict[str, Any]], (b"\xff\0", math.inf, {"a": [-math.inf]})

    assert wire.decode(kind, wire.encode(kind, value)) == value


def count_separators(value):
    children = list(value.values()) if isinstance(value, dict) else value
    return max(len(children), 1) + sum(map(count_separators, children)) if isinstance(children, list) else 0


@given(JSON)
def test_any_value_survives_the_wire_and_is_counted_whatever_its_text_holds(value):
    body, count = wire.encode(JsonValue, [value]), count_separators([value])

    assert wire.decode(JsonValue, body) == [value]
    assert not has_too_many_values(body, count) and has_too_many_values(body, count - 1)
