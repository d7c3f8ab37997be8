"""Reads a target's rows inside its open transaction."""

from collections.abc import Generator, Sequence

import pyarrow as pa

from apps.engine.columns import Column
from apps.engine.connectors.database import Database
from apps.engine.connectors.tables import Condition, quote, quote_all
from apps.engine.load.addresses import Address
from apps.engine.load.marks import find_mark_column
from apps.engine.load.plan import Plan
from apps.engine.load.scope import match_scope


def begin_comparing(target: Database) -> None:
    """Prepare a new session for a comparison that writes only temporary tables, and never commits."""
    if target.one_writer:
        target.set_read_only()  # a write transaction would lock the whole file
    elif target.system != "clickhouse":
        target.begin()


def read_target(
    target: Database, plan: Plan, among: Condition, more: Sequence[Column], address: Address | None
) -> Generator[pa.RecordBatch, None, None]:
    """Yield the scope's rows that match `among`: the plan's columns, then `more`, then the address."""
    columns, scope = [*plan.targets, *more], match_scope(plan.scope) & among
    chosen = quote_all(column.name for column in columns)
    if address:
        columns.append(address.column)
        chosen += f", {address.sql} AS {quote(address.column.name)}"
    sql = f"SELECT {chosen} FROM {plan.table.name.sql} WHERE {scope.sql}"
    yield from target.read_stored(sql, scope.values, columns)


def match_live(plan: Plan) -> Condition:
    """Match the rows of the plan's scope that are not marked as deleted."""
    scope, mark = match_scope(plan.scope), find_mark_column(plan)
    return scope & Condition(f"{quote(mark.name)} IS NULL") if mark else scope
