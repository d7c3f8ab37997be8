"""Adds a table's checks and foreign keys to the prediction of the rows that it will refuse."""

from collections.abc import Callable, Sequence

from apps.engine.columns import Column
from apps.engine.connectors.postgresql.targets import Target
from apps.engine.connectors.sql.precheck import Breaches, Precheck
from apps.engine.connectors.sql.temp_tables import TempTable
from apps.engine.connectors.tables import quote

LIST_RULES = """
    SELECT pg_get_expr(conbin, conrelid), confrelid::regclass::text,
        ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = conrelid AND attnum = ANY(conkey)
              ORDER BY array_position(conkey, attnum)),
        ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = confrelid AND attnum = ANY(confkey)
              ORDER BY array_position(confkey, attnum))
    FROM pg_constraint
    WHERE conrelid = to_regclass(:name) AND contype IN ('c', 'f') AND NOT condeferred AND conparentid = 0
"""


class CatalogPrecheck(Precheck):
    def __init__(self, target: Target, columns: Sequence[Column]) -> None:
        super().__init__(target.database, target.name, columns)
        self.target = target

    def has_triggers(self) -> bool:
        return self.target.may_route

    def list_rules(self) -> Breaches:
        breaches: Breaches = {}
        for check, parent, names, keys in self.database.query(LIST_RULES, name=self.table.sql):
            if check:
                breaches[f"NOT ({check})"] = names
                continue
            pairs = [(f"s.{quote(name)}", f"p.{quote(key)}") for name, key in zip(names, keys, strict=True)]
            filled = " AND ".join(f"{ours} IS NOT NULL" for ours, _ in pairs)
            same = " AND ".join(f"{ours} = {theirs}" for ours, theirs in pairs)
            breaches[f"{filled} AND NOT EXISTS (SELECT FROM {parent} p WHERE {same})"] = names
        return breaches

    def search_stage(self, stage: TempTable, row: str) -> list[int]:
        # Without it, the planner would read the whole target for each row that is offered alone.
        self.database.execute(f"ANALYZE {stage.name.sql} ({row})")
        merged = {column.name for column in stage.key}
        # A row that the merge updates may give up its value, so it counts as taking none.
        stays = f"NOT EXISTS (SELECT FROM {stage.name.sql} s WHERE {stage.same_key})" if merged else "true"
        taken = [self.render_taken(key, stays) for key in self.keys if not merged or merged - set(key)]
        breaches = [*self.rules, *taken]
        return self.attempt(lambda: self.select(stage.name, row, breaches)) if breaches else []

    def attempt(self, search: Callable[[], list[int]]) -> list[int]:
        self.database.execute("SAVEPOINT towpath")
        found = super().attempt(search)
        self.database.roll_back_savepoint()
        return found

    def discard(self, probe: TempTable) -> None:
        """Leave it to the rollback, which also frees its locks."""
