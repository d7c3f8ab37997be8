"""Decide which sibling steps, or how many iterations of a loop, start next. These are pure functions."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from apps.engine.definition.dependencies import Flow
from apps.runs.status import ACTIVE, ENDED_BADLY, Status

# When siblings end in different ways, their parent takes the first of these that occurs among them.
SEVERITY = (Status.FAILED, Status.ERROR, Status.CANCELLED, Status.WARNING)


@dataclass(frozen=True)
class State:
    """The latest attempt at a step."""

    status: str
    is_blocked: bool = False
    has_failed: bool = False  # even if the failure was ignored
    may_fail: bool = False  # the steps after it run even if it fails

    @property
    def blocks_others(self) -> bool:
        has_failed = self.status in ENDED_BADLY and not self.may_fail
        return self.is_blocked or has_failed or self.status == Status.CANCELLED


@dataclass
class Plan:
    start: list[str] = field(default_factory=list)  # steps and handlers
    block: dict[str, str] = field(default_factory=dict)  # the steps that can no longer run, and why
    outcome: Status | None = None  # set once nothing is left to wait for


def plan_steps(flow: Flow, states: Mapping[str, State], *, stopping: bool) -> Plan:
    """Decide what to start and what to skip. `states` has the steps and handlers that have a node."""
    plan, known = Plan(), dict(states)

    def start(name: str) -> None:
        plan.start.append(name)
        known[name] = State(Status.QUEUED)

    def is_busy() -> bool:
        return any(state.status in ACTIVE for state in known.values())

    for step, needed in flow.needs.items():
        if step in known:
            continue
        culprit = next((need for need in needed if need in known and known[need].blocks_others), None)
        if culprit or stopping:
            plan.block[step] = _explain(culprit, known[culprit]) if culprit else "The run was stopped."
            known[step] = State(Status.SKIPPED, is_blocked=True)
        elif all(need in known and known[need].status not in ACTIVE for need in needed):
            start(step)
    for handler, owner in flow.handlers.items():
        if handler in known or stopping:
            continue
        if owner is None:
            is_due = not is_busy() and any(state.status in ENDED_BADLY for state in known.values())
        else:
            is_due = owner in known and known[owner].has_failed
        if is_due:
            start(handler)
    if not is_busy():
        plan.outcome = combine({Status.CANCELLED if one.is_blocked else one.status for one in known.values()})
    return plan


def plan_loop(*, left: int, active: int, parallel: int, halted: bool) -> int | None:
    """Return how many iterations to start, or None once the loop is over."""
    starting = 0 if halted else max(0, min(left, parallel - active))
    return starting if starting or active else None


def combine(statuses: Collection[str]) -> Status:
    return next((status for status in SEVERITY if status in statuses), Status.SUCCESS)


def _explain(need: str, state: State) -> str:
    if state.is_blocked:
        return f"It needs {need}, which did not run."
    return f"It needs {need}, which {'was stopped' if state.status == Status.CANCELLED else 'failed'}."
