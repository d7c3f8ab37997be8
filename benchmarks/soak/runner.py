"""One soak from start to end."""

import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from random import Random

from benchmarks.soak import checks, traffic
from benchmarks.soak.faults import Chaos
from benchmarks.soak.large_copies import WAYS, LargeCopy
from benchmarks.soak.site import Site, Size, open_site, query
from benchmarks.soak.workflows import SCHEDULED, WORKFLOWS

COUNT_ENDS = "SELECT count(*), max(finished_at) FROM nodes_node"
STUCK_LEASES = 6  # longer than Towpath waits for anything


@dataclass(frozen=True)
class Report:
    seconds: float
    draining_seconds: float
    runs: Counter[str]
    errors: Counter[str]  # of nodes, by code
    answers: Counter[int]
    faults: Counter[str]
    hits: Counter[str]
    rows: int
    nodes: Counter[str]  # that were claimed, by agent
    lost_nodes: tuple[int, int]
    lost_replies: int
    slow_stops: int
    violations: list[str]


def soak(size: Size, seed: int, log: Path, tell: Callable[[str], None] = print) -> Report:
    began, random = time.monotonic(), Random(seed)
    with open_site(size, log) as site, closing(traffic.Api(site)) as api:
        query(site.shop_url, "".join(traffic.render_changes(tenant.slug, random) for tenant in site.tenants))
        chaos = Chaos(site, api, tell)
        _run_with_faults(site, api, chaos, random)
        ceased = time.monotonic()
        for tenant in site.tenants:
            for name in (*SCHEDULED, *["stream"] * (tenant in site.archivists)):
                api.call(
                    tenant.slug, "POST", f"workflows/{name}/schedule/", {"enabled": False}
                ).raise_for_status()
        _drain(site)
        draining_seconds = time.monotonic() - ceased
        for agent in site.agents:
            agent.excuse_slow_stops()
        tell(f"Drained in {draining_seconds:.0f} s. Each workflow now runs once more.")
        last_runs = [api.start(tenant.slug, name) for name in WORKFLOWS for tenant in site.tenants]
        last_runs += [api.start(one.slug, name) for name in ("archive", "stream") for one in site.archivists]
        _drain(site)
        flaws = _break_large_copies(site, api)
        _drain(site)
        evidence = checks.gather(site, api.started, last_runs)
        evidence.large_copies = flaws
        evidence.agent_hits = {kind: chaos.hits[kind] for kind in chaos.agent_kinds}
        return Report(
            seconds=time.monotonic() - began,
            draining_seconds=draining_seconds,
            runs=_tally(site, "status FROM runs_run"),
            errors=_tally(site, "error_code FROM nodes_node WHERE error_code <> ''"),
            answers=api.answers,
            faults=chaos.struck,
            hits=chaos.hits,
            rows=sum(len(target) for _, target in evidence.mirrors.values()),
            nodes=_tally(site, "agent FROM nodes_node WHERE worker <> ''"),
            lost_nodes=evidence.lost_nodes,
            lost_replies=sum(agent.link.lost_replies for agent in site.agents),
            slow_stops=sum(len(agent.given_up) for agent in site.agents),
            violations=list(checks.find_violations(evidence)),
        )


def _run_with_faults(site: Site, api: traffic.Api, chaos: Chaos, random: Random) -> None:
    """Run until there have been enough runs, and every kind of fault has been injected."""
    ended = chaos.ended
    with ThreadPoolExecutor(3) as pool:
        jobs = [
            pool.submit(traffic.change_sources, site, Random(random.random()), ended),
            pool.submit(traffic.start_runs, site, api, Random(random.random()), ended),
            pool.submit(chaos.inject_faults, Random(random.random())),
        ]
        try:
            _watch(site, lambda: any(job.done() for job in jobs))
        finally:
            ended.set()
    for job in wait(jobs).done:
        job.result()


def _break_large_copies(site: Site, api: traffic.Api) -> list[str]:
    """Return what went wrong. The first tenant's copies run on a worker, and the second's on the agent."""

    def try_each_way(slug: str) -> list[str]:
        flaws = (LargeCopy(site, api, slug, way).describe_failure() for way in WAYS)
        return [f"{slug}: {flaw}" for flaw in flaws if flaw]

    with ThreadPoolExecutor(2) as pool:
        found = pool.map(try_each_way, [tenant.slug for tenant in site.archivists[:2]])
    return [flaw for flaws in found for flaw in flaws]


def _drain(site: Site) -> None:
    _watch(site, lambda: not query(site.portal_url, checks.LIST_ACTIVE))


def _watch(site: Site, is_over: Callable[[], bool]) -> None:
    """Wait for the condition, or until the site is stuck. The checks then say what is left."""
    seen, seen_at = None, time.monotonic()
    while not is_over() and time.monotonic() - seen_at < max(STUCK_LEASES * site.size.lease_seconds, 60):
        time.sleep(0.5)
        if (ends := site.ask_portal(COUNT_ENDS)) not in (seen, []):
            seen, seen_at = ends, time.monotonic()


def _tally(site: Site, selection: str) -> Counter[str]:
    return Counter(value for (value,) in query(site.portal_url, f"SELECT {selection}"))
