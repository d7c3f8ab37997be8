"""The workflows that every orchestrator runs, and the one way in which they are timed."""

import random
import statistics
import sys
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

T = TypeVar("T")

REPEATS = 9
# A slow shape is repeated less: no new run starts once this much time has gone to it.
SHAPE_SECONDS = 10
MAX_RUN_SECONDS = 1200


@dataclass(frozen=True)
class Shape:
    name: str
    title: str
    needs: dict[str, list[str]]  # for each step, in an order in which they can run
    target: int  # how many times as fast as the best peer Towpath should be


@dataclass(frozen=True)
class Ending:
    """What an orchestrator recorded of a run."""

    timestamp: float
    succeeded: Collection[str]  # the names of the steps


class Runner(Protocol):
    def start(self, workflow: str) -> str:
        """Trigger a run and return its id."""

    def read_ending(self, run: str) -> Ending | None:
        """None while the run is active. A run that failed ends the benchmark."""


@dataclass(frozen=True)
class Timing:
    seconds: Sequence[float]

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def __str__(self) -> str:
        runs = f"{len(self.seconds)} runs, {min(self.seconds):.3g} to {max(self.seconds):.3g}"
        return f"{self.median:.3g} ({runs if len(self.seconds) > 1 else '1 run'})"


# For each way of running them, a timing for each shape.
Timings = dict[str, list[Timing]]


def make_shapes(chain: int = 20, fan: int = 200) -> list[Shape]:
    first: dict[str, list[str]] = {"step_0": []}
    links = {f"step_{n}": [f"step_{n - 1}"] for n in range(1, chain)}
    leaves = {f"step_{n}": ["step_0"] for n in range(1, fan + 1)}
    return [
        Shape("single", "one step", first, target=15),
        Shape("chain", f"a chain of {chain}", first | links, target=2),
        Shape("fan", f"a fan-out of {fan}", first | leaves, target=2),
    ]


# Wide enough to reach every process of a pool.
WARM_UP = Shape("warm_up", "warming up", make_shapes(fan=8)[-1].needs, target=0)


def poll(read: Callable[[], T | None], what: str) -> T:
    """Ask seldom, since each answer costs processor time. The times that count are the recorded ones."""
    started = time.monotonic()
    while (waited := time.monotonic() - started) < MAX_RUN_SECONDS:
        time.sleep(min(max(0.5, waited / 2), 3))
        if (answer := read()) is not None:
            return answer
    raise SystemExit(f"Gave up on {what} after {MAX_RUN_SECONDS} seconds.")


def time_run(runner: Runner, shape: Shape) -> float:
    started = time.time()
    run = runner.start(shape.name)
    ending = poll(lambda: runner.read_ending(run), shape.title)
    if sorted(ending.succeeded) != sorted(shape.needs):
        raise SystemExit(
            f"In {shape.title}, {len(ending.succeeded)} steps succeeded, not {len(shape.needs)}."
        )
    return ending.timestamp - started


def time_shapes(title: str, runner: Runner, shapes: Sequence[Shape], repeats: int = REPEATS) -> list[Timing]:
    time_run(runner, WARM_UP)
    chance = random.Random(1)
    timings = []
    for shape in shapes:
        seconds: list[float] = []
        deadline = time.monotonic() + SHAPE_SECONDS
        while len(seconds) < repeats and time.monotonic() < deadline:
            # Or each trigger would meet an orchestrator's polling loop at the same point of its round.
            time.sleep(chance.random())
            seconds.append(time_run(runner, shape))
        timings.append(Timing(seconds))
        print(f"{title}, {shape.title}: {timings[-1]}", file=sys.stderr)
    return timings
