"""Deletes a target's rows: all of a scope for a replace, or those whose keys a source lists."""

from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa

from apps.engine.columns import Batch, Column, Kind
from apps.engine.connectors.base import number_rows
from apps.engine.connectors.database import Database, RowRefused
from apps.engine.connectors.reader import Reader
from apps.engine.connectors.tables import ALL_ROWS, Condition, TableName, quote
from apps.engine.errors import StepError
from apps.engine.load.cast_rows import cast_batches
from apps.engine.load.key_owners import ROW
from apps.engine.load.marks import find_mark_column, render_now
from apps.engine.load.ownership import OwnershipGuard
from apps.engine.load.plan import Plan
from apps.engine.load.prefetch import spool
from apps.engine.load.scope import match_scope


def delete_all(guard: OwnershipGuard) -> int:
    """Delete the scope's rows. After TRUNCATE, a query that began earlier would find the table empty."""
    table = guard.table
    if table.cascades_to:
        raise StepError(
            "replace_would_cascade",
            f"Replacing {table.name} would also delete or change rows of {', '.join(table.cascades_to)}, "
            "through a foreign key. Use `mode: merge`.",
        )
    guard.check_emptying()
    try:
        return guard.database.empty(table, match_scope(guard.scope))
    except RowRefused as refusal:
        message = f"The old rows of {table.name} cannot be deleted. {refusal.reason} Use `mode: merge`."
        raise StepError(refusal.code, message) from None


def refuse_empty_source(source: object, target: object) -> StepError:
    return StepError(
        "empty_source",
        f"No rows came from {source}, so {target} keeps the rows it has. "
        "If it should be emptied, add `allow_empty: true` to the copy.",
    )


def read_keys(deletions: Reader, plan: Plan, target: Database) -> Iterator[Batch]:
    """Read all the keys to delete, which frees their connection. They lack the scope's columns."""
    targets = [column for column in plan.key_columns if column.name not in plan.scope]
    if len(deletions.names) != len(targets):
        key = ", ".join(column.name for column in targets) or "not known"
        raise StepError(
            "bad_deletions",
            f"The deletions have {', '.join(deletions.names)}, and the key of {plan.table.name} is {key}. "
            "Give one column for each of a merge's key, in its order.",
        )
    sources = deletions.select(dict(zip(deletions.names, targets, strict=True)))
    keys = replace(plan, sources=sources, targets=targets)
    return spool(cast_batches(deletions.batches(), keys, target))


def delete_keys(
    guard: OwnershipGuard,
    plan: Plan,
    keys: Iterator[Batch],
    *,
    marks: bool = False,
    must_change: bool = False,
) -> int:
    """Delete the rows that have these keys, or mark them in `_deleted_at`. Return their number.

    With `must_change`, raise if a trigger keeps any of them as it is.
    """
    target, table, columns = guard.database, plan.table.name, plan.key_columns
    mark = find_mark_column(plan) if marks else None
    assert mark or not marks
    to_delete = TableName(target.temporary_schema, "towpath_deletions")
    temp_table = target.open_temp_table(to_delete, table, columns)
    number, rows = Column(ROW, Kind.INTEGER), 0
    temp_table.create([*columns, mark] if mark else columns, [number])
    try:
        for batch in keys:
            # A key with a NULL matches no row. Any other bad key may be a deletion that would be lost.
            if bad := next((reject for reject in batch.rejects if reject.code != "null_key"), None):
                place = f"{bad.file}, line {bad.line}" if bad.file else f"row {bad.line}"
                message = f"A key to delete cannot be read at {place}: {bad.reason} Fix the deletions."
                raise StepError("bad_deletions", message)
            places = number_rows(rows, len(batch.data)).cast(pa.string())
            target.insert(
                to_delete, [*columns, number], [_add_scope(batch.data, plan).append_column(ROW, places)]
            )
            rows += len(places)
        target.prepare_stage(to_delete, plan.key)
        if (theirs := guard.match_other_tenants(plan.names)) and temp_table.meets(theirs):
            raise guard.refuse("delete")
        guard.check_keys(temp_table, rows, "1 = 1", "delete", inserts=False)
        live = Condition(f"{quote(mark.name)} IS NULL") if mark else ALL_ROWS
        if mark:
            name = quote(mark.name)
            target.execute(f"UPDATE {to_delete.sql} SET {name} = {render_now(mark)}")
            deleted = temp_table.update_target([name], f"t.{name} IS NULL")
        else:
            deleted = temp_table.delete_from_target()
        if must_change and deleted < rows and temp_table.meets(live):
            raise refuse_unchanged(table, "updated" if mark else "deleted")
    except RowRefused as refusal:
        raise refuse_deletions(table, refusal) from None
    temp_table.drop()
    return deleted


def refuse_deletions(table: TableName, refusal: RowRefused) -> StepError:
    message = f"The deletions cannot be made in {table}, so nothing was loaded. {refusal.reason}"
    return StepError(refusal.code, message)


def refuse_unchanged(table: TableName, verb: str) -> StepError:
    return StepError(
        "rows_not_changed",
        f"Nothing was loaded, since row-level security or a trigger keeps rows of {table} from "
        f"being {verb}. Let the connection's user change them.",
    )


def _add_scope(keys: pa.RecordBatch, plan: Plan) -> pa.RecordBatch:
    given = iter(keys.columns)
    arrays = [
        pa.repeat(plan.scope[name], len(keys)) if name in plan.scope else next(given) for name in plan.key
    ]
    return pa.record_batch(arrays, list(plan.key))
