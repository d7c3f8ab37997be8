"""Orders sibling steps by their `needs`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from graphlib import CycleError, TopologicalSorter
from heapq import heappop, heappush
from operator import or_

from apps.engine.definition.base import LocatedError, suggest
from apps.engine.definition.document import Location
from apps.engine.definition.step import Step


@dataclass(frozen=True)
class Flow:
    """One list of steps: a workflow's, a group's or a handler's."""

    needs: dict[str, tuple[str, ...]]  # each step comes after those that it needs
    # Each error handler, with the step that it is for. None stands for the whole workflow.
    handlers: dict[str, str | None] = field(default_factory=dict)

    @cached_property
    def needed(self) -> set[str]:
        return {step for steps in self.needs.values() for step in steps}

    @cached_property
    def _bits(self) -> dict[str, int]:
        return {step: 1 << index for index, step in enumerate(self.needs)}

    @cached_property
    def _upstream_bits(self) -> dict[str, int]:
        """For each step, a bit mask of all its upstream steps. Sets of ids would hold millions of entries."""
        found: dict[str, int] = {}
        for step, needed in self.needs.items():
            found[step] = reduce(or_, (found[need] | self._bits[need] for need in needed), 0)
        return found

    def waits_for(self, step: str, other: str) -> bool:
        """Return whether one step needs the other, directly or not."""
        return bool(self._upstream_bits[step] & self._bits.get(other, 0))

    def find_downstream(self, step: str) -> set[str]:
        found = {step}
        for other, needed in self.needs.items():
            if not found.isdisjoint(needed):
                found.add(other)
        return found - {step}


def name_handler(step: str | None) -> str:
    """Return the id of an error handler, which no step can have."""
    return f"{step}:on_error" if step else ":on_error"


def order_steps(steps: Sequence[Step], place: Location) -> dict[str, tuple[str, ...]]:
    """Return what each step needs, in topological order."""
    needs: dict[str, tuple[str, ...]] = {}
    ids = [step.id for step in steps]
    for index, step in enumerate(steps):
        needs[step.id] = tuple(ids[index - 1 : index] if step.needs is None else step.needs)
    for index, step in enumerate(steps):
        for need in needs[step.id]:
            if need not in needs:
                message = f"`{step.id}` needs `{need}`, which is no step beside it. {suggest(need, ids)}"
                raise LocatedError(message, *place, index, "needs")
    sorter = TopologicalSorter(needs)
    try:
        sorter.prepare()
    except CycleError as error:
        cycle = error.args[1]
        raise LocatedError(
            f"These steps wait for each other: {' -> '.join(cycle)}. Remove one of their needs. "
            "A step without `needs` follows the one above it; `needs: []` frees it.",
            *place,
            ids.index(cycle[0]),
        ) from None
    # Of the steps that are free to go next, the one written first does.
    places = {step: index for index, step in enumerate(ids)}
    free: list[int] = []
    ordered = {}
    while sorter.is_active():
        for step_id in sorter.get_ready():
            heappush(free, places[step_id])
        first = ids[heappop(free)]
        ordered[first] = needs[first]
        sorter.done(first)
    return ordered
