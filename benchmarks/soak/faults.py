"""The faults to inject. Each repairs itself, and returns whether it hit a running node."""

import os
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from random import Random
from typing import TypeVar

import redis

from benchmarks.soak.large_copies import WAYS, LargeCopy
from benchmarks.soak.services import Service
from benchmarks.soak.site import Site
from benchmarks.soak.traffic import Api

WORKING = """
    SELECT split_part(worker, ':', 2)::int, run_id, slug
    FROM nodes_node n JOIN tenants_tenant t ON t.id = tenant_id
    WHERE lease_until > now() + %s * interval '1s' AND lost_at IS NULL AND has_begun >= %s ORDER BY n.id
"""
ENDED_EARLY = """
    SELECT r.id, slug FROM runs_run r JOIN tenants_tenant t ON t.id = tenant_id
    WHERE status IN ('failed', 'error', 'cancelled') ORDER BY r.id DESC LIMIT 20
"""
AIM_LEASES = 3  # long enough for any other fault to let go of a worker
TRIES = 5  # for a fault of the remote agent to meet one of its nodes

S = TypeVar("S", bound=Service)


class NoTarget(Exception):
    """Everything that this fault could hit is down or frozen already."""


class Chaos:
    def __init__(self, site: Site, api: Api, tell: Callable[[str], None]) -> None:
        self.site, self.api, self.tell = site, api, tell
        self.struck: Counter[str] = Counter()
        self.hits: Counter[str] = Counter()
        self.ended = threading.Event()
        self._has_dealt_all = False
        self._busy = {server: threading.Lock() for server in (site.portal, site.data, site.redis)}
        lease = site.size.lease_seconds
        brief, long = (0.1 * lease, 0.6 * lease), (1.2 * lease, 1.6 * lease)
        # After two leases without an answer, an agent's step stops by itself.
        longer = (1.2 * lease, 2.4 * lease)
        self.agent_kinds: dict[str, Callable[[Random], bool]] = {
            "agent's steps killed": self._kill_steps,
            "agent killed": partial(self._kill_worker, site.agents),
            "agent frozen past its lease": partial(self._freeze, site.agents, long, whole=True),
            "agent cut off within its lease": partial(self._cut_off, brief),
            "agent cut off past its lease": partial(self._cut_off, longer),
            "agent loses some replies": partial(self._lose_replies, (brief[1], lease), share=0.3),
            "agent loses every reply": partial(self._lose_replies, (brief[1], longer[1]), share=1),
            "web server killed": self._kill_web_server,
        }
        self.kinds: dict[str, Callable[[Random], bool]] = {
            "pool process killed": self._kill_pool_process,
            "worker killed": partial(self._kill_worker, site.workers),
            "pool process frozen past its lease": partial(self._freeze, site.workers, long, whole=False),
            "worker frozen within its lease": partial(self._freeze, site.workers, brief, whole=True),
            "worker frozen past its lease": partial(self._freeze, site.workers, long, whole=True),
            **self.agent_kinds,
            "scheduler killed": self._kill_scheduler,
            "Redis flushed": self._flush_redis,
            "Redis restarted": partial(self._restart, site.redis, signal.SIGKILL),
            "portal's PostgreSQL restarted, fast": partial(self._restart, site.portal, signal.SIGINT),
            "portal's PostgreSQL restarted, immediate": partial(self._restart, site.portal, signal.SIGQUIT),
            "tenants' PostgreSQL restarted, fast": partial(self._restart, site.data, signal.SIGINT),
            "tenants' PostgreSQL restarted, immediate": partial(self._restart, site.data, signal.SIGQUIT),
            **{f"large copy {way}": partial(self._break_large_copy, way) for way in WAYS},
            "run stopped": self._stop_run,
            "run restarted": self._restart_run,
        }

    def inject_faults(self, random: Random) -> None:
        """Inject overlapping faults in shuffled rounds, until each kind was dealt and there are enough runs.

        They are paced by runs, not by seconds, so that a slow machine meets no more of them than a fast one.
        """
        deck, ended = [*self.kinds, *["pool process killed"] * 2], self.ended
        with ThreadPoolExecutor(32) as pool:
            strikes, due = [], 0.0
            while not self._is_enough():
                for kind in random.sample(deck, len(deck)):
                    due += random.expovariate(1 / self.site.size.runs_per_fault)
                    while self.site.count_runs() < due and not ended.is_set():
                        ended.wait(0.1)
                    if self._is_enough():
                        break
                    for one in (kind, "run stopped", "run restarted"):
                        strikes.append(pool.submit(self._strike, one, Random(random.random())))
                self._has_dealt_all = True
        for strike in strikes:
            strike.result()

    def _is_enough(self) -> bool:
        return self.ended.is_set() or (self._has_dealt_all and self.site.count_runs() >= self.site.size.runs)

    def _strike(self, kind: str, random: Random) -> None:
        for _ in range(TRIES):
            with suppress(NoTarget):
                began = time.strftime("%X")
                has_hit = self.kinds[kind](random)
                self.hits[kind] += has_hit
                self.struck[kind] += 1
                if not kind.startswith("run "):
                    self.tell(f"{began} to {time.strftime('%X')}, {self.site.count_runs():,} runs: {kind}")
            if self.hits[kind] or kind not in self.agent_kinds:
                return

    def _list_working(self, *, only_writing: bool = False) -> list[tuple[int, int, str]]:
        """The process, run and tenant of each node whose lease was renewed just now."""
        return self.site.ask_portal(WORKING, self.site.size.lease_seconds - 2, only_writing)

    @contextmanager
    def _pick_busy(self, services: Sequence[S], random: Random) -> Iterator[tuple[S, int]]:
        """Yield a service that no other fault is using, and a process of it whose node has begun to write.

        An agent's nodes all bear the id of its main process.
        """
        deadline = time.monotonic() + AIM_LEASES * self.site.size.lease_seconds
        while time.monotonic() < deadline and not self.ended.is_set():
            working = self._list_working(only_writing=True)
            for pid, _, _ in random.sample(working, len(working)):
                for service in services:
                    if service.owns(pid) and service.busy.acquire(blocking=False):
                        try:
                            yield service, pid
                        finally:
                            service.busy.release()
                        return
            time.sleep(0.2)
        raise NoTarget

    def _holds_node(self, pid: int) -> bool:
        return any(pid == holder for holder, _, _ in self._list_working())

    def _kill_pool_process(self, random: Random) -> bool:
        with self._pick_busy(self.site.workers, random) as (service, pid):
            service.kill_member(pid)
            return self._holds_node(pid)

    def _kill_worker(self, services: Sequence[Service], random: Random) -> bool:
        with self._pick_busy(services, random) as (service, _):
            pids = service.process.members()
            service.kill()
            was_working = any(pid in pids for pid, _, _ in self._list_working())
            service.launch()
            service.wait_until_ready()
        return was_working

    def _freeze(
        self, services: Sequence[Service], seconds: tuple[float, float], random: Random, *, whole: bool
    ) -> bool:
        with self._pick_busy(services, random) as (service, pid):
            send = service.process.signal if whole else partial(os.kill, pid)
            send(signal.SIGSTOP)
            try:
                was_working = any(
                    service.owns(one) if whole else one == pid for one, _, _ in self._list_working()
                )
                time.sleep(random.uniform(*seconds))
            finally:
                send(signal.SIGCONT)
        return was_working

    def _kill_steps(self, random: Random) -> bool:
        with self._pick_busy(self.site.agents, random) as (agent, pid):
            # The agent reports a death at once, so it is held still while its nodes are looked at.
            agent.process.signal(signal.SIGSTOP)
            try:
                was_working, steps = self._holds_node(pid), agent.list_steps()
                for step in steps:
                    os.kill(step, signal.SIGKILL)
            finally:
                agent.process.signal(signal.SIGCONT)
        return was_working and bool(steps)

    def _cut_off(self, seconds: tuple[float, float], random: Random) -> bool:
        with self._pick_busy(self.site.agents, random) as (agent, pid):
            agent.link.stall()
            agent.link.cut()
            was_working = self._holds_node(pid)
            time.sleep(random.uniform(*seconds))
            agent.link.restore()
            agent.link.cut()
        return was_working

    def _lose_replies(self, seconds: tuple[float, float], random: Random, *, share: float) -> bool:
        """The portal acts on each call, and the agent cannot tell."""
        with self._pick_busy(self.site.agents, random) as (agent, pid):
            duration, before = random.uniform(*seconds), agent.link.lost_replies
            agent.link.lose_replies(lambda: random.random() < share)
            was_working = self._holds_node(pid)
            time.sleep(duration)
            agent.link.restore()
        return was_working and agent.link.lost_replies > before

    def _kill_web_server(self, random: Random) -> bool:
        with self.site.web.busy:
            with self._pick_busy(self.site.agents, random) as (_, pid):
                self.site.web.kill()
                was_working = self._holds_node(pid)
            self.site.web.launch()
            self.site.web.wait_until_ready()
        return was_working

    def _kill_scheduler(self, random: Random) -> bool:
        service = random.choice(self.site.schedulers)
        with service.busy:
            service.kill()
            was_working = bool(self._list_working())
            service.launch()
            service.wait_until_ready()
        return was_working

    def _flush_redis(self, random: Random) -> bool:
        with self._busy[self.site.redis], redis.Redis.from_url(self.site.redis.url) as broker:
            broker.flushall()
        return bool(self._list_working())

    def _restart(self, server, number: int, random: Random) -> bool:
        with self._busy[server]:
            was_working = bool(self._list_working())
            server.process.stop(number)
            time.sleep(random.uniform(0, 0.15 * self.site.size.lease_seconds))
            server.process.start()
        return was_working

    def _break_large_copy(self, way: str, random: Random) -> bool:
        tenants = [one for one in self.site.archivists if "target" not in way or not one.is_on_sqlite]
        return LargeCopy(self.site, self.api, random.choice(tenants).slug, way).interrupt()

    def _stop_run(self, random: Random) -> bool:
        if not (working := self._list_working()):
            raise NoTarget
        _, run, slug = random.choice(working)
        return self.api.call(slug, "POST", f"runs/{run}/stop/").json().get("status") == "stopping"

    def _restart_run(self, random: Random) -> bool:
        if not (ended := self.site.ask_portal(ENDED_EARLY)):
            raise NoTarget
        run, slug = random.choice(ended)
        if not self.api.call(slug, "POST", f"runs/{run}/restart/").is_success:
            raise NoTarget
        return False
