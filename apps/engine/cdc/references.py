"""Follows the foreign keys that someone has put between the copies."""

from collections.abc import Container, Iterable, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

import pyarrow as pa

from apps.engine.cdc.positions import Follower
from apps.engine.columns import Batch, Column, Kind
from apps.engine.compare.differences import Differences
from apps.engine.connectors.base import number_rows
from apps.engine.connectors.database import Database
from apps.engine.connectors.tables import TableName, quote_all
from apps.engine.errors import StepError
from apps.engine.load.cascades import LIST_CASCADES, find_cascade
from apps.engine.load.key_owners import ROW

FIND_IMMEDIATE = """
    SELECT 1 FROM pg_constraint
    WHERE conrelid = to_regclass(:child) AND confrelid = to_regclass(:parent) AND NOT condeferred
"""


def order_by_references(target: Database, tables: Sequence[Follower]) -> dict[Follower, bool]:
    """Return the tables, each after those that it refers to, and with whether another refers to it."""
    if len(tables) < 2:
        return dict.fromkeys(tables, False)
    by_name = {table.target: table for table in tables}
    parents = {
        table: [
            by_name[name]
            for name in set(target.list_referenced(table.target)) - {table.target}
            if name in by_name
        ]
        for table in tables
    }
    referred = {parent for listed in parents.values() for parent in listed}
    while True:
        try:
            return {table: table in referred for table in TopologicalSorter(parents).static_order()}
        except CycleError as error:
            # No order suits a cycle, so go against a constraint that is checked only at the commit.
            links = list(pairwise(error.args[1]))
            parent, child = next((link for link in links if _defer(target, *link)), links[0])
            parents[child].remove(parent)


def _defer(target: Database, parent: Follower, child: Follower) -> bool:
    """Have the child's references to the parent checked at the commit. Return False if they cannot be."""
    if target.system == "sqlite":
        target.execute("PRAGMA defer_foreign_keys = ON")
        return True
    names = {"parent": parent.target.sql, "child": child.target.sql}
    return target.system == "postgresql" and not target.query(FIND_IMMEDIATE, **names)


def refuse_cascades(copies: Container[TableName], found: Differences, rows: Iterable[Batch]) -> None:
    """Raise if deleting these of the target's rows would change others in a copy, which no log names."""
    target, plan, table = found.database, found.plan, found.plan.table
    if not (table.cascades_to or table.refers_to_itself) or target.system not in LIST_CASCADES:
        return
    address = None if plan.key else found.address
    key, extras = plan.key_columns, [Column(ROW, Kind.INTEGER), *([address.column] if address else [])]
    columns = [*key, *extras[1:]]
    names = [column.name for column in columns]
    listed = target.open_temp_table(TableName(target.temporary_schema, "towpath_deletions"), table.name, key)
    listed.create(key, extras)
    count = 0
    for batch in rows:
        data = batch.data.select(names).append_column(
            ROW, number_rows(count, len(batch.data)).cast(pa.string())
        )
        count += target.insert(listed.name, [*columns, extras[0]], [data])
    target.prepare_stage(listed.name, names)
    chosen = address.sql if address else quote_all(names)
    to_delete = f"({chosen}) IN (SELECT {quote_all(names)} FROM {listed.name.sql})"
    if child := find_cascade(target, table, to_delete, copies):
        raise StepError(
            "delete_would_cascade",
            f"Deleting rows of {table.name} would also delete or change rows that {child} must keep, "
            f"through a foreign key. Drop that constraint from {child}.",
        )
    listed.drop()
