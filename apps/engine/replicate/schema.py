"""Creates a replica's table, or alters it to fit its source. No column is ever narrowed or dropped."""

import hashlib
from collections.abc import Sequence
from typing import cast

from apps.engine.columns import Column, Kind
from apps.engine.connectors.database import Database, SqlSource
from apps.engine.connectors.reader import CursorReader
from apps.engine.connectors.tables import TableInfo, TableName
from apps.engine.definition.copy import CopySpec
from apps.engine.load.history import TargetHistory
from apps.engine.load.scope import find_column
from apps.engine.replicate.schema_changes import LoadedSchema, SchemaHistory, report_changes
from apps.engine.replicate.schema_keys import choose_key
from apps.engine.replicate.schema_migration import Layout, Migration
from apps.engine.replicate.schema_names import check_new_names
from apps.engine.replicate.schema_types import loosen_type, widen_type
from apps.engine.transform.reader import TransformedReader
from apps.engine.values.numbers import decimal_digits


def hash_source(source: SqlSource, copy: CopySpec) -> str:
    """Return a hash that changes with the source's columns or key."""
    return _hash(source.find_source_table(copy.source))


def hash_target(target: Database, copy: CopySpec) -> str:
    """Return a hash that changes with the target's columns or key."""
    return _hash(target.inspect(target.locate(copy.target.table or "")))


def _hash(table: TableInfo | None) -> str:
    shape = table and ([(column.name, column.native_type) for column in table.columns], list(table.key))
    return hashlib.sha256(repr(shape).encode()).hexdigest()[:16]


def follow_schema(
    reader: TransformedReader, target: Database, copy: CopySpec, history: TargetHistory, *, preview: bool
) -> Layout | None:
    """Make the table fit the source, and report the changes. A `preview` only lists them.

    Return None if a preview finds no table.
    """
    name = target.locate(copy.target.table or "")
    table = target.inspect(name)
    if not table and preview:
        return None
    sources = [_fit_number(one, reader, target, table) for one in reader.select(dict.fromkeys(reader.names))]
    if not table:
        history.restart()
        layout = _create_table(reader, target, copy, name, sources, SchemaHistory(history, copy))
    else:
        migration = Migration(reader, target, copy, table, sources, SchemaHistory(history, copy))
        if preview:
            return migration.preview()
        target.check_writable(name)
        layout = migration.apply()
    report_changes(layout.changes, target.monitor)
    return layout


def _fit_number(
    source: Column, reader: TransformedReader, target: Database, table: TableInfo | None
) -> Column:
    """Return a decimal of no stated size as text, if the target's decimal would reject a value of it."""
    is_unsized = source.kind is Kind.DECIMAL and source.precision is None and source.name in reader.copied
    if not is_unsized or source.name in reader.masks or target.system not in ("mysql", "duckdb"):
        return source
    [wanted] = target.choose_types([source], [])
    if held := table and find_column(table, source.name):
        [wanted] = target.choose_types([widen_type(held, wanted, source, target) or held], [])
    rows = cast(CursorReader, reader.reader)
    if wanted.kind is Kind.DECIMAL and rows.exceeds_digits(
        reader.copied[source.name], *decimal_digits(wanted)
    ):
        return Column(source.name, nullable=source.nullable)
    return source


def _create_table(
    reader: TransformedReader,
    target: Database,
    copy: CopySpec,
    name: TableName,
    sources: Sequence[Column],
    history: SchemaHistory,
) -> Layout:
    check_new_names(reader, target, copy, reader.names, [])
    key = choose_key(reader, copy, {name: name for name in reader.names})
    target.create_schema(name.schema)
    target.create_table(name, [loosen_type(source, target) for source in sources], key)
    table = target.inspect(name)
    assert table is not None
    described = ", ".join(f"{column.name} {column.native_type}" for column in table.columns)
    target.monitor.log(f"Creating {name} ({described}){' with the key ' + ', '.join(key) if key else ''}.")
    pairs = dict(zip(reader.names, table.columns, strict=True))
    history.save_types({source.name: source for source in sources}, pairs, renewed=pairs)
    fed = {column.name: reader.copied.get(name, "") for name, column in pairs.items()}
    history.save(LoadedSchema(fed, {}, dict(reader.masks), key))
    return Layout(table, pairs, key, [])
