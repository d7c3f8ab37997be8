"""Check what a remote agent reports, where the boundary's types leave its contents open.

Each function raises BadReport, or returns the value in the form that the portal's code relies on.
"""

import json
from dataclasses import asdict, fields, replace
from datetime import datetime, timedelta
from typing import Annotated, Any, Literal, NotRequired

from pydantic import AfterValidator, AwareDatetime, Field
from typing_extensions import TypedDict

from apps.engine.columns import Reject
from apps.engine.definition.table_patterns import parse_pattern
from apps.engine.job import Mark, Report, Result, Settlement, Table, Warnings
from apps.engine.limits import Code, Count, Label, Line, make_storable
from apps.engine.monitor import Counts
from apps.engine.outputs import MAX_DEPTH
from apps.engine.worker import wire
from apps.engine.worker.endings import FAILED_TABLE, Ended, Ending, Listing
from apps.engine.worker.orders import Item
from apps.engine.worker.portal import BadReport, RejectBatch
from apps.execution.worker.table_keys import AgentKeys
from apps.nodes.models import Kind, Node

MAX_OUTPUT_CHARACTERS = 1_000_000
MAX_SAMPLE_CHARACTERS = 16_000_000
MAX_MARKS = 1_000  # of a step. Reset and Undo have one for each stream of the workflow.
CLOCK_SKEW = timedelta(days=1)


def _check_name(name: str) -> str:
    try:
        parse_pattern(name)
    except ValueError:
        raise ValueError("this is not a table's name") from None
    return name


TableName = Annotated[Label, AfterValidator(_check_name)]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class _Table(TypedDict):
    """An item of a replicate step."""

    table: TableName
    schema: Label
    target: TableName
    new: NotRequired[bool]
    gone: NotRequired[bool]
    is_parent: NotRequired[bool]
    is_view: NotRequired[bool]
    repair: NotRequired[bool]
    refusal: NotRequired[Label]
    log: NotRequired[dict[Code, Label | Count]]


class _SchemaChange(TypedDict):
    kind: Annotated[Code, Field(max_length=40)]
    table: Label
    column: Label
    message: Line


class _TableReport(TypedDict):
    """What a log node did to one table."""

    item: _Table
    table: Table
    counts: Counts
    warnings: Warnings
    outputs: dict[str, Any]
    is_whole: bool


class _LogOutputs(TypedDict):
    tables: list[_TableReport]
    position: Label
    snapshot_at: AwareDatetime
    transactions: Count
    lag_seconds: Annotated[float, Field(ge=0, allow_inf_nan=False)]


class _Blame(TypedDict):
    failed_table: _Table
    identity: Sha256 | Literal[""]


class _Sample(TypedDict):
    key: dict[Line, Line | None]
    problem: Literal["missing", "extra", "different", "rejected", "changed_since", "kept"]
    columns: dict[Line, tuple[Line | None, Line | None]]


class _Verification(TypedDict):
    table: Label
    source: Label
    identity: Sha256
    part: Sha256
    is_equal: bool
    rows: Count
    missing: Count
    extra: Count
    different: Count
    rejected: Count
    changed_since: Count
    kept: Count
    columns: dict[Label, Count]
    left_out: dict[Label, Label]
    notes: list[Label]
    samples: list[_Sample]


def require(condition: object, message: str) -> None:
    if not condition:
        raise BadReport(message)


def check_ending(node: Node, ending: Ending) -> Ending:
    how, is_loop = ending.how, node.kind == Kind.LOOP
    is_step = not is_loop and node.kind != Kind.PROBE
    require(node.kind != Kind.QUEUE, "The portal runs this node itself.")
    require(how is not Ended.NO_WORK or node.kind == Kind.PROBE, "Only a probe finds no work.")
    require(how is not Ended.AWAITING_FILE or is_step, "Only a step waits for a file.")
    require(not ending.adopted or str(ending.adopted) in node.doubted_claims, "That claim is not in doubt.")
    result, listing = Result(), None
    if how is Ended.FINISHED and is_loop:
        listing = _check_listing(node, ending.listing)
    elif how is Ended.FINISHED and is_step:
        require(node.has_begun or node.spec.is_read_only, "The step finished without asking to begin.")
        result = check_result(node, ending.result)
    elif how is Ended.FAILED and node.is_log and FAILED_TABLE in ending.result.outputs:
        result = Result(_conform(_Blame, ending.result.outputs, "The failed table"))
    return replace(ending, result=result, listing=listing)


def check_settlement(node: Node, settlement: Settlement) -> Settlement:
    result = check_result(node, settlement.result) if settlement.outcome == "done" else Result()
    return replace(settlement, result=result)


def check_result(node: Node, result: Result) -> Result:
    """Check the outputs and watermarks of a step that has succeeded."""
    outputs = result.outputs
    if node.is_log:
        outputs = _conform(_LogOutputs, outputs, "The log's outputs")
        tables = AgentKeys(node).confine(Table(**report["table"]) for report in outputs["tables"])
        for report, table in zip(outputs["tables"], tables, strict=True):
            report["table"] = asdict(table)
            _check_outputs(report["outputs"])
    elif node.kind == Kind.VERIFY:
        found = _conform(_Verification, outputs.get("verification"), "The verification")
        require(len(json.dumps(found)) <= MAX_SAMPLE_CHARACTERS, "The verification is too large.")
        outputs = {"verification": found}
    else:
        _check_outputs(outputs, is_load=node.kind == "copy")
    if node.kind not in ("reset", "undo"):
        require(len(result.marks) <= MAX_MARKS, "There are too many watermarks.")
        prefix = node.workflow.stream_prefix
        are_own = all(mark.stream.startswith(prefix) and mark.stream != prefix for mark in result.marks)
        require(are_own, "A watermark is not of the node's workflow.")
    return Result(outputs, tuple(map(_clean_mark, result.marks)), result.is_repeat)


def check_tables(items: list[Item]) -> list[Item]:
    tables: list[Item] = _conform(list[_Table], items, "The tables")
    require(len({item["table"] for item in tables}) == len(tables), "A table is listed twice.")
    return tables


def check_rejects(batch: RejectBatch) -> None:
    rows = sum(cause[-1] for cause in batch.causes)
    require(rows and len(batch.lines) in (0, rows), "The rejected rows do not match their counts.")
    require(all(map(_is_reject, batch.lines)), "A rejected row is malformed.")


def check_reports(node: Node, reports: list[Report], now: datetime) -> list[Report]:
    def bound(moment: datetime | None) -> datetime | None:
        return moment and min(max(moment, node.queued_at - CLOCK_SKEW), now + CLOCK_SKEW)

    keys = AgentKeys(node)
    return [
        replace(
            one,
            started_at=bound(one.started_at),
            finished_at=bound(one.finished_at),
            table=one.table and keys.confine([one.table])[0],
        )
        for one in reports
    ]


def _check_listing(loop: Node, listing: Listing | None) -> Listing:
    require(listing, "The loop's items are missing.")
    assert listing
    if not (loop.is_replicate and loop.spec.replicate):
        _check_storable(listing.items, "The loop's items")
        return Listing(listing.items)
    require(loop.spec.replicate.follows_log or not listing.digest, "This step follows no log.")
    tables, own = check_tables([*listing.items, *listing.logged]), len(listing.items)
    if not listing.digest:
        return Listing(tables[:own])
    return Listing(tables[:own], tables[own:], listing.digest, AgentKeys(loop).confine(listing.written))


def _check_outputs(outputs: dict[str, Any], *, is_load: bool = True) -> None:
    require(_check_storable(outputs, "The outputs") <= MAX_OUTPUT_CHARACTERS, "The outputs are too large.")
    if is_load and "schema_changes" in outputs:
        _conform(list[_SchemaChange], outputs["schema_changes"], "The schema changes")


def _check_storable(value: Any, what: str) -> int:
    """Return the size of a value as JSON, if the portal's database can store it."""
    level = [value]
    for _ in range(MAX_DEPTH + 5):
        nested = (one for one in level if isinstance(one, dict | list))
        level = [part for one in nested for part in (one.values() if isinstance(one, dict) else one)]
    require(not level, f"{what} are nested too deeply.")
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:
        raise BadReport(f"{what} hold a number that is not finite.") from None
    require("\\u0000" not in text.replace("\\\\", ""), f"{what} hold the NUL character.")
    return len(text)


def _clean_mark(mark: Mark) -> Mark:
    before, after = (value and make_storable(value) for value in (mark.before, mark.after))
    return replace(mark, before=before, after=after)


def _is_reject(line: str) -> bool:
    # Not through pydantic, which refuses the halves of surrogate pairs that a rejected value may hold.
    try:
        found = json.loads(line)
    except (ValueError, RecursionError):
        return False
    if not (line.isascii() and line.isprintable() and isinstance(found, dict)):
        return False
    if found.keys() != {one.name for one in fields(Reject)} or not isinstance(found["row"], dict):
        return False
    return (
        all(isinstance(found[name], str) for name in ("code", "reason", "column", "file"))
        and all(isinstance(value, str | None) for value in (found["value"], *found["row"].values()))
        and (found["line"] is None or (type(found["line"]) is int and 0 <= found["line"] < 2**63))
    )


def _conform(kind: Any, value: Any, what: str) -> Any:
    """Return plain JSON values of exactly the given shape. As on the wire, other keys are left out."""
    try:
        return wire.simplify(kind, wire.convert(kind, value))
    except wire.Failure as failure:
        raise BadReport(f"{what} cannot be read. {failure}") from None
