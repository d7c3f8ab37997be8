"""Runs a schema change."""

from collections.abc import Sequence
from dataclasses import replace

from apps.engine import ledger
from apps.engine.columns import Column, fold_name
from apps.engine.connectors import connect, find_endpoint
from apps.engine.connectors.database import SchemaEditor
from apps.engine.connectors.tables import TableInfo, quote
from apps.engine.definition.alter import AlterSpec
from apps.engine.errors import StepError
from apps.engine.job import Job, Result, Table
from apps.engine.load.scope import find_column
from apps.engine.monitor import Activity
from apps.engine.values.declared import read_declared


def _connect(spec: AlterSpec, job: Job) -> SchemaEditor:
    return SchemaEditor.require(connect(find_endpoint(job.endpoints, spec.connection), job.monitor))


def find_tables(spec: AlterSpec, job: Job) -> list[Table]:
    with _connect(spec, job) as database:
        return [database.identify(spec.table)]


def list_loaded(database: SchemaEditor, table: str, steps: Sequence[str]) -> list[list[str] | None]:
    """Return the columns of a table that each step last copied, or None where the ledger does not say."""
    record, ending, found = database.open_ledger(), f" > {database.locate(table)}", list[list[str] | None]()
    for step in steps:
        names = [
            name
            for name in record.list_streams(step)
            if name.removeprefix(step).startswith((" > ", "[")) and name.endswith(ending)
        ]
        fed = [((latest and latest.state) or {}).get("fed") or () for latest in record.read_each(names)]
        found.append(sorted({name for one in fed for name in one}) if fed and all(fed) else None)
    return found


def run(spec: AlterSpec, job: Job) -> Result:
    job.monitor.activity = Activity.SQL
    with _connect(spec, job) as database:
        if not (kind := database.endpoint.kind).alter:
            reason = kind.reasons.get("alter", "Use a sql step.")
            raise StepError("cannot_alter", f"Columns in {kind.title} cannot be changed from here. {reason}")
        if spec.operation in ("retype", "drop_not_null"):
            database.prepare_retyping()
        with ledger.writing(database, job, transactional=not kind.alter_commits) as entry:
            entry.notes["write"] = "alter"
            table = database.inspect(database.locate(spec.table))
            if not table or table.name.name.lower() == ledger.NAME:
                message = f"Connection {spec.connection} has no table {spec.table} to change. Check its name."
                raise StepError("missing_table", message)
            job.monitor.log(_change(database, table, spec))
    return entry.result


def _change(database: SchemaEditor, table: TableInfo, spec: AlterSpec) -> str:
    alter = f"ALTER TABLE {table.name.sql}"
    if spec.operation == "add":
        added = read_declared(_check_new_name(database, table, spec.column), spec.type or "")
        database.add_column(table.name, added)
        return f"Adding the column {added.name} {database.render_type(added)} to {table.name}."
    if not (old := find_column(table, spec.column)):
        names = ", ".join(column.name for column in table.columns)
        raise StepError("missing_column", f"{table.name} has no column {spec.column}. It has {names}.")
    if spec.operation == "rename":
        name = _check_new_name(database, table, spec.new_name or "", besides=old)
        database.execute(f"{alter} RENAME COLUMN {quote(old.name)} TO {quote(name)}")
        return f"Renaming the column {old.name} of {table.name} to {name}."
    if spec.operation == "drop":
        if old.name in table.key or len(table.columns) == 1:
            message = f"{old.name} is the only column of {table.name}, or part of its key, so it must stay."
            raise StepError("column_needed", message)
        database.execute(f"{alter} DROP COLUMN {quote(old.name)}")
        return f"Dropping the column {old.name} of {table.name}."
    if old.name in table.computed:
        raise StepError("column_computed", f"{table.name} computes {old.name}. Change it with a sql step.")
    if spec.operation == "drop_not_null":
        return _drop_not_null(database, table, old)
    declared = read_declared(old.name, spec.type or "")
    new = replace(declared, system=database.system, native_type=database.render_type(declared))
    database.retype(table, old, new)
    return f"Changing the column {old.name} of {table.name} from {old.native_type} to {new.native_type}."


def _drop_not_null(database: SchemaEditor, table: TableInfo, column: Column) -> str:
    if column.name in table.key:
        raise StepError(
            "column_needed", f"{column.name} is in the key of {table.name}, so it cannot be NULL."
        )
    if column.nullable:
        return f"The column {column.name} of {table.name} takes NULL already."
    database.drop_not_null(table, column)
    changed = database.inspect(table.name)
    # MySQL leaves an AUTO_INCREMENT column as it is, without an error.
    if not (changed and any(one.nullable for one in changed.columns if one.name == column.name)):
        raise StepError("cannot_alter", f"The database keeps {column.name} of {table.name} NOT NULL.")
    return f"Letting the column {column.name} of {table.name} take NULL."


def _check_new_name(
    database: SchemaEditor, table: TableInfo, name: str, besides: Column | None = None
) -> str:
    if any(fold_name(column.name) == fold_name(name) for column in table.columns if column is not besides):
        raise StepError("repeated_column", f"{table.name} already has a column {name}. Choose another name.")
    database.check_name(name)
    return name
