"""Orders the loads of one transaction by the foreign keys that someone has put between the copies."""

from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter

from apps.engine.cdc.positions import Follower
from apps.engine.connectors.database import Database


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
            # No order suits a cycle, which loads only if one of its constraints is deferred.
            parent, child, *_ = error.args[1]
            parents[child].remove(parent)
