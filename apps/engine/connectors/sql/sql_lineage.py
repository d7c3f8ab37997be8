"""Finds the tables that SQL reads, with sqlglot, which is imported only when there is SQL to parse."""

import logging
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from apps.engine.connectors.database import SqlSource
from apps.engine.connectors.sql.dialect import SqlDialect
from apps.engine.connectors.sql.statements import bind, scan
from apps.engine.connectors.tables import TableName
from apps.engine.errors import StepError
from apps.engine.job import Table

MAX_NAMES = 30  # Each costs a few queries.
MAX_CHARACTERS = 50_000
# sqlglot backtracks, so that 200 characters of nested calls can take hours. Ordinary SQL needs 2 or 3.
MAX_MOVES_PER_TOKEN = 5
_MAY_READ = re.compile(r"\b(?:FROM|JOIN|USING|TABLE)\b", re.IGNORECASE)


@cache
def load_parser(name: str = "") -> tuple[Any, Any]:
    """Import sqlglot, and return one of its dialects and a parser class whose work is bounded."""
    import sqlglot

    # Its warnings quote the SQL.
    logging.getLogger("sqlglot").addFilter(lambda record: False)
    dialect = sqlglot.Dialect.get_or_raise(name)

    class BoundedParser(dialect.parser_class):  # type: ignore[name-defined,misc]
        moves_left = 0

        def _advance(self, times: int = 1) -> None:
            self.moves_left -= 1
            if self.moves_left < 0:
                raise TimeoutError
            super()._advance(times)

    return dialect, BoundedParser


def find_read_tables(database: SqlSource, sql: str) -> list[Table]:
    """Return the existing tables that SQL reads. Bad SQL raises nothing here, since running it will."""
    names, tables, room = [], [], MAX_CHARACTERS
    with suppress(StepError):
        for statement in database.split_statements(sql) if _MAY_READ.search(sql) else ():
            if len(text := statement.text) > room or not _MAY_READ.search(text):
                continue
            room -= len(text)
            # sqlglot does not know every statement that ends in a query, such as REPLACE INTO.
            query = next((t.start() for t in scan(text, database.dialect) if t[0].upper() == "SELECT"), 0)
            for start in sorted({0, query}):
                if found := parse_tables(text[start:], database.dialect, database.endpoint.database):
                    names += found
                    break
    for name in list(dict.fromkeys(names))[:MAX_NAMES]:
        with suppress(StepError):
            if database.has_table(database.locate(name.text)):
                tables.append(database.identify(name.text))
    return tables


def list_possible_tables(sql: str, dialect: SqlDialect, database: str = "") -> list[TableName]:
    """Return the tables that a query reads or, for a safety check that must miss none, every name in it."""
    if (names := parse_tables(sql, dialect, database)) is not None:
        return names
    parts = ["", "", *(token[0][1:-1] if token[0][0] in '"`[' else token[0] for token in scan(sql, dialect))]
    return [
        TableName(schema.strip(".") if dot == "." else "", name)
        for schema, dot, name in dict.fromkeys(zip(parts, parts[1:], parts[2:], strict=False))
    ]


def parse_statement(sql: str, dialect: SqlDialect, render: Callable[[str], str] = lambda name: " 0 ") -> Any:
    """Return sqlglot's tree of one statement, or None. `render` returns the SQL to put for a parameter."""
    from sqlglot import exp

    if len(sql) > MAX_CHARACTERS:
        return None
    rules, parser_class = load_parser(dialect.sqlglot)
    # sqlglot reads :from as a keyword, and DuckDB's `SELECT :a, b` as an alias.
    sql = bind(sql, dialect, set(re.findall(r":(\w+)", sql)), render)
    try:
        tokens, parser = rules.tokenize(sql), parser_class(dialect=rules)
        parser.moves_left = MAX_MOVES_PER_TOKEN * len(tokens)
        [tree] = parser.parse(tokens, sql)
    except Exception:  # Unusual SQL also makes sqlglot raise RecursionError, ValueError and others.
        return None
    return None if isinstance(tree, exp.Command) else tree


def parse_tables(sql: str, dialect: SqlDialect, database: str = "") -> list[TableName] | None:
    """Return the tables of this database that one statement reads, or None if it cannot be parsed."""
    from sqlglot import exp

    if (tree := parse_statement(sql, dialect)) is None:
        return None
    names = (
        # A table function, or a view with parameters, has its name one level down.
        TableName(table.db, table.name or table.this.name)
        for table in tree.find_all(exp.Table, bfs=False)
        if isinstance(table.parent, exp.From | exp.Join | exp.Subquery | exp.Final | exp.MatchRecognize)
        or table.arg_key == "using"
        if table.this and table.catalog.lower() in ("", database.lower()) and not _is_cte(table)
    )
    found = [name for name in dict.fromkeys(names) if name.name]
    # sqlglot takes Oracle's `ONLY (table)` for a call of a function.
    return None if any(name.name.upper() == "ONLY" for name in found) else found


def _is_cte(table: Any) -> bool:
    """Return whether the name refers to a CTE. Unless it is recursive, a CTE sees only earlier ones."""
    node = table
    while not table.db and (parent := node.parent):
        if parent.key == "with":
            visible = parent.expressions[: None if parent.recursive else node.index]
        else:
            clause = parent.args.get("with_")
            visible = clause.expressions if clause and clause is not node else []
        if any(cte.alias.lower() == table.name.lower() for cte in visible):
            return True
        node = parent
    return False
