"""One step of a workflow."""

from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import Field, JsonValue, create_model, model_validator

from apps.engine.definition.base import ONE_OR_MANY, LocatedError, Name, ReadOnly, Spec, StepSpec
from apps.engine.definition.copy import CopySpec
from apps.engine.definition.durations import Duration, to_seconds
from apps.engine.definition.flow import CallSpec, Formula, LoopSpec
from apps.engine.definition.kinds import load_step_kinds
from apps.engine.definition.parameters import ParameterName
from apps.engine.definition.replicate import ReplicateSpec

MAX_RETRIES = 20
MAX_RETRY_DELAY_SECONDS = 3600  # for doubling; a longer first delay is kept as it is


class BaseStep(Spec):
    """The keys that every step has. `Step` adds one key for each registered kind."""

    # The keys of which a step has exactly one, each with the attribute that holds its value.
    KINDS: ClassVar[dict[str, str]] = {"workflow": "workflow", "steps": "steps"}

    id: Name
    """Names the step in runs, logs and `needs`. It is unique in the whole workflow."""
    renamed_from: Name | None = None
    """Its former id. The step keeps its watermarks."""
    description: str = ""
    needs: Annotated[list[Name] | None, ONE_OR_MANY] = None
    """The steps that must end well first. Without it, a step follows the one above it."""
    condition: Formula | None = Field(None, alias="if")
    """The step is skipped unless this holds. The steps after it still run."""
    for_each: LoopSpec | None = None
    values: dict[ParameterName, JsonValue] = Field({}, alias="with")
    """More values for its SQL to name as `:name`, such as an earlier step's output."""
    retries: int = Field(0, ge=0, le=MAX_RETRIES)
    """How often to try again after a failure."""
    retry_delay: Duration = "10s"
    """The wait before the first retry. It doubles each time, up to an hour."""
    timeout: Duration = "6h"
    """After running for this long, the step is stopped and fails."""
    ignore_errors: bool = False
    """A failure ends as Warning, and the steps after it run."""
    idempotent: bool = False
    """Doing it twice does no harm, so Towpath may repeat it even though it cannot be rolled back."""
    on_error: list["Step"] = []
    """Steps to run if it fails."""

    if TYPE_CHECKING:
        copy_: CopySpec | None = None
        replicate: ReplicateSpec | None = None

    workflow: CallSpec | None = None
    steps: list["Step"] | None = Field(None, min_length=1)
    """A group of steps, such as a branch or a loop's body."""

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        kinds = [kind for kind, attribute in self.KINDS.items() if getattr(self, attribute) is not None]
        if len(kinds) != 1:
            found = f"it has {' and '.join(kinds)}" if kinds else "it has none"
            raise ValueError(f"Step `{self.id}` needs exactly one of {', '.join(Step.KINDS)}; {found}.")
        if self.action is None:
            for name, key in {"timeout": "timeout", "idempotent": "idempotent", "values": "with"}.items():
                if name in self.model_fields_set:
                    raise LocatedError(f"`{key}` is for steps that do work. Put it on the steps inside.", key)
        elif self.retries and not self.is_repeatable:
            raise LocatedError(
                "This step cannot be rolled back, so a retry could do its work twice. "
                "If that does no harm, add `idempotent: true`.",
                "retries",
            )
        if self.replicate and self.for_each:
            message = "`replicate` loops over its tables. To repeat it, put it in the `steps` of the loop."
            raise LocatedError(message, "for_each")
        if not to_seconds(self.timeout):
            raise LocatedError("`timeout` must be longer than nothing.", "timeout")
        return self

    @cached_property
    def kind(self) -> str:
        """The key that says what the step does."""
        if self.workflow:
            return "workflow" if self.workflow.wait else "queue"
        if self.steps:
            return "group"
        return next(kind for kind, attribute in self.KINDS.items() if getattr(self, attribute) is not None)

    @property
    def node_kind(self) -> str:
        """The kind of the node that runs the step or, in a loop, each of its iterations."""
        return "copy" if self.replicate else self.kind

    @cached_property
    def loop(self) -> LoopSpec | None:
        """What the step loops over: the items of `for_each`, or the tables of `replicate`."""
        return self.replicate.loop if self.replicate else self.for_each

    @property
    def action(self) -> StepSpec | None:
        """The spec that the engine runs. A group or a call of another workflow has none."""
        return None if self.workflow or self.steps else getattr(self, self.KINDS[self.kind])

    @property
    def load(self) -> CopySpec | ReplicateSpec | None:
        """The spec of a step that loads rows from a source into a target."""
        return self.copy_ or self.replicate

    @property
    def is_read_only(self) -> bool:
        return isinstance(self.action, ReadOnly)

    @property
    def is_repeatable(self) -> bool:
        """Whether Towpath may run the step again without being asked."""
        return self.idempotent or self.action is None or self.action.transactional

    @property
    def connections(self) -> set[str]:
        listing = {self.for_each.connection} if self.for_each and self.for_each.connection else set()
        return listing | (self.action.connections if self.action else set())

    def find_retry_delay(self, retries_so_far: int) -> float:
        first = to_seconds(self.retry_delay)
        return max(first, min(first * 2.0**retries_so_far, MAX_RETRY_DELAY_SECONDS))


def add_kinds(name: str, base: type[BaseStep], *, system: bool) -> type[BaseStep]:
    """Return a subclass of `base` that has a key for each system kind, or for each of the other kinds."""
    kinds = [kind for kind in load_step_kinds().values() if kind.system == system]
    taken = {*vars(BaseStep), *base.model_fields, *(field.alias for field in base.model_fields.values())}
    if clashes := [kind.name for kind in kinds if kind.name in taken]:
        raise ValueError(f"The name of the step kind `{clashes[0]}` is taken. Choose another.")
    fields: dict[str, Any] = {
        kind.attribute: (kind.spec | None, Field(None, alias=kind.name)) for kind in kinds
    }
    model = create_model(name, __base__=base, **fields)
    model.KINDS = {kind.name: kind.attribute for kind in kinds} | base.KINDS
    return model


if TYPE_CHECKING:
    Step = BaseStep
else:
    Step = add_kinds("Step", BaseStep, system=False)
