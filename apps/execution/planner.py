"""What to do next among sibling steps. It is pure: nothing here reads or writes anything."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from apps.runs.status import ACTIVE, ENDED_BADLY, Status

# When siblings end in different ways, their parent takes the first of these that occurs among them.
SEVERITY = (Status.FAILED, Status.ERROR, Status.CANCELLED, Status.WARNING)


@dataclass(frozen=True)
class State:
    """The latest attempt at a step."""

    status: str
    is_blocked: bool = False

    @property
    def blocks_others(self) -> bool:
        return self.is_blocked or self.status in (*ENDED_BADLY, Status.CANCELLED)


@dataclass
class Plan:
    start: list[str] = field(default_factory=list)
    block: dict[str, str] = field(default_factory=dict)  # the steps that can no longer run, and why
    outcome: Status | None = None  # set once nothing is left to wait for


def plan_steps(needs: Mapping[str, Sequence[str]], states: Mapping[str, State], *, stopping: bool) -> Plan:
    """`needs` lists each step after those that it needs; `states` has the steps that have a node."""
    plan, known = Plan(), dict(states)
    for step, needed in needs.items():
        if step in known:
            continue
        culprit = next((need for need in needed if need in known and known[need].blocks_others), None)
        if culprit or stopping:
            plan.block[step] = _explain(culprit, known[culprit]) if culprit else "The run was stopped."
            known[step] = State(Status.SKIPPED, is_blocked=True)
        elif all(need in known and known[need].status not in ACTIVE for need in needed):
            plan.start.append(step)
            known[step] = State(Status.QUEUED)
    if not any(state.status in ACTIVE for state in known.values()):
        plan.outcome = combine(known.values())
    return plan


def combine(states: Collection[State]) -> Status:
    statuses = {Status.CANCELLED if state.is_blocked else state.status for state in states}
    return next((status for status in SEVERITY if status in statuses), Status.SUCCESS)


def _explain(need: str, state: State) -> str:
    what = (
        "did not run" if state.is_blocked else "was stopped" if state.status == Status.CANCELLED else "failed"
    )
    return f"It needs {need}, which {what}."
