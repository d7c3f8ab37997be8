"""A workflow's definition."""

from functools import cached_property
from typing import Self

from pydantic import Field, model_validator

from apps.engine.definition.base import LocatedError, Name, Spec
from apps.engine.definition.copy import CopySpec
from apps.engine.definition.dependencies import Flow, name_handler
from apps.engine.definition.durations import Duration
from apps.engine.definition.outline import NAMESPACES, Outline, Place
from apps.engine.definition.parameters import Parameter, ParameterName
from apps.engine.definition.placeholders import dump, find_formulas
from apps.engine.definition.schedule import ListenerSpec, ScheduleSpec
from apps.engine.definition.step import MAX_RETRIES, Step
from apps.engine.definition.undo import MAX_RUNS
from apps.engine.definition.verify_plan import VerifyPlan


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
    listener: ListenerSpec | None = None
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
        return {name for step in self.steps_by_id.values() for name in step.connections}

    @cached_property
    def copies(self) -> dict[str, CopySpec]:
        return {name: step.copy_ for name, step in self.steps_by_id.items() if step.copy_}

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

    def is_in_loop(self, step: str) -> bool:
        return bool(self.outline.places[step].items or self.steps_by_id[step].for_each)
