"""OAuth 2 against a real provider: renewal, rotation, and what providers answer."""

import os
import signal
import time
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from urllib.parse import parse_qsl

import pytest
from cryptography.fernet import Fernet
from django.utils import timezone

from apps.connections.endpoints import load_endpoints
from apps.connections.models import OAuthGrant
from apps.connections.services import add_connection, change_connection
from apps.connections.token_store import TokenStore
from apps.engine.endpoints import scrub
from apps.engine.errors import StepError, Stopped
from apps.engine.monitor import Monitor
from apps.engine.secret_store import Tokens
from apps.engine.webclient import Call, WebClient
from apps.execution.worker.rpc_previews import preview, try_address, try_connection
from apps.ops.key_rotation import reencrypt_secrets
from apps.ops.retention import work_on_retention
from apps.permissions.members import command_line_member
from apps.tenants.models import Tenant
from tests.support.cast import apply
from tests.support.oauth import FIRST_TOKEN, SECRET, serve_oauth
from tests.support.races import race
from tests.support.remote_agent import AGENT, list_steps
from tests.support.running import read_log, run_now, start, wait_until_ended
from tests.support.waiting import wait_for
from tests.support.web import serve_pages

GRANT, ONE, OTHER = "a" * 64, "1" * 32, "2" * 32
COPY = """
name: orders
steps:
  - id: orders
    copy:
      from:
        connection: api
        path: search
        http:
          headers: {X-Version: 2}
          json: {from: 2024-01-01, share: 0.5, open: true}
          offset_parameter: offset
          limit: 10
      to: {connection: warehouse, table: orders, mode: replace}
"""


@pytest.fixture
def provider():
    with serve_oauth() as running:
        yield running


@pytest.fixture
def member(acme):
    return command_line_member(acme)


@pytest.fixture
def add(member, provider):
    def run(parts=None, options=""):
        parts = parts or provider.rotating
        return add_connection(member=member, name="api", url=provider.api.url + options, parts=parts)

    return run


def open_client(connection):
    endpoint, monitor = load_endpoints(connection.tenant_id, ["api"])["api"], Monitor()
    monitor.secret_store = TokenStore(connection.tenant_id, ["api"])
    return WebClient(endpoint.access, monitor, endpoint)


def get(client):
    return client.send(Call("GET", client.locate("orders"))).status_code


def get_with_new_token(connection, provider):
    provider.access_tokens.clear()
    return get(open_client(connection))


@pytest.mark.django_db(transaction=True)
def test_a_token_is_renewed_in_mid_read_and_kept_when_the_step_fails(acme, add, provider, warehouse):
    def answer(query):
        if query["offset"] == "10":
            provider.access_tokens.clear()
        if query["offset"] == "20" and is_broken:
            return f"Bad request with {provider.issued[-1]}", 400, {}
        return [{"id": one} for one in range(25)[int(query["offset"]) :][:10]]

    provider.answer, is_broken = answer, True
    add(provider.rotating | {"secret_headers": "X-Key: open-sesame"})
    workflow = apply(acme, COPY)
    failed = run_now(workflow)
    assert failed.status == "failed"
    shown = read_log(failed) + str(list(failed.nodes.values()))
    assert "Bad request with" in shown
    assert not any(
        one[name] in shown for one in provider.issued for name in ("access_token", "refresh_token")
    )

    is_broken = False
    assert run_now(workflow).status == "success"
    assert warehouse.query("SELECT count(DISTINCT id), count(*) FROM orders") == [(25, 25)]
    last = provider.api.requests[-1]
    assert (last.headers["X-Key"], last.headers["X-Version"]) == ("open-sesame", "2")
    assert last.text == '{"from": "2024-01-01", "share": 0.5, "open": true}'
    assert provider.issued[-1]["refresh_token"] not in str(list(OAuthGrant.objects.values()))


def test_a_test_before_saving_and_a_preview_keep_the_token(member, add, provider):
    try_address(member=member, name="draft", url=provider.api.url, parts=provider.rotating)
    connection = add()
    assert preview(member=member, connection=connection, source={"path": "orders"})["rows"] == [["1"]]
    assert len(provider.issued) == 1
    try_connection(member=member, connection=connection)
    assert len(provider.issued) == 2
    assert get_with_new_token(connection, provider) == 200


@pytest.mark.django_db(transaction=True)
def test_steps_take_turns_and_share_the_access_token(add, provider):
    connection = add()
    clients = [open_client(connection) for _ in range(4)]
    for renewals in (1, 2, 3):
        assert race(*(partial(get, client) for client in clients)) == [200] * 4
        assert len(provider.login.requests) == renewals
        provider.access_tokens.clear()


def test_stop_waits_for_the_rotated_token(add, provider):
    client = open_client(connection := add())

    def stop():
        client.monitor.stop()
        assert client.monitor.grace_until > time.monotonic()
        time.sleep(0.2)  # Several times as long as any other request takes to notice.

    provider.before_answer = stop
    with pytest.raises(Stopped):
        get(client)
    provider.before_answer = lambda: None
    assert get_with_new_token(connection, provider) == 200


@pytest.mark.django_db(transaction=True)
def test_a_token_entered_during_a_renewal_wins(member, add, provider):
    connection = add()

    def edit():
        provider.before_answer, provider.refresh_tokens = lambda: None, {"entered-later"}
        values = {"url": provider.api.url, "parts": {"refresh_token": "entered-later"}}
        race(partial(change_connection, member=member, connection=connection, **values))

    provider.before_answer = edit
    assert get(open_client(connection)) == 200
    assert get(open_client(connection)) == 200
    assert "refresh_token=entered-later" in provider.login.requests[-1].text


def test_a_dead_holder_loses_its_turn_and_a_late_one_overwrites_nothing(acme, globex):
    store = TokenStore(acme.pk, ["api"])
    take, end = partial(store.take_turn, "api", GRANT), partial(store.end_turn, "api", GRANT)
    assert take(ONE) == take(ONE) == Tokens()
    assert take(OTHER) is None
    OAuthGrant.objects.update(held_until=timezone.now() - timedelta(seconds=1))
    assert take(OTHER) == Tokens()

    end(ONE, Tokens(1, "late"))
    assert take(ONE) is None
    assert take(OTHER).refresh_token == "late"
    end(OTHER, Tokens(2, "newest"))
    end(ONE, Tokens(1, "late"))
    assert take(ONE).refresh_token == "newest"
    assert TokenStore(globex.pk, ["api"]).take_turn("api", GRANT, OTHER) == Tokens()
    with pytest.raises(StepError, match="does not use"):
        store.take_turn("other", GRANT, ONE)


def test_an_agent_keeps_tokens_in_the_portal_and_takes_over_from_a_killed_step(
    start_agent, acme, member, provider
):
    def die(query):
        provider.login.answer = provider.issue
        for pid in list_steps(agent):
            with suppress(ProcessLookupError):  # The preview's may just have ended.
                os.kill(pid, signal.SIGKILL)
        return "", 500, {}

    api = add_connection(
        member=member, name="api", url=provider.api.url, parts=provider.rotating, agent=AGENT
    )
    killed, next_one = (
        apply(acme, f"name: {name}\nagent: {AGENT}\nsteps: [{{id: ask, http: {{connection: api}}}}]")
        for name in ("killed", "next")
    )
    agent = start_agent()
    assert preview(member=member, connection=api, source={"path": "orders"})["rows"] == [["1"]]
    provider.access_tokens.clear()
    provider.login.answer = die
    assert wait_until_ended(start(killed)).status != "success"

    run = start(next_one)
    wait_for(lambda: "Waiting for another step" in read_log(run))
    OAuthGrant.objects.update(held_until=timezone.now())
    assert wait_until_ended(run).status == "success"
    assert OAuthGrant.objects.get().version == len(provider.issued) == 2


def test_a_preview_that_never_gets_its_turn_does_not_blame_the_service(acme, add):
    client = open_client(add())
    TokenStore(acme.pk, ["api"]).take_turn("api", client.oauth.settings.grant, ONE)
    with client.monitor.stopping_after(0.05), pytest.raises(StepError, match="Another step is renewing"):
        client.oauth.obtain()


def test_a_dead_token_says_what_to_do_and_is_tried_once(add, provider):
    provider.refresh_tokens = {"another"}
    client = open_client(add())
    for copy in (client, replace(client)):  # as the requests for a parent's records have
        with pytest.raises(StepError, match="enter the new refresh_token") as raised:
            get(copy)
    assert (raised.value.transient, len(provider.login.requests)) == (False, 1)


def test_tokens_outlast_a_new_key_and_a_month_of_rest(acme, add, provider, settings):
    get(open_client(connection := add()))
    TokenStore(acme.pk, ["draft"]).take_turn("draft", GRANT, ONE)
    key = Fernet.generate_key().decode()
    settings.TOWPATH_ENCRYPTION_KEYS = [key, *settings.TOWPATH_ENCRYPTION_KEYS]
    reencrypt_secrets()
    settings.TOWPATH_ENCRYPTION_KEYS = [key]
    OAuthGrant.objects.update(held_until=timezone.now() - timedelta(days=31))
    Tenant.objects.update(retention_due_at=timezone.now())
    work_on_retention()

    assert OAuthGrant.objects.get().digest != GRANT
    assert get_with_new_token(connection, provider) == 200


def test_after_a_lost_key_the_same_credentials_work_again(member, add, provider, settings):
    get(open_client(connection := add(provider.parts)))
    settings.TOWPATH_ENCRYPTION_KEYS = [Fernet.generate_key().decode()]
    change_connection(member=member, connection=connection, url=provider.api.url, parts=provider.parts)
    assert get(open_client(connection)) == 200


@pytest.mark.parametrize(
    ("way", "options", "tries"),
    [("basic", "", 1), ("body", "", 2), ("unescaped", "", 3), ("body", "?client_auth=body", 1)],
)
def test_the_client_authenticates_as_the_provider_wants(add, provider, way, options, tries):
    provider.ways = {way}
    parts = provider.parts | {"scope": "read", "token_parameters": "audience = https://a/?b=c\n"}
    assert get(open_client(add(parts, options))) == 200
    assert len(provider.login.requests) == tries
    sent = dict(parse_qsl(provider.login.requests[-1].text))
    assert (sent["grant_type"], sent["scope"], sent["audience"]) == (
        "client_credentials",
        "read",
        "https://a/?b=c",
    )


@pytest.mark.parametrize(
    ("answer", "seconds"),
    [
        ({"expires_in": 3600}, 3540),
        ({"expires_in": "100"}, 90),
        ({"expires_in": None}, 600),
        ({"expires_in": "soon", "refresh_token": ""}, 600),
        ("access_token=abcdef&expires_in=3600\n", 3540),
    ],
    ids=str,
)
def test_a_token_is_renewed_before_it_expires(add, provider, monkeypatch, answer, seconds):
    provider.login.answer = lambda query: (
        answer if type(answer) is str else {"access_token": "abcdef", **answer}
    )
    provider.access_tokens.add("abcdef")
    client = open_client(add())
    for now, renewals in ((0, 1), (seconds - 1, 1), (seconds, 2)):
        monkeypatch.setattr("time.time", lambda now=now: 2e9 + now)
        assert (get(client), len(provider.login.requests)) == (200, renewals)
    assert FIRST_TOKEN in provider.login.requests[-1].text
    assert scrub("sent abcdef", [client.connection]) == "sent ***"


@pytest.mark.parametrize(
    ("answer", "cause", "is_transient"),
    [
        (
            {"error": "invalid_client", "error_description": f"Not {SECRET}"},
            r"invalid_client: Not \*\*\*",
            False,
        ),
        ({"ok": False, "error": "invalid_refresh_token"}, "Authorize again", False),
        ({"access_token": "a\r\nX-Admin: 1"}, "no access token", False),
        ("<html>", "Check token_url", False),
        (("", 307, {"Location": "/elsewhere"}), "redirects to", False),
        (("", 502, {}), "Run again later", True),
        (("", 429, {"Retry-After": "3600"}), "longer than Towpath waits", True),
    ],
)
def test_a_refusal_is_explained(add, provider, answer, cause, is_transient):
    provider.login.answer = lambda query: answer
    with pytest.raises(StepError, match=cause) as raised:
        get(open_client(add()))
    assert raised.value.transient == is_transient
    assert (OAuthGrant.objects.get().holder, provider.api.requests) == ("", [])


def test_a_busy_provider_is_asked_again(add, provider):
    answers = iter([lambda query: ("", 429, {"Retry-After": "0"}), provider.issue])
    provider.login.answer = lambda query: next(answers)(query)
    assert get(open_client(add())) == 200


def test_a_service_that_refuses_every_token_ends_the_renewals(add, provider):
    provider.answer = lambda query: ("", 401, {})
    assert (get(open_client(add())), len(provider.issued)) == (401, 3)


def test_no_token_or_header_follows_a_redirect_to_another_server(add, provider):
    client = open_client(add(provider.rotating | {"secret_headers": "X-Key: open-sesame"}))
    with serve_pages() as other:
        other.answer = lambda query: ("", 401, {})
        provider.answer = lambda query: ("", 302, {"Location": other.url})
        client.access = replace(client.access, networks=("127.0.0.1/32",))
        assert get(client) == 401
    (request,) = other.requests
    assert not {"authorization", "x-key"} & set(map(str.lower, request.headers))
    assert "X-Key" not in provider.login.requests[0].headers


def test_the_guard_judges_the_token_url_on_each_use(add, provider):
    client = open_client(add())
    untrusted = replace(client.connection, access=replace(client.access, trusted=False))
    with pytest.raises(StepError, match=r"token URL.*private address"):
        get(WebClient(untrusted.access, client.monitor, untrusted))
    assert not provider.login.requests
