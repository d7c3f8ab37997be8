"""Errors, rate limits and repeated starts."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from types import SimpleNamespace

import pytest
from django.core.files.storage import default_storage
from django.db import connection
from rest_framework.test import APIClient

from apps.portal.api import throttles
from apps.portal.models import CallCount
from apps.runs.api.views import RunViewSet
from apps.runs.models import Run
from tests.support.api import make_client
from tests.support.cast import LOAD_PRICES, PRICES, apply

RUN = "/api/v1/workflows/prices/run/"
KEY = {"Idempotency-Key": "night-1"}


@pytest.mark.parametrize(
    ("method", "body", "media_type", "status", "code"),
    [
        ("PUT", "{}", "application/json", 405, "method_not_allowed"),
        ("POST", "a=1", "text/plain", 415, "unsupported_media_type"),
        ("POST", "{", "application/json", 400, "parse_error"),
        ("POST", "[" * 100_000, "application/json", 400, "parse_error"),
        ("POST", '{"step": "\\ud800"}', "application/json", 400, "parse_error"),
        ("POST", '{"parameters": {"\\u0000": 1}}', "application/json", 400, "parse_error"),
        ("POST", "[]", "application/json", 400, "invalid"),
        ("POST", " " * 3_000_000, "application/json", 413, "too_large"),
    ],
    ids=range(8),
)
def test_a_bad_request_gets_the_one_error_format(prices, operator, method, body, media_type, status, code):
    response = make_client(operator).generic(method, RUN, body, media_type, HTTP_ACCEPT="text/html")

    assert (response.status_code, response.json()["code"]) == (status, code)
    assert response.json()["detail"]


def test_a_crash_gets_it_too_and_tells_only_the_log_why(viewer, monkeypatch, caplog):
    monkeypatch.setattr(RunViewSet, "get_queryset", lambda view: {}["private"])
    client = make_client(viewer)
    client.raise_request_exception = False

    response = client.get("/api/v1/runs/")

    assert (response.status_code, response.json()["code"]) == (500, "server_error")
    assert "private" in caplog.text and "private" not in response.text


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=6015, time=lambda: clock.now)
    monkeypatch.setattr(throttles, "time", clock)
    monkeypatch.setattr(throttles, "meter", throttles.Meter())
    return clock


def test_a_limit_holds_across_processes_with_few_writes(db, clock, django_assert_num_queries):
    meters = [throttles.Meter() for _ in range(4)]
    with django_assert_num_queries(0):
        assert not any(meters[0].count("other", 1000) for _ in range(9))

    passed = sum(not meters[call % 4].count("token", 1000) for call in range(2000))

    assert 1000 <= passed <= 1040
    clock.now += 120
    assert not any(meters[0].count("token", 1000) for _ in range(10))
    assert CallCount.objects.count() == 1


def test_each_token_has_its_own_limit(viewer, clock, settings):
    settings.TOWPATH_API_CALLS_PER_MINUTE = 2
    client = make_client(viewer)

    answers = [client.get("/api/v1/runs/") for _ in range(3)]

    assert [answer.status_code for answer in answers] == [200, 200, 429]
    assert (answers[2]["Retry-After"], answers[2].json()["code"]) == ("45", "throttled")
    assert make_client(viewer).get("/api/v1/runs/").status_code == 200


def test_failed_authentication_is_limited_without_locking_out_a_good_token(viewer, clock, settings):
    settings.TOWPATH_API_FAILURES_PER_MINUTE = 2

    answers = [APIClient().get("/api/v1/runs/", HTTP_AUTHORIZATION=f"Bearer {n}") for n in range(3)]

    assert [answer.status_code for answer in answers] == [401, 401, 429]
    assert answers[2]["Retry-After"] == "45"
    assert make_client(viewer).get("/api/v1/runs/").status_code == 200


def test_a_key_stands_for_one_request_of_one_user(prices, operator, editor):
    client = make_client(operator)
    first, again = (client.post(RUN, {"external_id": "a"}, headers=KEY).json() for _ in range(2))

    assert first["id"] == again["id"]
    assert client.post(RUN, {"external_id": "b"}, headers=KEY).status_code == 409
    assert client.post(RUN, headers={"Idempotency-Key": ""}).status_code == 400
    assert make_client(editor).post(RUN, {"external_id": "a"}, headers=KEY).json()["id"] != first["id"]
    Run.objects.all().delete()
    assert client.post(RUN, {"external_id": "a"}, headers=KEY).status_code == 409
    assert not Run.objects.exists()


def test_racing_calls_to_a_listener_start_one_run(transactional_db, acme, warehouse, operator):
    apply(acme, LOAD_PRICES.replace("inbox", "request") + "    listener: true\n")
    clients, together = [make_client(operator) for _ in range(4)], Barrier(4)

    def call(client, body=PRICES):
        return client.post("/api/v1/workflows/prices/listener/", body, content_type="text/csv", headers=KEY)

    def list_bodies():
        folder = f"payloads/{acme.pk}"
        return set(default_storage.listdir(folder)[1] if default_storage.exists(folder) else ())

    def race(client):
        together.wait()
        try:
            return call(client).json()["id"]
        finally:
            connection.close()

    before = list_bodies()
    with ThreadPoolExecutor(4) as threads:
        started = set(threads.map(race, clients))

    assert call(clients[0], PRICES + "A-4,Pole,1\n").status_code == 409
    assert started == {Run.objects.get().pk}
    assert len(list_bodies() - before) == 1
