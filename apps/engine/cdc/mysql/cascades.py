"""Finds the tables that foreign keys change along with another. The log has no rows for those changes."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from apps.engine.cdc.mysql.catalog import Definition, read_definitions, select
from apps.engine.cdc.mysql.server import Server
from apps.engine.connectors.mysql.session import backquote
from apps.engine.connectors.tables import TableName
from apps.engine.errors import StepError

REFERENCES = (
    "constraint_name, referenced_table_schema, referenced_table_name, "
    "lower(column_name), lower(referenced_column_name)"
)
PASSIVE = ("RESTRICT", "NO ACTION")
_ON_COLUMNS = re.compile(r"GRANT [A-Z_, ]+\(")


@dataclass
class ForeignKey:
    name: str
    child: TableName
    parent: TableName
    columns: set[str] = field(default_factory=set)
    referenced: set[str] = field(default_factory=set)


class Cascades:
    """The foreign keys that lead to some tables, through any number of others. All names are folded."""

    def __init__(self, server: Server, definitions: dict[TableName, Definition]) -> None:
        self.server, self.definitions = server, dict(definitions)
        self.keys: dict[TableName, list[ForeignKey]] = {}  # by the parent
        self._statements: dict[TableName, str] = {}
        children: Collection[TableName] = definitions.keys()
        seen = set(children)
        while children:
            self._read_keys(children)
            children = self.keys.keys() - seen
            seen |= children
        self.definitions |= read_definitions(server, seen - definitions.keys())
        # The user cannot see all columns of these tables, and so neither the foreign keys that they may have.
        hidden = seen - self.definitions.keys()
        if any(_ON_COLUMNS.match(grant) for grant in server.list_grants()):
            hidden |= {table for table in seen if not self._show_create(table)}
        self.hidden = sorted(hidden, key=str)

    def _read_keys(self, children: Collection[TableName]) -> None:
        found: dict[tuple[TableName, str], ForeignKey] = {}
        rows = select(self.server, children, "key_column_usage", REFERENCES, "referenced_table_name > ''")
        for child, (name, schema, parent, column, referenced) in rows:
            key = found.setdefault(
                (child, name), ForeignKey(name, child, self.server.fold_table(schema, parent))
            )
            key.columns.add(column)
            key.referenced.add(referenced)
        for key in found.values():
            self.keys.setdefault(key.parent, []).append(key)

    def list_referenced(self, parent: TableName) -> set[str]:
        return {column for key in self.keys.get(parent, ()) for column in key.referenced}

    def follow(self, parent: TableName, *, deletes: bool, updated: Collection[str]) -> set[TableName]:
        """Return the tables that may change when a table's rows are deleted, or these columns updated."""
        # A column's name stands for updating it, and "" for deleting.
        waiting = [(parent, column) for column in [*updated, *[""] * deletes]]
        reached: set[tuple[TableName, str]] = set()
        while waiting:
            for effect in self._list_effects(*waiting.pop()):
                if effect not in reached:
                    reached.add(effect)
                    waiting.append(effect)
        return {table for table, _ in reached}

    def follow_any(self, parent: TableName) -> set[TableName]:
        return self.follow(parent, deletes=True, updated=self.list_referenced(parent))

    def _list_effects(self, parent: TableName, column: str) -> Iterator[tuple[TableName, str]]:
        for key in self.keys.get(parent, ()):
            if column and column not in key.referenced:
                continue
            rule = self._find_rule(key, "UPDATE" if column else "DELETE")
            if not column and rule in ("CASCADE", ""):
                yield key.child, ""
            if rule not in PASSIVE and (column or rule != "CASCADE"):
                yield from ((key.child, name) for name in key.columns)

    def _find_rule(self, key: ForeignKey, event: str) -> str:
        """Return what a foreign key does, or "" if that is unknown."""
        # MariaDB's referential_constraints shows nothing to a user who may only SELECT.
        rule = "(?:CASCADE|SET NULL|SET DEFAULT|RESTRICT|NO ACTION)"
        line = rf"^  CONSTRAINT {re.escape(backquote(key.name))} FOREIGN KEY .*\)((?: ON \w+ {rule})*),?$"
        if not (found := re.search(line, self._show_create(key.child), re.MULTILINE)):
            return ""
        stated = re.search(f"ON {event} ({rule})", found[1])
        return stated[1] if stated else "RESTRICT"

    def _show_create(self, table: TableName) -> str:
        """Return a table's definition, or "" if the user has no right to the table as a whole."""
        if table not in self._statements:
            try:
                self._statements[table] = self.server.session.query(f"SHOW CREATE TABLE {table.sql}")[0][1]
            except StepError as error:
                if error.code not in ("insufficient_privilege", "undefined_table"):
                    raise
                self._statements[table] = ""
        return self._statements[table]
