"""What the portal tells a worker or a remote agent about a node that it has claimed."""

from dataclasses import dataclass, field
from datetime import date, datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Any, Literal
from uuid import UUID

from pydantic import Field, PlainSerializer, PlainValidator

from apps.engine.definition.base import StepSpec
from apps.engine.definition.change_choices import WatermarkChoice
from apps.engine.definition.kinds import load_step_kinds
from apps.engine.definition.placeholders import dump
from apps.engine.endpoints import Access, Endpoint
from apps.engine.job import UndoRetention, Window

if TYPE_CHECKING:
    from apps.engine.definition.replicate import ReplicateSpec
else:
    ReplicateSpec = StepSpec  # The real one loads Arrow, which an idle agent does without.

# By name, the types of bound values that JSON lacks, and how to read each from text.
_PARSERS: dict[str, Any] = {
    "date": date.fromisoformat,
    "datetime": datetime.fromisoformat,
    "Decimal": Decimal,
}


def _dump_action(action: StepSpec) -> Any:
    [name, *_] = (name for name, kind in load_step_kinds().items() if kind.spec is type(action))
    return [name, dump(action)]


def _load_action(data: Any) -> StepSpec:
    name, keys = data
    if name not in load_step_kinds():
        raise ValueError(f"The step kind `{name}` is not installed on this agent")
    return load_step_kinds()[name].spec.model_validate(keys)


def _dump_value(value: Any) -> Any:
    name = type(value).__name__
    return [name, str(value)] if name in _PARSERS else ["", value]


def _load_value(data: Any) -> Any:
    name, value = data
    return _PARSERS[name](value) if name else value


# A step's keys, with their placeholders filled in.
Action = Annotated[StepSpec, PlainValidator(_load_action), PlainSerializer(_dump_action)]
Replicate = Annotated[ReplicateSpec, PlainValidator(_load_action), PlainSerializer(_dump_action)]
BoundValue = Annotated[Any, PlainValidator(_load_value), PlainSerializer(_dump_value)]
# One table of a replicate step, as `replicate.tables.list_tables` describes it.
Item = dict[str, Any]


@dataclass(frozen=True)
class Choices:
    """`WatermarkChoices`, without the endpoints of former targets."""

    made: tuple[WatermarkChoice, ...]
    prefix: str
    altered_at: int


@dataclass(frozen=True, kw_only=True)
class RunStep:
    """Run a step, or one table of a replicate step."""

    type: Literal["step"] = "step"
    kind: str  # that of a `StepKind`, or "verify"
    action: Action
    item: Item | None = None  # the table, if the action is a replicate step
    choices: Choices | None = None
    window: Window | None = None
    reloads: UUID | None = None  # the claim whose rejected rows are loaded in place of the source
    awaited: str | None = None  # unless None, look for the files first; the last look missed this
    reporting: dict[str, str] = field(default_factory=dict, repr=False)  # as in `Job`


@dataclass(frozen=True, kw_only=True)
class ListItems:
    """List a loop's items: the rows of the query, or else the files that match the path."""

    type: Literal["items"] = "items"
    connection: str
    query: str = ""
    path: str = ""


@dataclass(frozen=True, kw_only=True)
class Probe:
    """Ask each copy of a workflow whether it has anything new. `Portal.open_probe` gives them in turn."""

    type: Literal["probe"] = "probe"


@dataclass(frozen=True, kw_only=True)
class ListTables:
    """List the tables of a replicate step."""

    type: Literal["tables"] = "tables"
    spec: Replicate
    # The workflow's other replicate steps, by id, whose copies must have other names.
    others: dict[str, Replicate] = field(default_factory=dict)
    only_tables: tuple[str, ...] = ()  # if any, the run leaves out the others
    follows_log: bool = False


@dataclass(frozen=True, kw_only=True)
class ApplyLog:
    """Apply a source's log to the tables of a replicate step."""

    type: Literal["log"] = "log"
    listing: ListTables
    items: list[Item] | None  # as its loop listed them, or None if they must be listed again
    restarted: tuple[str, ...] = ()  # the tables to compare in full


Work = Annotated[RunStep | ListItems | Probe | ListTables | ApplyLog, Field(discriminator="type")]


@dataclass(frozen=True, kw_only=True)
class Order:
    """All that the portal knows beforehand about one claimed node. It has only that step's secrets."""

    node: int
    path: str
    claim: UUID
    run_id: int
    tenant_id: int
    tenant: str  # its slug
    work: Work
    endpoints: dict[str, Endpoint]
    timeout: str  # a duration, such as 1h
    lease_seconds: float
    is_remote: bool = False
    pool_owner: int | None = None  # nodes that have the same one may share connections
    # Of earlier attempts at this node, whose outcome is unknown.
    doubted_claims: tuple[UUID, ...] = ()
    # The constants that differ between runs: a copy's under "", and a replicate step's by key of `tables`.
    varying: dict[str, list[str]] = field(default_factory=dict)

    # The rest are as in `Job`.
    stream: str = ""
    parameters: dict[str, BoundValue] = field(default_factory=dict)
    access: Access = field(default_factory=Access)
    for_date: str = ""
    keeping: UndoRetention | None = None
    mask_key: bytes = field(default=b"", repr=False)
    is_test_run: bool = False
    is_repair: bool = False
    may_be_idle: bool = False
    is_stream: bool = False
