"""The OpenAPI description is complete, and the API keeps to it."""

import json
import os
import re
import socket

import pytest
import schemathesis
from django.core.handlers.wsgi import WSGIHandler
from django.core.management import call_command
from django.core.signals import request_finished, request_started
from django.db import close_old_connections, transaction
from django.urls import get_resolver
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from playwright.sync_api import expect
from requests import Request
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from apps.execution.worker import queue, rpc
from apps.permissions.tokens import create_site_token, create_token
from apps.portal.api.reference import describe_api
from tests.portal.access_table import API, SITE_API
from tests.portal.test_access import fill, ids, list_served, send  # noqa: F401
from tests.support.api import make_client, make_site_client
from tests.support.cast import LOAD_PRICES, PRICES, apply
from tests.support.running import run_now

EXAMPLES = int(os.environ.get("API_EXAMPLES", "4"))
CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
]


def list_operations():
    return [
        (path, method, operation)
        for path, item in describe_api()["paths"].items()
        for method, operation in item.items()
    ]


def test_the_description_is_valid_and_made_without_a_warning(tmp_path):
    call_command("spectacular", "--validate", "--fail-on-warn", file=tmp_path / "openapi.yaml")


def test_every_endpoint_says_what_it_does_and_answers():
    def blur(route):
        return re.sub(r"\(\?P<.*?\)|<.*?>|\{.*?\}", "*", route).strip("/$").replace("\\", "")

    served = {(blur(route), method) for route, method in list_served(get_resolver()) if method}
    described = {
        (blur(path), method)
        for path, method, operation in list_operations()
        if operation.get("summary")
        and all("content" in answer or status == "204" for status, answer in operation["responses"].items())
    }

    assert {one for one in served if one[0].startswith("api/v1/")} - described == set()


@pytest.fixture
def offline(monkeypatch):
    """No name is found, no socket connects, and no worker is asked, whatever a request names."""

    def find_nothing(*arguments, **options):
        raise socket.gaierror(socket.EAI_NONAME, "Unknown")

    monkeypatch.setattr(socket, "getaddrinfo", find_nothing)
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: pytest.fail(f"Connected to {address}"))
    monkeypatch.setattr(rpc, "_send", lambda message: json.dumps({"error": "No worker answers."}))


@pytest.fixture
def site():
    """The real handler, made to leave the test's transaction open."""
    for signal in request_started, request_finished:
        signal.disconnect(close_old_connections)
    yield WSGIHandler()
    for signal in request_started, request_finished:
        signal.connect(close_old_connections)


def is_of_site(path):
    return path.startswith("/api/v1/site/")


def find_real_path(operation, known):
    """The values in an address of this operation that names rows which exist."""
    pattern = re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)", operation.path)
    prefix, rows = ("/api/v1/site/", SITE_API) if is_of_site(operation.path) else ("/api/v1/", API)
    routes = (prefix + fill(row[1], known) for row in rows if row[0] == operation.method.upper())
    return next((found.groupdict() for route in routes if (found := re.fullmatch(pattern, route))), {})


def check_answer(schema, response, body):
    method, path = response.wsgi_request.method, response.wsgi_request.path
    operation = schema.find_operation_by_path(method, path)
    answer = schemathesis.Response(
        status_code=response.status_code,
        headers={name: [value] for name, value in response.items()},
        content=body,
        request=Request(method, f"http://localhost{path}").prepare(),
        elapsed=0,
        verify=False,
    )
    case = operation.Case(path_parameters=dict.fromkeys(re.findall(r"\{(\w+)\}", operation.path), "1"))
    case.validate_response(answer, checks=CHECKS)


def test_each_valid_request_is_answered_as_described(ids, tenant_admin, site_admin, offline):  # noqa: F811
    schema, client = schemathesis.openapi.from_dict(describe_api()), make_client(tenant_admin)

    for row in API:
        if row[1] != "nothing/":
            response = send(client, "/api/v1/", row, ids)
            check_answer(schema, response, response.body.encode())
    client = make_site_client(site_admin)
    for row in SITE_API:
        response = send(client, "/api/v1/site/", row, ids)
        check_answer(schema, response, response.body.encode())


def test_a_real_runs_results_are_as_described(transactional_db, acme, inbox, warehouse, editor, monkeypatch):
    monkeypatch.setattr(queue, "wake_for_request", rpc.answer_next_request)
    schema, client = schemathesis.openapi.from_dict(describe_api()), make_client(editor)
    (inbox / "prices.csv").write_text(f"{PRICES}A-4,Pole,dear\n")
    lenient = "          cast: {price: 'decimal(8,2)'}\n          max_error_percent: 50\n"
    run = run_now(apply(acme, LOAD_PRICES + lenient))
    parts = "nodes", "metrics", "files", "errors", "log", "rejects", "rejects/summary"
    table = client.get("/api/v1/tables/?q=warehouse").json()["results"][0]["id"]
    others = "monitoring/", "monitoring/?by=workflow", "tables/", f"tables/{table}/loads/", "workflows/"

    for route in *(f"runs/{run.pk}/{part}/" for part in parts), *others:
        response = client.get(f"/api/v1/{route}")
        assert response.json()["results"], route
        check_answer(schema, response, response.content)
    [load] = client.get(f"/api/v1/tables/{table}/loads/").json()["results"]
    assert set(load["rows"]) == set(schema.raw_schema["components"]["schemas"]["LoadCounts"]["properties"])
    with pytest.raises(BaseExceptionGroup):
        check_answer(schema, response, b'{"results": [{}], "next": null}')
    for connection, source in ("inbox", {"path": "prices.csv"}), ("warehouse", {"table": "prices"}):
        base = f"/api/v1/connections/{connection}"
        for response in client.post(f"{base}/preview/", source), client.get(f"{base}/tables/"):
            assert response.status_code == 200
            check_answer(schema, response, response.content)


def test_generated_requests_find_no_crash_and_no_mismatch(ids, tenant_admin, site_admin, offline, site):  # noqa: F811
    schema = schemathesis.openapi.from_dict(describe_api())
    token, site_token, faults = (
        create_token(member=tenant_admin)[1],
        create_site_token(user=site_admin)[1],
        [],
    )

    def sign_in(environ, respond):
        """Behind the generator's back, or it would spend its bad requests on bad tokens."""
        text = site_token if is_of_site(environ["PATH_INFO"]) else token
        return site(environ | {"HTTP_AUTHORIZATION": f"Bearer {text}", "HTTP_TOWPATH_TENANT": ""}, respond)

    schema.app = sign_in

    def try_out(operation):
        real = find_real_path(operation, ids)

        @seed(7)
        @settings(max_examples=EXAMPLES, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
        @given(
            st.one_of(
                *(
                    operation.as_strategy(generation_mode=mode, **({"path_parameters": real} if real else {}))
                    for mode in schemathesis.GenerationMode
                )
            )
        )
        def call(case):
            with transaction.atomic():
                response = case.call()
                transaction.set_rollback(True)
            assert response.status_code != 401
            case.validate_response(response, checks=CHECKS)

        call()

    for path, method, _ in list_operations():
        try:
            try_out(schema[path][method])
        except (Exception, BaseExceptionGroup) as fault:
            faults.append(f"{method} {path}: {fault!r} {getattr(fault, '__notes__', '')}")

    assert not faults, "\n\n".join(faults)


def test_the_reference_can_be_browsed(page, live_server):
    count = len(list_operations())  # This builds the description, which the page would have to wait for.
    page.goto(f"{live_server.url}/api/")
    page.get_by_text("Start a run", exact=True).click()

    expect(page.locator(".opblock")).to_have_count(count)
    expect(page.get_by_text("Idempotency-Key").first).to_be_visible()
