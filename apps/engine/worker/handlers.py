"""All that the portal can ask of a tenant's system, other than running a node.

A handler takes an endpoint and a monitor, and its other annotations are the types of its arguments and
answer. It imports the rest of the engine only when called, since the web server just names it.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Annotated, Any, TypeVar, cast
from uuid import UUID

from pydantic import Field

from apps.engine.definition.alter import AlterSpec
from apps.engine.definition.copy import CopySpec
from apps.engine.definition.undo import UndoSpec
from apps.engine.endpoints import Endpoint
from apps.engine.errors import StepError, Stopped
from apps.engine.free_names import choose_free, fold_target
from apps.engine.job import Job, Settlement
from apps.engine.limits import Count, Label
from apps.engine.monitor import Monitor
from apps.engine.worker import answers

ANSWER_SECONDS = 15  # for what a person waits for
SLOT_SECONDS = 20

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Handler:
    function: Callable[..., Any]
    seconds: float | None  # None if it sets its own limits


HANDLERS: dict[str, Handler] = {}


def _register(seconds: float | None = ANSWER_SECONDS) -> Callable[[F], F]:
    def add(function: F) -> F:
        HANDLERS[function.__name__] = Handler(function, seconds)
        return function

    return add


@_register()
def describe(endpoint: Endpoint, monitor: Monitor) -> answers.Description:
    from apps.engine import preview

    return cast(answers.Description, preview.describe(endpoint, monitor))


@_register()
def check_log(
    endpoint: Endpoint, monitor: Monitor, tables: dict[str, list[str]], slot: str, publication: str
) -> answers.LogReadiness:
    from apps.engine import preview

    return cast(answers.LogReadiness, preview.check_log(endpoint, monitor, tables, slot, publication))


@_register()
def list_sources(endpoint: Endpoint, monitor: Monitor, search: str) -> answers.Sources:
    from apps.engine import preview

    return cast(answers.Sources, preview.list_sources(endpoint, monitor, search))


@_register()
def list_schemas(endpoint: Endpoint, monitor: Monitor, wanted: list[str]) -> answers.Schemas:
    from apps.engine import preview

    return cast(answers.Schemas, preview.list_schemas(endpoint, monitor, wanted))


@_register()
def find_existing(endpoint: Endpoint, monitor: Monitor, names: list[str]) -> list[str]:
    from apps.engine import preview

    return preview.find_existing(endpoint, monitor, names)


@_register()
def preview_source(endpoint: Endpoint, monitor: Monitor, source: dict[str, Any]) -> answers.Preview:
    from apps.engine import preview

    return cast(answers.Preview, preview.preview(endpoint, monitor, source))


@_register()
def suggest_paging(endpoint: Endpoint, monitor: Monitor, source: dict[str, Any]) -> answers.PagingSuggestion:
    from apps.engine import preview

    return cast(answers.PagingSuggestion, preview.suggest_paging(endpoint, monitor, source))


@_register()
def identify_tables(endpoint: Endpoint, monitor: Monitor, names: list[str]) -> list[answers.TableIdentity]:
    from apps.engine import preview

    tables = preview.identify_tables(endpoint, monitor, names)
    return [cast(answers.TableIdentity, asdict(table)) for table in tables]


@_register()
def find_free(
    endpoint: Endpoint, monitor: Monitor, wanted: list[str], avoid: list[str], ending: str
) -> list[Label]:
    """Return an unused name for each in `wanted`. `ending` is the file extension, if any."""
    from apps.engine.connectors import connect
    from apps.engine.connectors.database import Database

    with connect(endpoint, monitor) as target:
        target.set_read_only()
        there = target.list_sources()
        if not there or not isinstance(target, Database):
            return choose_free(wanted, {*avoid, *map(fold_target, there)}, ending)

        def has_rows(name: str) -> bool:
            """Count an empty table as unused, since it was most likely created for this load."""
            if not target.has_table(table := target.locate(name)):
                return False
            with suppress(StepError):  # One that cannot be read is not free.
                return target.has_rows(table)
            return True

        return choose_free(wanted, set(avoid), ending, has_rows)


@_register()
def preview_undo(endpoint: Endpoint, monitor: Monitor, spec: UndoSpec) -> answers.UndoPreview:
    from apps.engine.steps import undo

    found = undo.preview(spec, endpoint, monitor)
    return {"refusal": found.get("refusal", ""), "tables": found.get("tables", [])}


@_register()
def find_locks(
    endpoint: Endpoint, monitor: Monitor, change: AlterSpec
) -> Annotated[list[Label], Field(max_length=100)]:
    from apps.engine.steps import alter

    job = Job({endpoint.name: endpoint}, monitor=monitor)
    return [table.key for table in alter.find_tables(change, job)]


@_register()
def list_loaded(
    endpoint: Endpoint, monitor: Monitor, table: str, steps: list[str]
) -> list[list[Label] | None]:
    """Return the columns that each step, which is named as in `Job.stream`, last copied into a table."""
    from apps.engine.connectors import connect
    from apps.engine.connectors.database import SchemaEditor
    from apps.engine.steps import alter

    with connect(endpoint, monitor) as target:
        target.set_read_only()
        return alter.list_loaded(SchemaEditor.require(target), table, steps)


@_register()
def count_rows(
    endpoint: Endpoint, monitor: Monitor, tables: list[str], scopes: dict[str, tuple[dict[str, str], ...]]
) -> dict[str, Count | None]:
    from apps.engine.steps import reset

    return reset.count_rows(endpoint, tables, monitor, scopes)


@_register()
def describe_cursors(
    endpoint: Endpoint, monitor: Monitor, copies: dict[str, CopySpec], parameters: dict[str, dict[str, Any]]
) -> dict[str, answers.CursorScale]:
    """Return the cursor of each step whose source can be read. Both arguments are by step."""
    from apps.engine.connectors import connect
    from apps.engine.incremental.cursor import Cursor
    from apps.engine.incremental.rows import open_rows

    found = {}
    for step, copy in copies.items():
        assert copy.incremental and copy.incremental.column
        job = Job({endpoint.name: endpoint}, monitor=monitor, parameters=parameters[step])
        with suppress(StepError, Stopped), connect(endpoint, monitor) as source:
            monitor.check()
            cursor = Cursor(open_rows(source, copy.source, job), copy.incremental.column, None, None)
            found[step] = cast(answers.CursorScale, {"scale": cursor.scale.name, "is_zoned": cursor.is_zoned})
    return found


@_register(seconds=None)
def settle(endpoint: Endpoint, monitor: Monitor, claim: UUID) -> Settlement:
    from apps.engine import ledger

    return ledger.settle(endpoint, claim)


@_register(seconds=None)
def read_watermarks(endpoint: Endpoint, monitor: Monitor, steps: list[str]) -> list[list[answers.Watermark]]:
    """Return the watermarks of each step, which is named as in `Job.stream`."""
    from apps.engine.connectors import connect

    with connect(endpoint, monitor) as target:
        target.set_read_only()
        ledger, found = target.open_ledger(), []
        for step in steps:
            states: dict[str, list[dict[str, Any]]] = {}
            for name in ledger.list_streams(step):
                if name.removeprefix(step).startswith((" > ", "[")) and (latest := ledger.read_latest(name)):
                    state = latest.state or {}
                    states.setdefault(state.get("step") or name.rpartition(" > ")[0], []).append(state)
            found.append([_choose_watermark(stream, its_own) for stream, its_own in states.items()])
    return found


def _choose_watermark(stream: str, states: list[dict[str, Any]]) -> answers.Watermark:
    # A step that has changed its target has left a stream behind.
    state = max(states, key=lambda one: one.get("epoch", 0))
    target, column = state.get("target", ""), state.get("column", "")
    return {"stream": stream, "target": target, "column": column, "value": state.get("watermark")}


@_register(SLOT_SECONDS)
def measure_slot(
    endpoint: Endpoint, monitor: Monitor, options: dict[str, str], max_retained: int | None
) -> Count | None:
    """Return the bytes that a slot retains, if it exists. A step's slot has a limit, and a stray has none."""
    from apps.engine.cdc import slots

    return slots.measure(endpoint, monitor, options, max_retained)


@_register(SLOT_SECONDS)
def release_slot(endpoint: Endpoint, monitor: Monitor, options: dict[str, str]) -> None:
    from apps.engine.cdc import slots

    slots.release(endpoint, monitor, options)


@_register(SLOT_SECONDS)
def list_slots(
    endpoint: Endpoint, monitor: Monitor
) -> Annotated[list[answers.SlotName], Field(max_length=10_000)]:
    from apps.engine.cdc import slots

    return slots.list_own(endpoint, monitor)
