"""A workflow's definition: its steps, and the order that they need."""

from difflib import get_close_matches
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from heapq import heappop, heappush
from typing import ClassVar, Self

from pydantic import Field, model_validator

from apps.engine.definition.base import Name, Spec
from apps.engine.definition.copy import CopySpec
from apps.engine.definition.parameters import Parameter, ParameterName
from apps.engine.definition.sql import SqlSpec

MAX_STEPS = 2000
Action = CopySpec | SqlSpec


class Misplaced(ValueError):
    """A fault that only a whole list of steps shows. `location` leads from there to the line at fault."""

    def __init__(self, message: str, *location: str | int) -> None:
        super().__init__(message)
        self.location = location


def suggest(word: str, choices: list[str]) -> str:
    """A sentence that offers the mend for a mistyped name."""
    if close := get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean `{close[0]}`?"
    return f"Choose from: {', '.join(choices[:30])}." if choices else ""


class Step(Spec):
    # Each kind's key in YAML, and the attribute that holds it.
    KINDS: ClassVar[dict[str, str]] = {"copy": "copy_", "sql": "sql"}

    id: Name
    """Names the step in runs, logs and `needs`."""
    description: str = ""
    needs: list[Name] | None = None
    """The steps that must end well first. Without it, a step follows the one above it."""
    copy_: CopySpec | None = Field(None, alias="copy")
    """Copy rows from a source to a target."""
    sql: SqlSpec | None = None
    """Run SQL statements."""

    @model_validator(mode="after")
    def _has_one_kind(self) -> Self:
        kinds = [kind for kind, attribute in self.KINDS.items() if getattr(self, attribute) is not None]
        if len(kinds) != 1:
            found = f"it has {' and '.join(kinds)}" if kinds else "it has none"
            raise ValueError(f"Step `{self.id}` needs exactly one of {', '.join(self.KINDS)}; {found}.")
        return self

    @cached_property
    def kind(self) -> str:
        return next(kind for kind, attribute in self.KINDS.items() if getattr(self, attribute) is not None)

    @property
    def action(self) -> Action:
        action: Action = getattr(self, self.KINDS[self.kind])
        return action


def order_steps(steps: list[Step], key: str) -> dict[str, tuple[str, ...]]:
    """What each step needs, in an order where a step comes after all of those."""
    needs: dict[str, tuple[str, ...]] = {}
    ids = [step.id for step in steps]
    for index, step in enumerate(steps):
        if step.id in needs:
            raise Misplaced(f"Two steps have the id `{step.id}`. Rename one.", key, index, "id")
        needs[step.id] = tuple(ids[index - 1 : index] if step.needs is None else step.needs)
    for index, step in enumerate(steps):
        for need in needs[step.id]:
            if need not in needs:
                message = f"`{step.id}` needs `{need}`, which is no step beside it. {suggest(need, ids)}"
                raise Misplaced(message, key, index, "needs")
    sorter = TopologicalSorter(needs)
    try:
        sorter.prepare()
    except CycleError as error:
        cycle = error.args[1]
        raise Misplaced(
            f"These steps wait for each other: {' -> '.join(cycle)}. Remove one of their needs. "
            "A step without `needs` follows the one above it; `needs: []` frees it.",
            key,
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


class Definition(Spec):
    name: Name
    """Names the workflow within its tenant."""
    type: Name = "lake"
    """The workflow type, which permissions attach to."""
    description: str = ""
    parameters: dict[ParameterName, Parameter] = Field({}, max_length=100)
    """The values that a start may give, each with a default or a type."""
    steps: list[Step] = Field(min_length=1, max_length=MAX_STEPS)

    @model_validator(mode="after")
    def _can_be_ordered(self) -> Self:
        order_steps(self.steps, "steps")
        return self

    @cached_property
    def needs(self) -> dict[str, tuple[str, ...]]:
        return order_steps(self.steps, "steps")

    @cached_property
    def steps_by_id(self) -> dict[str, Step]:
        return {step.id: step for step in self.steps}

    @cached_property
    def connections(self) -> set[str]:
        return {name for step in self.steps for name in step.action.connections}

    @cached_property
    def copies(self) -> dict[str, CopySpec]:
        """By step, each after those that it needs."""
        return {step: copy for step in self.needs if (copy := self.steps_by_id[step].copy_)}
