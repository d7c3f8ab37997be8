"""The heartbeat beside a step, against a portal that is slow, silent or loses its replies."""

import random
import threading
import time
from types import SimpleNamespace
from uuid import uuid4

import pytest

from apps.engine.endpoints import Endpoint
from apps.engine.worker import heartbeat as module
from apps.engine.worker.endings import MAX_EVENTS, Ended
from apps.engine.worker.heartbeat import Heartbeat
from apps.engine.worker.host import Host
from apps.engine.worker.orders import Order, Probe
from apps.engine.worker.portal import ClaimLost, PortalUnreachable
from tests.support.waiting import wait_for


@pytest.fixture
def make(monkeypatch):
    for name in ("POLL_SECONDS", "REMOTE_POLL_SECONDS", "SAVE_SECONDS", "FLUSH_RETRY_SECONDS"):
        monkeypatch.setattr(module, name, 0.005)
    made = []

    def make(beat=lambda renew: True, save=lambda progress: True, host=None, **facts):
        names = {"node": 1, "path": "a", "claim": uuid4(), "run_id": 1, "tenant_id": 1, "tenant": "acme"}
        facts = {"timeout": "1h", "lease_seconds": 600, "is_remote": True} | facts
        order = Order(**names, work=Probe(), endpoints={}, **facts)
        made.append(Heartbeat(order, SimpleNamespace(beat=beat, save_progress=save), host or Host()))
        made[-1].start()
        return made[-1]

    yield make
    for heartbeat in made:
        heartbeat.end()


@pytest.fixture
def hang():
    """A call that returns only when the test is over."""
    over = threading.Event()

    def hang(argument):
        hang.has_begun = True
        return over.wait(30)

    hang.has_begun = False
    yield hang
    over.set()


def raising(error):
    def call(argument):
        raise error

    return call


def expect_stop(heartbeat, how):
    assert heartbeat.monitor.stopped.wait(20)
    assert heartbeat.explain_stop().how is how


def test_stop_is_heard_while_progress_is_still_being_sent(make, hang):
    expect_stop(make(beat=lambda renew: not hang.has_begun, save=hang), Ended.STOPPED)


def test_a_timeout_and_a_shutdown_need_no_answer_from_the_portal(make, hang):
    heartbeat = make(beat=hang)
    wait_for(lambda: hang.has_begun)
    heartbeat.allow("1s")

    expect_stop(make(beat=hang, host=Host(is_shutting_down=lambda: True)), Ended.SHUT_DOWN)
    expect_stop(heartbeat, Ended.TIMED_OUT)


def test_a_lost_claim_stops_the_step(make):
    expect_stop(make(beat=raising(ClaimLost)), Ended.STOPPED)


def test_an_agent_that_is_cut_off_stops_its_step_and_a_worker_does_not(make):
    worker = make(beat=raising(PortalUnreachable), lease_seconds=0.01, is_remote=False)

    expect_stop(make(beat=raising(PortalUnreachable), lease_seconds=0.1), Ended.IN_DOUBT)
    assert not worker.monitor.stopped.is_set()


def test_a_step_that_ignores_stop_is_abandoned_but_not_while_it_renews_a_token(make):
    endings, told = [], threading.Event()
    host = Host(abandon=endings.append, is_shutting_down=told.is_set)
    heartbeat = make(save=lambda progress: False, host=host, lease_seconds=0.02, is_remote=False)
    heartbeat.monitor.grace_until = until = time.monotonic() + 0.2
    heartbeat.monitor.log("last words")
    told.set()

    heartbeat.join(20)

    assert time.monotonic() > until
    assert [(one.how, one.progress.events[0].text) for one in endings] == [(Ended.IN_DOUBT, "last words")]


def test_each_line_arrives_once_in_order_and_masked_whichever_calls_fail(make):
    chance, stored, guard = random.Random(1), [], threading.Lock()

    def keep(progress):
        assert len(progress.events) <= MAX_EVENTS
        with guard:
            stored.extend(one.text for one in progress.events[len(stored) - progress.start :])

    def save(progress):
        if (luck := chance.random()) > 0.25:
            keep(progress)
        if luck < 0.5:
            raise PortalUnreachable
        return True

    heartbeat = make(save=save)
    heartbeat.endpoints["dw"] = Endpoint("dw", "postgresql", secrets={"password": "hunter22"})
    for number in range(3 * MAX_EVENTS):
        heartbeat.monitor.log(f"{number} hunter22")
        if number == 100:
            wait_for(lambda: stored)
    heartbeat.end()
    keep(heartbeat.flush())

    assert stored == [f"{number} ***" for number in range(3 * MAX_EVENTS)]


@pytest.mark.parametrize(
    ("call_seconds", "lease_seconds", "pause_seconds"),
    [(0.001, 20, 0.2), (0.1, 20, 1), (3, 20, 2), (0.5, 2, 0.5)],
    ids=["fast", "slow", "at most two seconds", "at most a quarter of the lease"],
)
def test_it_backs_off_from_a_slow_portal(monkeypatch, call_seconds, lease_seconds, pause_seconds):
    clock, pauses = SimpleNamespace(now=0, monotonic=lambda: clock.now), []
    monkeypatch.setattr(module, "time", clock)

    def beat(renew):
        clock.now += call_seconds
        return True

    order = SimpleNamespace(node=1, timeout="1h", lease_seconds=lease_seconds, is_remote=False)
    heartbeat = Heartbeat(order, SimpleNamespace(beat=beat, save_progress=bool), Host())
    heartbeat._ended = SimpleNamespace(wait=pauses.append, is_set=lambda: len(pauses) == 3)

    heartbeat._keep_beating()

    assert pauses == pytest.approx([pause_seconds] * 3)
