"""Finds the unique indexes by which SQLite's refusals can be predicted."""

from apps.engine.connectors.sql.precheck import Key, Precheck
from apps.engine.connectors.tables import quote

LIST_TRIGGERS = "SELECT 1 FROM sqlite_master WHERE type = 'trigger' AND tbl_name = :name COLLATE NOCASE"
# An expression has no name, and so matches none of the load's columns.
LIST_INDEXED = """
    SELECT list.name, part.name, part.coll
    FROM pragma_index_list(:name) list, pragma_index_xinfo(list.name) part
    WHERE list."unique" AND NOT list.partial AND part.key
"""


class IndexPrecheck(Precheck):
    def has_triggers(self) -> bool:
        return bool(self.database.query(LIST_TRIGGERS, name=self.table.name))

    def list_keys(self) -> list[Key]:
        keys: dict[str, Key] = {}
        for index, column, collation in self.database.query(LIST_INDEXED, name=self.table.name):
            keys.setdefault(index, {})[column] = f"COLLATE {quote(collation)}"
        return list(keys.values())
