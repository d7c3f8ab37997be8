"""Validate a range or watermark that a user typed against the steps' cursor types, before a run exists."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

from apps.connections.models import Connection
from apps.core.errors import Invalid, Refused
from apps.engine.definition.copy import CopySpec
from apps.engine.definition.placeholders import fill, fill_spec
from apps.engine.errors import StepError
from apps.engine.worker import handlers
from apps.execution.worker.rpc import ask
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.workflows.models import Workflow

MAX_VALUE_LENGTH = 200
ANY_VALUE = "a date, time, number or row version, such as 2024-03-10, 2024-03-10 14:30, 1500 or 0x07D1"


@dataclass(frozen=True)
class CursorType:
    label: str  # for messages
    scale: str  # a key of `SCALES`
    is_zoned: bool


def find_cursor_types(member: Member, workflow: Workflow, steps: Sequence[str]) -> dict[str, CursorType]:
    """Return each stream's cursor type, inferred from its watermark. Streams without one are left out."""
    from apps.engine.incremental.scales import NUMBER, TIME, VERSION

    found = {}
    for stream, value in workflow.watermarks.values_list("stream", "value"):
        if (step := stream.partition("[")[0]) in steps:
            scale = VERSION if value.startswith("0x") else TIME if ":" in value else NUMBER
            found[stream] = CursorType(_label(member, workflow, step), scale.name, value.endswith("+00"))
    return found


def ask_cursor_types(
    member: Member, workflow: Workflow, steps: Sequence[str], parameters: Mapping[str, Any]
) -> list[CursorType]:
    """Return the steps' cursor types, querying the source of each step that has no watermark.

    That raises `Unanswered` if there is no worker. A step is left out if its source cannot be read yet, as
    when an earlier step creates it.
    """
    known, definition = find_cursor_types(member, workflow, steps), workflow.definition
    found, marked = list(known.values()), {stream.partition("[")[0] for stream in known}
    values = {name: one.default for name, one in definition.parameters.items()} | dict(parameters)
    variables = {**values, "params": values}
    copies, bound = defaultdict[str, dict[str, CopySpec]](dict), {}
    for step in (step for step in steps if step not in marked):
        with suppress(StepError):  # It needs a value that only a run has.
            copy = fill_spec(definition.copies[step], variables)
            bound[step] = values | fill({"values": definition.steps_by_id[step].values}, variables)["values"]
            copies[copy.source.connection][step] = copy
    for connection in Connection.objects.filter(tenant=workflow.tenant_id, name__in=copies):
        own = copies[connection.name]
        given: dict[str, Any] = {"copies": own, "parameters": {step: bound[step] for step in own}}
        answer = ask(member, connection, handlers.describe_cursors, agent=workflow.agent, **given)
        found += [CursorType(_label(member, workflow, one), **answer[one]) for one in own if one in answer]
    return found


def explain_mixed_types(cursors: Sequence[CursorType]) -> str:
    if other := next((one for one in cursors if one.scale != cursors[0].scale), None):
        return (
            f"No range fits every step: {cursors[0].label} is a {cursors[0].scale}, and {other.label} is a "
            f"{other.scale}. Set each step's watermark instead, or move one of them to a workflow of its own."
        )
    return ""


def guess_cursor_type(values: Mapping[str, str]) -> CursorType:
    """Return a cursor type that the values fit. Refuse them if they fit none, without querying a source."""
    from apps.engine.incremental.scales import NUMBER, TIME, VERSION

    if all(len(typed) <= MAX_VALUE_LENGTH and typed.isprintable() for typed in values.values()):
        for scale in NUMBER, TIME, VERSION:
            if None not in (scale.to_position(scale.normalize(typed)) for typed in values.values()):
                return CursorType("the cursor", scale.name, is_zoned=scale is TIME)
    if len(values) > 1:
        raise Invalid(f"The range's start and end must be of one type: {ANY_VALUE}.")
    raise Invalid(f"{next(iter(values))} must be {ANY_VALUE}.")


def check_values(values: Mapping[str, str], cursors: Sequence[CursorType], time_zone: str) -> None:
    """Check that each value fits every cursor and is above the one before. Messages quote the keys."""
    if reason := explain_mixed_types(cursors):
        raise Refused(reason)
    for cursor in dict.fromkeys(cursors):
        _check_against(cursor, values, time_zone if cursor.is_zoned else "")


def _check_against(cursor: CursorType, values: Mapping[str, str], time_zone: str) -> None:
    from apps.engine.incremental.scales import SCALES, ZONED

    scale, positions = SCALES[cursor.scale], []
    for what, typed in values.items():
        try:
            positions.append(scale.parse(typed, what, cursor.label, time_zone))
        except StepError as error:
            raise Invalid(error.message) from None
        if time_zone and ":" in typed and not ZONED.search(typed):
            local_time = scale.render(scale.parse(typed, what, cursor.label))
            _check_happens_once(what, datetime.fromisoformat(local_time).replace(tzinfo=ZoneInfo(time_zone)))
    if positions != sorted(set(positions)):
        raise Invalid("The range must end after it starts. The end itself is left out.")


def _check_happens_once(what: str, moment: datetime) -> None:
    first, second = (moment.replace(fold=fold).isoformat(" ") for fold in (0, 1))
    if first != second:
        raise Invalid(
            f"{what} is a time that {moment.tzinfo} skips or repeats when the clocks change. "
            f"Give its offset: {first} or {second}."
        )


def _label(member: Member, workflow: Workflow, step: str) -> str:
    if member.may(Action.VIEW, workflow.type_id):
        return f"the cursor of `{step}` in {workflow}"
    return "the cursor of a nested workflow"
