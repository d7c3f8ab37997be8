"""One step of a workflow."""

from functools import cached_property
from typing import Any, ClassVar, Self

from pydantic import Field, JsonValue, model_validator

from apps.engine.definition.base import Misplaced, Name, Spec
from apps.engine.definition.check import CheckSpec
from apps.engine.definition.copy import CopySpec
from apps.engine.definition.file import FileSpec
from apps.engine.definition.flow import CallSpec, Duration, Formula, LoopSpec, to_seconds
from apps.engine.definition.http import HttpSpec
from apps.engine.definition.parameters import ParameterName
from apps.engine.definition.programs import CommandSpec, TaskSpec
from apps.engine.definition.sql import SqlSpec

Action = CopySpec | SqlSpec | CheckSpec | FileSpec | HttpSpec | TaskSpec | CommandSpec
MAX_RETRIES = 20
MAX_RETRY_DELAY_SECONDS = 3600  # for doubling; a longer first delay is kept as it is


class Step(Spec):
    # Each kind's key in YAML, and the attribute that holds it.
    KINDS: ClassVar[dict[str, str]] = {"copy": "copy_"} | {
        kind: kind for kind in ("sql", "check", "file", "http", "task", "command", "workflow", "steps")
    }

    id: Name
    """Names the step in runs, logs and `needs`. It is unique in the whole workflow."""
    renamed_from: Name | None = None
    """Its former id. The step keeps its watermarks."""
    description: str = ""
    needs: list[Name] | None = None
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

    copy_: CopySpec | None = Field(None, alias="copy")
    sql: SqlSpec | None = None
    check: CheckSpec | None = None
    file: FileSpec | None = None
    http: HttpSpec | None = None
    task: TaskSpec | None = None
    command: CommandSpec | None = None
    workflow: CallSpec | None = None
    steps: list["Step"] | None = Field(None, min_length=1)
    """A group of steps, such as a branch or a loop's body."""

    @model_validator(mode="before")
    @classmethod
    def _list_one_need(cls, data: Any) -> Any:
        is_bare = isinstance(data, dict) and isinstance(data.get("needs"), str)
        return {**data, "needs": [data["needs"]]} if is_bare else data

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        kinds = [kind for kind, attribute in self.KINDS.items() if getattr(self, attribute) is not None]
        if len(kinds) != 1:
            found = f"it has {' and '.join(kinds)}" if kinds else "it has none"
            raise ValueError(f"Step `{self.id}` needs exactly one of {', '.join(Step.KINDS)}; {found}.")
        if self.action is None:
            for name, key in {"timeout": "timeout", "idempotent": "idempotent", "values": "with"}.items():
                if name in self.model_fields_set:
                    raise Misplaced(f"`{key}` is for steps that do work. Put it on the steps inside.", key)
        elif self.retries and not self.is_repeatable:
            raise Misplaced(
                "This step cannot be rolled back, so a retry could do its work twice. "
                "If that does no harm, add `idempotent: true`.",
                "retries",
            )
        if not to_seconds(self.timeout):
            raise Misplaced("`timeout` must be longer than nothing.", "timeout")
        return self

    @cached_property
    def kind(self) -> str:
        """The kind of the node that runs it or, in a loop, each of its iterations."""
        if self.workflow:
            return "workflow" if self.workflow.wait else "queue"
        if self.steps:
            return "group"
        return next(kind for kind, attribute in self.KINDS.items() if getattr(self, attribute) is not None)

    @property
    def action(self) -> Action | None:
        """What the engine is to do. A group or a call of another workflow has none."""
        return None if self.workflow or self.steps else getattr(self, self.KINDS[self.kind])

    @property
    def is_repeatable(self) -> bool:
        """Whether Towpath may try it again by itself."""
        return self.idempotent or self.action is None or self.action.transactional

    @property
    def connections(self) -> set[str]:
        listing = {self.for_each.connection} if self.for_each and self.for_each.connection else set()
        return listing | (self.action.connections if self.action else set())

    def find_retry_delay(self, retries_so_far: int) -> float:
        first = to_seconds(self.retry_delay)
        return max(first, min(first * 2.0**retries_so_far, MAX_RETRY_DELAY_SECONDS))
