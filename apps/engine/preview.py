"""Previews what a connection holds, within limits, through the readers that a copy uses. Results are JSON."""

import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from io import BytesIO
from typing import Any

import numpy as np
import pyarrow as pa

from apps.engine.cdc import readiness
from apps.engine.cdc.log import LogOptions
from apps.engine.columns import Batch, Column, Kind
from apps.engine.connectors import check_connection, connect
from apps.engine.connectors.base import Connector
from apps.engine.connectors.database import SqlSource
from apps.engine.connectors.reader import Reader
from apps.engine.connectors.sql.embedded import EmbeddedDatabase
from apps.engine.connectors.tables import TableName
from apps.engine.connectors.web.service import WebService
from apps.engine.connectors.web.suggest import suggest
from apps.engine.definition.children import VALUE
from apps.engine.definition.copy import SourceSpec
from apps.engine.definition.files import FileOptions, find_format
from apps.engine.definition.pagination import PagingSpec
from apps.engine.definition.replicate import LOG_SYSTEMS
from apps.engine.endpoints import Endpoint, scrub
from apps.engine.errors import StepError
from apps.engine.formats.read import SourceFile, open_files
from apps.engine.formats.read.json_records import split_records
from apps.engine.formats.read.nesting import Nesting
from apps.engine.formats.read.reader import FileReader
from apps.engine.job import Table
from apps.engine.monitor import Monitor
from apps.engine.replicate.catalog import Catalog
from apps.engine.values.json_text import JsonObject, decode, dump

MAX_NAMES = 2_000
MAX_ROWS = 20
MAX_CELLS = 4_000
MAX_CELL_CHARACTERS = 200
MAX_REJECTS = 5
MAX_CHILD_ROWS = 3
# How many rows are searched for objects and arrays.
NESTING_ROWS = 200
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
    found |= {"row_count": None, "rejected": 0, "problem": None, "settled": {}, "objects": [], "arrays": []}
    try:
        with connect(endpoint, monitor) as connector:
            connector.set_read_only()
            if isinstance(connector, SqlSource):
                found |= _find_constraints(connector, spec)
            reader = connector.read_sample(spec, MAX_ROWS)
            if spec.stream and reader.key:
                found["keys"] = [list(reader.key)]
            found |= _read(reader, reads_on=bool(spec.path) and not endpoint.is_web)
            found |= _find_nesting(connector, spec, reader)
    except StepError as error:
        message = scrub(error.message, [endpoint])
        named = dict.fromkeys(re.findall(r"`(\w+)", message)) if spec.path else {}
        options = [name for name in named if name in FileOptions.model_fields | PagingSpec.model_fields]
        problem = {"code": error.code, "message": message, "options": options}
        found["problem"] = problem | {"is_transient": error.transient}
    return found


def suggest_paging(endpoint: Endpoint, monitor: Monitor, source: dict[str, Any]) -> dict[str, Any]:
    """Return the `records` and the paging that a web source lacks, and a note on what was checked."""
    with connect(endpoint, monitor) as service:
        if not isinstance(service, WebService):
            raise StepError("bad_source", f"Connection {endpoint.name} is not a web service.")
        return asdict(suggest(service.client, SourceSpec(connection=endpoint.name, **source)))


def _find_nesting(connector: Connector, spec: SourceSpec, reader: Reader) -> dict[str, Any]:
    """Return the objects that `flatten` can take, and the arrays for `children` with their first rows."""
    if not (connector.endpoint.is_web or (spec.format or find_format(spec.path or "")) in ("json", "jsonl")):
        return {}
    if spec.flatten:
        reader = connector.read_sample(spec.model_copy(update={"flatten": False}), MAX_ROWS)
    columns = reader.select({name: Column(name) for name in reader.names})
    names, nesting = [one.name for one in columns if one.kind is Kind.JSON], Nesting()
    if names and (batch := next(reader.batches(), None)):
        for row in batch.data.select(names).slice(0, NESTING_ROWS).to_pylist():
            with suppress(ValueError, ArithmeticError):  # A number may be too large for Python.
                nesting.add_members([(name, decode(text)) for name, text in row.items() if text])
    return {
        "objects": [{"name": name, "keys": list(keys)} for name, keys in nesting.objects.items()],
        "arrays": [
            _read_elements(name, found, spec, connector.monitor) for name, found in nesting.arrays.items()
        ],
    }


def _read_elements(name: str, elements: Sequence[Any], spec: SourceSpec, monitor: Monitor) -> dict[str, Any]:
    records = [one if isinstance(one, JsonObject) else JsonObject([(VALUE, one)]) for one in elements]
    block = split_records(pa.array(map(dump, records), pa.string()), np.arange(len(records)) + 1, name)
    file = SourceFile(f"`{name}`", 0, BytesIO, records=lambda: iter([block]))
    has_objects = any(isinstance(value, JsonObject) for record in records for _, value in record)
    found = {"name": name, "has_objects": has_objects, "columns": [], "rows": [], "problem": ""}
    try:
        with open_files([file], spec.model_copy(update={"flatten": True}), monitor, connection="") as reader:
            sample = _read(reader, reads_on=False)
    except StepError as error:
        return found | {"problem": error.message}
    return found | {"columns": sample["columns"], "rows": sample["rows"][:MAX_CHILD_ROWS]}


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
