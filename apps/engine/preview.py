"""Previews what a connection holds, within limits, through the readers that a copy uses. Results are JSON."""

import re
import time
from typing import Any

from apps.engine.cdc import readiness
from apps.engine.cdc.log import LogOptions
from apps.engine.columns import Batch, Column, Kind
from apps.engine.connectors import check_connection, connect
from apps.engine.connectors.database import SqlSource, TableName
from apps.engine.connectors.reader import Reader
from apps.engine.connectors.sql.embedded import EmbeddedDatabase
from apps.engine.definition.copy import SourceSpec
from apps.engine.definition.files import FileOptions
from apps.engine.definition.pagination import PagingSpec
from apps.engine.definition.replicate import LOG_SYSTEMS
from apps.engine.endpoints import Endpoint, scrub
from apps.engine.errors import StepError
from apps.engine.formats.read.reader import FileReader
from apps.engine.job import Table
from apps.engine.monitor import Monitor
from apps.engine.replicate.catalog import Catalog

MAX_NAMES = 2_000
MAX_ROWS = 20
MAX_CELLS = 4_000
MAX_CELL_CHARACTERS = 200
MAX_REJECTS = 5
# A problem such as a row of totals can lie at a file's end, so reading continues for this long.
READ_ON_SECONDS = 6
# In place of a step's own name for its slot and publication, which is not known before it is saved.
LOG_NAME = "towpath_check"


def describe(endpoint: Endpoint, monitor: Monitor) -> dict[str, Any]:
    """Return what has answered and, if it is a database with a log, whether that can be followed."""
    answer = check_connection(endpoint, monitor)
    log = check_log(endpoint, monitor, {}, "", "") if endpoint.scheme in LOG_SYSTEMS else None
    return {"answer": answer, "log": log}


def check_log(
    endpoint: Endpoint, monitor: Monitor, tables: dict[str, list[str]], slot: str, publication: str
) -> dict[str, Any]:
    """Return whether the log of these tables, which are listed by schema, can be followed."""
    names = [TableName(schema, name) for schema, listed in tables.items() for name in listed]
    return readiness.check_log(endpoint, monitor, LogOptions(LOG_NAME, slot, publication), names)


def list_sources(endpoint: Endpoint, monitor: Monitor, search: str) -> dict[str, Any]:
    with connect(endpoint, monitor) as connector:
        connector.set_read_only()
        names = [name for name in connector.list_sources() if search.casefold() in name.casefold()]
    names.sort(key=str.casefold)
    return {"kind": connector.source_key, "names": names[:MAX_NAMES], "count": len(names)}


def list_schemas(endpoint: Endpoint, monitor: Monitor, wanted: list[str]) -> dict[str, Any]:
    """Return a database's `own` schema and, under `tables`, what a wildcard would take from each schema.

    A MySQL server can hold thousands of databases, so only the connection's own and the `wanted` are read.
    """
    with connect(endpoint, monitor) as connector:
        connector.set_read_only()
        catalog = Catalog(connector)
        named = {name.lower() for name in (catalog.own_schema, *wanted)}
        # A file that the first load will create cannot be opened for reading.
        is_missing = isinstance(connector, EmbeddedDatabase) and not connector.path.exists()
        found = (
            [] if is_missing else catalog.read(lambda one: catalog.system != "mysql" or one.lower() in named)
        )
    tables: dict[str, list[str]] = {}
    for table in sorted(found, key=lambda one: (one.schema, one.name.casefold())):
        if table.sort == "table":
            tables.setdefault(table.schema, []).append(table.name)
    return {"own": catalog.own_schema, "tables": tables}


def find_existing(endpoint: Endpoint, monitor: Monitor, names: list[str]) -> list[str]:
    """Return those of the named tables or files that exist."""
    with connect(endpoint, monitor) as connector:
        connector.set_read_only()
        there = set(connector.list_sources())
        if there and isinstance(connector, SqlSource):
            return [name for name in names if connector.inspect(connector.locate(name))]
        return [name for name in names if name in there]


def identify_tables(endpoint: Endpoint, monitor: Monitor, names: list[str]) -> list[Table]:
    """Return which tables these names mean, whether or not they exist yet."""
    with connect(endpoint, monitor) as connector:
        connector.set_read_only()
        if not isinstance(connector, SqlSource):
            raise StepError("not_a_database", f"Connection {endpoint.name} has no tables.")
        return [connector.identify(name) for name in names]


def preview(endpoint: Endpoint, monitor: Monitor, source: dict[str, Any]) -> dict[str, Any]:
    """Return a source's columns and first rows, or a `problem` with the options that could fix it."""
    spec = SourceSpec(connection=endpoint.name, **source)
    found: dict[str, Any] = {"columns": [], "rows": [], "keys": [], "refers_to": [], "rejects": []}
    found |= {"row_count": None, "rejected": 0, "problem": None, "settled": {}}
    try:
        with connect(endpoint, monitor) as connector:
            connector.set_read_only()
            if isinstance(connector, SqlSource):
                found |= _find_constraints(connector, spec)
            reader = connector.read_sample(spec, MAX_ROWS)
            if spec.stream and reader.key:
                found["keys"] = [list(reader.key)]
            found |= _read(reader, reads_on=bool(spec.path) and not endpoint.is_web)
    except StepError as error:
        message = scrub(error.message, [endpoint])
        named = dict.fromkeys(re.findall(r"`(\w+)", message)) if spec.path else {}
        options = [name for name in named if name in FileOptions.model_fields | PagingSpec.model_fields]
        found["problem"] = {"code": error.code, "message": message, "options": options}
    return found


def _find_constraints(database: SqlSource, source: SourceSpec) -> dict[str, Any]:
    table = database.find_source_table(source)
    required = {column.name for column in table.columns if not column.nullable}
    unique = [key for key in database.list_unique_keys(table.name) if required.issuperset(key)]
    keys = [list(table.key)] if table.key else []
    return {
        "keys": keys + [key for key in unique if set(key) != set(table.key)],
        "refers_to": sorted({name.text for name in database.list_referenced(table.name)}),
    }


def _read(reader: Reader, *, reads_on: bool) -> dict[str, Any]:
    deadline = time.monotonic() + READ_ON_SECONDS
    columns = reader.select(dict.fromkeys(reader.names))
    wanted = min(MAX_ROWS, MAX_CELLS // max(len(columns), 1))
    rows: list[list[str | None]] = []
    rejects: list[dict[str, Any]] = []
    count, rejected, is_whole = 0, 0, reads_on
    for batch in reader.batches():
        rows += _take(batch, wanted - len(rows))
        count, rejected = count + len(batch.data), rejected + len(batch.rejects)
        shown = batch.rejects[: MAX_REJECTS - len(rejects)]
        rejects += [{"line": one.line, "reason": one.reason} for one in shown]
        if time.monotonic() > deadline or (not reads_on and count > MAX_ROWS):
            is_whole = False
            break
    return {
        "columns": [{"name": one.name, "kind": one.kind.value, "type": _format_type(one)} for one in columns],
        "rows": rows,
        "row_count": count if is_whole else None,
        "rejected": rejected,
        "rejects": rejects,
        "settled": reader.settled_options if isinstance(reader, FileReader) else {},
    }


def _take(batch: Batch, count: int) -> list[list[str | None]]:
    columns = (column.to_pylist() for column in batch.data.slice(0, count).columns)
    return [[_shorten(value) for value in row] for row in zip(*columns, strict=True)]


def _shorten(value: str | None) -> str | None:
    return f"{value[:MAX_CELL_CHARACTERS]}…" if value and len(value) > MAX_CELL_CHARACTERS else value


def _format_type(column: Column) -> str:
    return column.native_type if column.kind is Kind.OTHER and column.native_type else column.kind.value
