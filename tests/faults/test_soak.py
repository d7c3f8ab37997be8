from dataclasses import replace

import pytest

from benchmarks.soak.checks import Evidence, find_violations
from benchmarks.soak.runner import soak
from benchmarks.soak.site import Size
from tests.support import stack

SHORT = Size(
    tenants=3, runs=30, workers=2, concurrency=2, lease_seconds=6, schedule_seconds=4, runs_per_fault=1
)
SOUND = Evidence(
    mirrors={"t.events": ([(1,), (1,), (2,)], [(2,), (1,), (1,)])},
    appends={"t.events": (3, 3)},
    visits=[(7,), (8,)],
    slots=[(1, "02:00"), (1, "02:01"), (2, "02:00")],
    api_runs=(5, 5),
    last_runs=[(9, "success", ""), (10, "no_work", "")],
    lost_nodes=(1, 1),
    agent_rows={"events": 3},
    agent_hits={"agent killed": 1},
)
FLAWS = {
    "1 rows too many": {"mirrors": {"t.events": ([(1,), (2,)], [(1,), (2,), (2,)])}},
    "lacks 1 rows": {"mirrors": {"t.events": ([(1,), (1,)], [(1,)])}},
    "counts 2 rows loaded": {"appends": {"t.events": (2, 3)}},
    "committed twice": {"visits": [(7,), (7,)]},
    "is still running": {"active": [("node", 4, "running")]},
    "is still releasing": {"locks": [("warehouse: events", "releasing")]},
    "fired twice": {"slots": [(1, "02:00"), (1, "02:00")]},
    "No schedule fired": {"slots": []},
    "started 6": {"api_runs": (5, 6)},
    "ended as failed": {"last_runs": [(9, "failed", "No.")]},
    "a fault in Towpath": {"own_faults": [(4, "KeyError")]},
    "died unasked": {"deaths": ["scheduler-0"]},
    "it hangs": {"large_copies": ["A large copy that was failed ended as nothing: it hangs."]},
    "was left active": {"sessions": [("active", "COPY")]},
    "tracebacks": {"tracebacks": 2},
    "deadlocks": {"deadlocks": 1},
    "no node lost its worker": {"lost_nodes": (0, 1)},
    "no node lost its agent": {"lost_nodes": (1, 0)},
    "read no row for stream": {"agent_rows": {"events": 3, "stream": 0}},
    "never met a node": {"agent_hits": {"agent killed": 0}},
}


@pytest.mark.parametrize(("words", "flaw"), FLAWS.items(), ids=FLAWS)
def test_each_check_can_fail(words, flaw):
    [violation] = find_violations(replace(SOUND, **flaw))

    assert words in violation


@pytest.mark.skipif(not stack.PRODUCTION, reason="runs with the production stack")
@pytest.mark.timeout(600)
def test_a_short_soak_leaves_every_target_right(tmp_path):
    log = tmp_path / "processes.log"

    report = soak(SHORT, seed=1, log=log)

    print(log.read_text())
    assert report.violations == []
