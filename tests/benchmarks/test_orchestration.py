import pytest

from benchmarks.harness import open_site
from benchmarks.runs.orchestration import TowpathRunner, compare_with_best
from benchmarks.runs.schedules import time_schedules
from benchmarks.runs.shapes import Ending, Timing, make_shapes, time_run


def test_towpaths_side_runs_at_a_tiny_size():
    fan = make_shapes(fan=2)[-1]
    with open_site() as site:
        seconds = time_run(TowpathRunner(site, [fan], "check"), fan)
        delays = time_schedules(site, 2)

    assert seconds > 0
    assert 0 <= delays.created <= delays.begun <= delays.finished


def test_a_run_that_left_out_a_step_is_not_timed():
    class Forgetful:
        def start(self, workflow):
            return workflow

        def read_ending(self, run):
            return Ending(0, ["step_0"])

    with pytest.raises(SystemExit, match="1 steps succeeded, not 2"):
        time_run(Forgetful(), make_shapes(chain=2)[1])


def test_each_shape_is_compared_with_the_peer_that_was_quickest_at_it():
    ours = {"Towpath": [Timing([0.1, 0.2, 9]), Timing([2])]}
    peers = {"A": [Timing([4]), Timing([8])], "B": [Timing([5]), Timing([3])]}

    assert compare_with_best(make_shapes()[:2], ours, peers) == [
        ["one step", "Towpath", "0.2", "A", "4", "20.00", "15", "yes"],
        ["a chain of 20", "Towpath", "2", "B", "3", "1.50", "2", "no"],
    ]
