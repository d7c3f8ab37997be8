"""Finds the unique indexes by which MySQL's refusals can be predicted."""

from apps.engine.connectors.sql.precheck import Key, Precheck

LIST_TRIGGERS = """
    SELECT 1 FROM information_schema.triggers WHERE event_object_schema = :schema
    AND event_object_table = :name AND event_manipulation = 'INSERT' AND action_timing = 'BEFORE'
"""
# MariaDB keeps a long text unique by its hash, in an index that no search can use.
LIST_INDEXED = """
    SELECT index_name, column_name FROM information_schema.statistics
    WHERE table_schema = :schema AND table_name = :name AND NOT non_unique AND index_type = 'BTREE'
"""


class IndexPrecheck(Precheck):
    def has_triggers(self) -> bool:
        return bool(self.database.query(LIST_TRIGGERS, schema=self.table.schema, name=self.table.name))

    def list_keys(self) -> list[Key]:
        keys: dict[str, Key] = {}
        for index, column in self.database.query(
            LIST_INDEXED, schema=self.table.schema, name=self.table.name
        ):
            keys.setdefault(index, {})[column] = ""
        return list(keys.values())
