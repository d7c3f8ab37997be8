"""Pages and API calls whose source is slow or hangs."""

import socket
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from datetime import timedelta
from itertools import islice
from unittest.mock import Mock

import httpx
import pytest
from django.utils import timezone
from playwright.sync_api import expect

from apps.connections.models import Allowance
from apps.core.waiting_threads import reserve_thread
from apps.engine.errors import StepError
from apps.execution.actions.force_release import fingerprint_lock
from apps.execution.models import RpcRequest
from apps.execution.worker import queue, rpc
from apps.locks.models import Lock
from apps.permissions.models import AuditEvent
from apps.permissions.tokens import create_token
from apps.portal.web.middleware import rpc as middleware
from tests.support.cast import apply, connect
from tests.support.pages import client_for, sign_in
from tests.support.running import lose_worker, wait_until_ended
from tests.support.waiting import wait_for


@pytest.fixture
def silent_server(acme):
    """Yield the URL of acme's connection `slow`, which leads to a socket that never answers."""
    with socket.create_server(("127.0.0.1", 0), backlog=64) as server:
        url = f"postgresql://me:secret@127.0.0.1:{server.getsockname()[1]}/shop?connect_timeout=60"
        connect(acme, "slow", url)
        yield url


@pytest.fixture
def manual_replies(monkeypatch):
    """Pages do not wait at all, and requests wait until the test answers them."""
    monkeypatch.setattr(middleware, "PAGE_WAIT_SECONDS", 0)
    monkeypatch.setattr(rpc, "PICK_UP_SECONDS", 600)
    monkeypatch.setattr(queue, "wake_for_request", lambda agent: None)


def press_test(client, connection, site="/t/acme"):
    form = {"url": connection.display_url, "_test": ""}
    return client.post(f"{site}/connections/{connection.pk}/change/", form)


def resume(client, waiting):
    return client.post(waiting.context["url"], dict(waiting.context["fields"])).text


def poll(client, waiting):
    return client.get(waiting.context["url"], headers={"Towpath-Poll": "1"}).json()["state"]


def test_hanging_calls_leave_room_for_other_tenants_and_for_recovery(
    portal_command, silent_server, editor, outsider, prices, tmp_path
):
    lost, _ = lose_worker(prices, after_commit=True)
    lost.nodes.update(lease_until=timezone.now() + timedelta(hours=1))  # Recovery leaves it alone until then.
    web, worker = portal_command.start("web", "--port", 0, "--processes", 1), portal_command.start("worker")
    connect(outsider.tenant, "files", f"file://{tmp_path}")
    connect(outsider.tenant, "slow", silent_server)
    ours, theirs = (create_token(member=member)[1] for member in (editor, outsider))
    client = httpx.Client(base_url=web.wait_until_ready().url, timeout=60)
    worker.wait_until_ready()

    def call(name, token):
        return client.post(f"/api/v1/connections/{name}/test/", headers={"Authorization": f"Bearer {token}"})

    def flood(token, *, waiting):
        calls = [threads.submit(call, "slow", token) for _ in range(24)]
        for future in islice(as_completed(calls), len(calls) - waiting):
            refused = future.result()
            assert (refused.status_code, refused.json()["code"]) == (429, "throttled")
            assert refused.headers["Retry-After"] == "5"
        return calls

    with client, ThreadPoolExecutor(40) as threads:
        assert set(threads.map(lambda _: call("files", theirs).status_code, range(8))) == {200}
        calls = flood(ours, waiting=8)
        assert call("files", theirs).status_code == 200
        calls += flood(theirs, waiting=4)
        wait_for(lambda: RpcRequest.objects.filter(is_taken=True).count() == 12)

        assert client.get("/", follow_redirects=True).status_code == 200
        lost.nodes.update(lease_until=timezone.now())
        queue.wake_for_recovery("default")
        assert wait_until_ended(lost).status == "success"
        assert sum(not one.done() for one in calls) == 12

        assert worker.stop() == 0
    assert sum("The worker was stopped" in one.result().text for one in calls) == 12


def test_the_waiting_page_continues_with_what_was_typed(
    page, live_server, manual_replies, editor, postgres_url
):
    Allowance.objects.create(tenant=editor.tenant, kind="network", value="127.0.0.1/32")
    address = f"{live_server.url}/t/acme/new/connection/?for=load"
    sign_in(page, address, editor)
    page.locator("[name=name]").fill("shop")
    page.locator("[name=url]").fill(postgres_url)
    page.get_by_role("button", name="Test connection").click()
    expect(page.get_by_role("heading", name="Waiting for shop", level=2)).to_be_visible()

    rpc.answer_next_request("default")

    expect(page.get_by_role("alert")).to_contain_text("The connection works: PostgreSQL")
    expect(page.locator("[name=url]")).to_have_value(postgres_url)
    expect(page).to_have_url(address)
    assert AuditEvent.objects.filter(action="connection.test").count() == 1
    assert not RpcRequest.objects.exists()

    page.get_by_role("button", name="Add and continue").click()
    expect(page.get_by_role("heading", name="Waiting for shop", level=2)).to_be_visible()
    RpcRequest.objects.all().delete()
    expect(page.get_by_role("button", name="Try again")).to_be_visible()
    page.get_by_role("button", name="Try again").click()
    wait_for(RpcRequest.objects.exists)
    rpc.answer_next_request("default")
    page.wait_for_url("**/new/")
    assert editor.tenant.connections.get().name == "shop"


def test_a_page_stops_waiting_when_no_worker_answers(manual_replies, editor, inbox, monkeypatch):
    client = client_for(editor)
    waiting = press_test(client, editor.tenant.connections.get())
    assert (waiting.status_code, poll(client, waiting)) == (202, "waiting")

    monkeypatch.setattr(rpc, "PICK_UP_SECONDS", 0)

    assert poll(client, waiting) == "ready"
    assert "No worker of the agent default" in resume(client, waiting)
    assert poll(client, waiting) == "expired"


def test_the_console_waits_too(manual_replies, site_admin, acme, inbox):
    client = client_for(site_admin)
    waiting = press_test(client, acme.connections.get(), "/admin")

    rpc.answer_next_request("default")

    assert "The connection works" in resume(client, waiting)


def test_an_answered_request_keeps_no_typed_secret(manual_replies, site_admin, acme, postgres_url):
    form = {"tenant": acme.pk, "url": postgres_url, "password": "typed-secret", "_test": ""}
    client_for(site_admin).post("/admin/connections/add/", form)
    assert "typed-secret" not in str(RpcRequest.objects.values().get())
    assert RpcRequest.objects.get().unsaved["sealed_secrets"]

    rpc.answer_next_request("default")

    assert "sealed_secrets" not in RpcRequest.objects.get().unsaved


def test_a_tenant_s_open_requests_are_limited(manual_replies, editor, inbox):
    client, connection = client_for(editor), editor.tenant.connections.get()

    *waiting, refused = (press_test(client, connection) for _ in range(rpc.MAX_OPEN_REQUESTS + 1))

    assert {one.status_code for one in waiting} == {202}
    assert "already has 12 previews or checks" in refused.text
    headers = {"Authorization": f"Bearer {create_token(member=editor)[1]}"}
    call = client.post(
        f"/api/v1/connections/{connection.name}/test/", headers=headers, content_type="application/json"
    )
    assert (call.status_code, RpcRequest.objects.count()) == (429, 12)


def test_an_abandoned_request_does_not_use_up_the_wake_up_of_a_later_one(manual_replies, editor, inbox):
    client, connection = client_for(editor), editor.tenant.connections.get()
    _, latest = press_test(client, connection), press_test(client, connection)

    rpc.answer_next_request("default")

    assert poll(client, latest) == "ready"


def test_an_internal_error_ends_the_wait(manual_replies, editor, inbox, monkeypatch):
    client = client_for(editor)
    waiting = press_test(client, editor.tenant.connections.get())
    monkeypatch.setattr("apps.engine.preview.check_connection", Mock(side_effect=KeyError))

    rpc.answer_next_request("default")

    assert "had an internal error" in resume(client, waiting)


def test_a_slow_force_release_is_recorded_once_and_says_how_it_ended(
    manual_replies, tenant_admin, prices, monkeypatch
):
    lose_worker(prices, after_commit=True, unanswered=True)
    client, lock = client_for(tenant_admin), Lock.objects.get(state="unsettled")
    form = {"confirmation": fingerprint_lock(lock)}

    def release():
        waiting = client.post(f"/t/acme/locks/{lock.pk}/release/", form)
        rpc.answer_next_request("default")
        return client.post(waiting.context["url"], form, follow=True).text

    with monkeypatch.context() as patch:
        patch.setattr("apps.engine.ledger.settle", Mock(side_effect=StepError("down", "The target is down.")))
        assert "The target is down." in release()
    assert "The release was forced." in release()
    assert not Lock.objects.exists()
    assert AuditEvent.objects.filter(action="lock.release").count() == 2


def test_rows_are_counted_again_if_the_workflow_changes_during_the_wait(manual_replies, editor, prices):
    client = client_for(editor)
    url = client.get(f"/t/acme/workflows/{prices.name}/truncate/").context["url"]
    rpc.answer_next_request("default")

    apply(editor.tenant, f"description: Edited\n{prices.version.source}")

    assert client.get(url).status_code == 202
    rpc.answer_next_request("default")
    assert client.get(url).status_code == 200


def test_each_tenant_leaves_waiting_threads_for_the_next():
    with ExitStack() as stack:
        granted = [sum(stack.enter_context(reserve_thread(tenant)) for _ in range(9)) for tenant in range(6)]

    assert granted == [8, 4, 2, 1, 1, 0]
