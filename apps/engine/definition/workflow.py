"""A workflow's definition."""

from functools import cached_property
from typing import Self

from pydantic import Field, model_validator

from apps.engine.definition.after import AfterSpec
from apps.engine.definition.base import LocatedError, Name, Spec
from apps.engine.definition.copy import CopySpec
from apps.engine.definition.dependencies import Flow, name_handler
from apps.engine.definition.durations import Duration, parse_interval
from apps.engine.definition.expect import ExpectSpec
from apps.engine.definition.outline import NAMESPACES, Outline, Place
from apps.engine.definition.parameters import Parameter, ParameterName
from apps.engine.definition.placeholders import dump, find_formulas
from apps.engine.definition.replicate import ReplicateSpec
from apps.engine.definition.schedule import ListenerSpec, ScheduleSpec
from apps.engine.definition.step import MAX_RETRIES, Step
from apps.engine.definition.undo import MAX_RUNS
from apps.engine.definition.verify_plan import VerifyPlan

MAX_STREAM_SECONDS = 60


class MetricsSpec(Spec):
    all_steps: bool = False
    """Also show the steps that move no records."""
    split_iterations: bool = False
    """Show each iteration of a loop, rather than their sum."""


class Definition(Spec):
    name: Name
    """Names the workflow within its tenant."""
    renamed_from: Name | None = None
    """Its former name. The workflow keeps its watermarks and history."""
    type: Name = "lake"
    """The workflow type, which permissions attach to."""
    description: str = ""
    parameters: dict[ParameterName, Parameter] = Field({}, max_length=100)
    """The values that a start may give, each with a default or a type."""
    schedule: ScheduleSpec | None = None
    after: AfterSpec | None = None
    """In place of a schedule, start once all of these have new data."""
    listener: ListenerSpec | None = None
    expect: ExpectSpec | None = None
    """How fresh its data must be."""
    agent: Name | None = None
    """The group of workers that runs it."""
    restart_count: int = Field(0, ge=0, le=MAX_RETRIES)
    """How often a failed run is restarted from its failures, without being asked."""
    restart_delay: Duration = "10s"
    undo: int = Field(0, ge=0, le=MAX_RUNS)
    """How many of its last runs can be undone. Their rows are kept in the target for that."""
    capture_log: bool = True
    """Whether to keep what its steps log. Their errors are kept either way."""
    metrics: MetricsSpec = MetricsSpec()
    steps: list[Step] = Field(min_length=1)
    on_error: list[Step] = []
    """Steps to run once the others have ended, if any of them failed."""

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if taken := [name for name in NAMESPACES if name in self.parameters]:
            raise LocatedError(
                f"The name `{taken[0]}` is taken. Rename the parameter.", "parameters", taken[0]
            )
        self.check_references()
        return self

    @model_validator(mode="after")
    def _check_after(self) -> Self:
        if self.after and self.schedule:
            raise LocatedError("`after` takes the place of `schedule`. Remove one of the two.", "after")
        return self

    @model_validator(mode="after")
    def _check_slots(self) -> Self:
        """Refuse a slot with two readers, since each would discard changes that the other has not read."""
        readers: dict[tuple[str, str], str] = {}
        splits = [name for name, parameter in self.parameters.items() if parameter.own_watermark]
        for name, spec in self.replicates.items():
            if not (slot := spec.log.slot):
                continue
            if self.is_in_loop(name):
                others = "each item of the loop"
            elif splits:
                others = f"each value of `{splits[0]}`"
            elif (first := readers.setdefault((spec.source.connection, slot), name)) != name:
                others = f"the step `{first}`"
            else:
                continue
            raise LocatedError(
                f"The slot `{slot}` can serve only one reader, and {others} would read it too. "
                "Give each step a slot of its own, or remove `slot` and Towpath makes them.",
                *self.outline.places[name].location,
                *("replicate", "log", "slot"),
            )
        return self

    def check_references(self) -> None:
        self.outline.check_references(self.parameters)

    @cached_property
    def outline(self) -> Outline:
        outline = Outline()
        flow = outline.add_flow("", self.steps, Place(("steps",)))
        if self.on_error:
            flow.handlers[name_handler(None)] = None
            outline.add_flow(
                name_handler(None), self.on_error, Place(("on_error",), level=1, handles=(None,))
            )
        return outline

    @property
    def flow(self) -> Flow:
        """The flow of the top-level steps."""
        return self.outline.flows[""]

    @property
    def steps_by_id(self) -> dict[str, Step]:
        """The steps at every level, each after those that it needs."""
        return self.outline.steps

    @cached_property
    def connections(self) -> set[str]:
        awaited = {table.connection for table in self.after.tables} if self.after else set()
        return awaited | {name for step in self.steps_by_id.values() for name in step.connections}

    @cached_property
    def copies(self) -> dict[str, CopySpec]:
        return {name: step.copy_ for name, step in self.steps_by_id.items() if step.copy_}

    @cached_property
    def replicates(self) -> dict[str, ReplicateSpec]:
        return {name: step.replicate for name, step in self.steps_by_id.items() if step.replicate}

    @cached_property
    def loads(self) -> dict[str, CopySpec | ReplicateSpec]:
        """The copy and replicate steps."""
        return {name: step.load for name, step in self.steps_by_id.items() if step.load}

    @cached_property
    def calls_workflows(self) -> bool:
        return any(step.kind == "workflow" for step in self.steps_by_id.values())

    @cached_property
    def is_stream(self) -> bool:
        """Whether it follows a source's log, on a schedule of `every` minute or less."""
        every = self.schedule and self.schedule.every
        is_frequent = bool(every and parse_interval(every) <= MAX_STREAM_SECONDS)
        return is_frequent and any(spec.follows_log for spec in self.replicates.values())

    @cached_property
    def compares(self) -> bool:
        """Whether a step must run to learn if it has work, since it compares or resumes a tap."""
        return bool(self.replicates) or any(
            copy.deletes != "keep" or (copy.incremental and copy.incremental.state)
            for copy in self.copies.values()
        )

    @cached_property
    def after_loads(self) -> set[str] | None:
        """The steps to skip if comparing has changed nothing, or None if some step would run too early.

        Each starts only once every load has ended. A step before a load, or between two, may rely on the
        steps after them, as one that drops an index relies on the one that creates it again.
        """
        outline = self.outline
        loads = [name for name in self.loads if not outline.places[name].handles]
        if not (self.compares and loads):
            return None
        needed = outline.checks | {around for name in loads for _, around in outline.places[name].chain}
        others = {name for name, place in outline.places.items() if name not in needed and not place.handles}
        return others if all(self._starts_after(name, load) for name in others for load in loads) else None

    @cached_property
    def steps_with_watermarks(self) -> list[str]:
        return [
            name
            for name, load in self.loads.items()
            if (
                load.incremental
                if isinstance(load, CopySpec)
                else any(one.changes == "cursor" for one in (load, *load.tables.values()))
            )
        ]

    @cached_property
    def settable_copies(self) -> dict[str, CopySpec]:
        """The copies that have exactly one watermark, which can therefore be set by hand."""
        if any(parameter.own_watermark for parameter in self.parameters.values()):
            return {}
        return {
            name: copy
            for name, copy in self.copies.items()
            if copy.takes_range and not self.is_in_loop(name) and not find_formulas(dump(copy))
        }

    @cached_property
    def verify_plan(self) -> VerifyPlan:
        return VerifyPlan(self.outline)

    def _starts_after(self, step: str, other: str) -> bool:
        """Return whether a step starts only once the other has ended, in every iteration of any loop."""
        places = self.outline.places
        for (flow, own), (_, theirs) in zip(places[step].chain, places[other].chain, strict=False):
            if own != theirs:
                return flow.waits_for(own, theirs)
            if self.steps_by_id[own].for_each:
                break
        return False

    def is_in_loop(self, step: str) -> bool:
        return bool(self.outline.places[step].items or self.steps_by_id[step].for_each)
