"""A step that waits for the portal must stop when its heartbeat says so, or it loses its process."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from apps.engine.worker import wire
from apps.engine.worker.portal import ClaimLost, PortalUnreachable
from apps.engine.worker.wire import Code, Failure
from apps.ops.agent.client import Client, load_authorities, parse_portal_url
from apps.ops.agent.remote_portal import RemotePortal
from tests.faults.proxy import Proxy
from tests.support.waiting import wait_for
from tests.support.web import serve_pages

PATIENCE_SECONDS = 20  # less than a call waits for one reply


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setattr(signal, "alarm", lambda seconds: None)
    with serve_pages() as server, Proxy(server.url) as server.link:
        client = Client(parse_portal_url(server.link.url), "tpa_x", load_authorities(None))
        settings = SimpleNamespace(client=client, secrets=SimpleNamespace(mask=lambda tenant, body: body))
        server.portal = RemotePortal(settings, "claims/1/x/", lambda: False)
        yield server
        client.reconnect()


@pytest.mark.parametrize("call", ["drop_rejects", "open_body"])
def test_a_call_that_hangs_ends_two_leases_after_the_last_beat(site, call):
    site.portal.lease_seconds, site.answer = 0.1, lambda query: True
    assert site.portal.beat(True)
    site.link.stall()
    began = time.monotonic()

    with pytest.raises(PortalUnreachable):
        getattr(site.portal, call)()

    assert time.monotonic() - began < PATIENCE_SECONDS


def test_a_call_is_not_repeated_once_a_beat_finds_the_claim_lost(site):
    lost = wire.encode(Failure, Failure(Code.CLAIM_LOST, "Gone.")).decode()
    site.answer = lambda query: (lost, 410, {}) if site.current.path.endswith("/beat") else ("", 502, {})
    with ThreadPoolExecutor() as threads:
        call = threads.submit(site.portal.drop_rejects)
        wait_for(lambda: len(site.requests) > 2)

        with pytest.raises(ClaimLost):
            site.portal.beat(True)

        assert isinstance(call.exception(PATIENCE_SECONDS), PortalUnreachable)
