"""Finds the columns whose values depend on the run, the clock or chance, and so cannot be compared."""

import re
from collections.abc import Iterator
from typing import Any

from apps.engine.columns import fold_name
from apps.engine.connectors.base import Connector
from apps.engine.connectors.database import SqlSource
from apps.engine.connectors.sql.dialect import SqlDialect
from apps.engine.connectors.sql.sql_lineage import parse_statement
from apps.engine.definition.copy import CopySpec
from apps.engine.transform.expressions.parser import Node, list_uses
from apps.engine.transform.reader import TransformedReader

RUN_ID = "run_id"
RUN_PARAMETERS = (RUN_ID, "run_date")
# Functions' names, as written or as sqlglot names them, without underscores.
_FUNCTIONS = (
    r"now(64)?|today|yesterday|cur(rent)?(date|time|timestamp|datetime)|(local|utc|sys)(date|time|timestamp)"
    r"|(clock|statement|transaction)timestamp|timeofday|get(utc)?date|sys(utc)?datetime(offset)?"
    r"|rand(om)?(blob|32|64)?|(genrandom|generate)?uuid(generate)?(v\d)?|newid|sysguid"
)
_VOLATILE = re.compile(_FUNCTIONS)
_MENTION = re.compile(
    rf"\b({_FUNCTIONS})\s*\(|\b(current|local|utc|sys)(date|time|timestamp)\b|'now'|:run(id|date)\b"
)


def may_vary(query: str) -> bool:
    """Return whether a query seems to use the run, the clock or chance anywhere."""
    return bool(_MENTION.search(query.lower().replace("_", "")))


def list_varying(
    reader: TransformedReader, spec: CopySpec, source: Connector, *, only_clock: bool = False
) -> set[str]:
    """Return the loaded names of such columns. Stamps are not among them.

    `only_clock` leaves out a query's columns that also read a table, such as the sum of the last seven days.
    """
    query, given = spec.source.query, set[str]()
    if query and isinstance(source, SqlSource) and may_vary(query):
        given = _list_in_query(query, source.dialect, only_clock=only_clock)
    found = {name for name, origin in reader.copied.items() if fold_name(origin) in given}
    for name, node in reader.formulas.items():
        if _uses_run(node) or any(fold_name(used) in given for used, _ in list_uses(node)):
            found.add(name)
    return found | set(reader.job.varying_constants)


def _uses_run(node: Node) -> bool:
    return (node.action == "parameter" and node.detail in RUN_PARAMETERS) or any(
        map(_uses_run, node.children)
    )


def _list_in_query(query: str, dialect: SqlDialect, *, only_clock: bool) -> set[str]:
    from sqlglot import exp

    tree = parse_statement(query, dialect, lambda name: " now() " if name in RUN_PARAMETERS else " 0 ")
    found: set[str] = set()

    def list_outputs() -> Iterator[Any]:
        outputs = (output for select in tree.find_all(exp.Select) for output in select.expressions)
        return (one for one in outputs if not only_clock or all(map(varies, one.find_all(exp.Column))))

    def varies(node: Any) -> bool:
        if isinstance(node, exp.Column):
            return fold_name(node.name) in found
        if isinstance(node, exp.Literal):  # as in SQLite's datetime('now')
            return node.name == "now" and isinstance(node.parent, exp.Func) and not is_choice(node.parent)
        name = node.name if isinstance(node, exp.Anonymous) else node.key
        return bool(_VOLATILE.fullmatch(name.lower().replace("_", "")))

    def is_choice(node: Any) -> bool:
        return isinstance(node, exp.If | exp.Case | exp.Coalesce)

    # A column may be made from one that an inner query has named.
    while tree and (
        more := {fold_name(one.alias) for one in list_outputs() if any(map(varies, one.walk()))} - found
    ):
        found |= more
    return found - {""}
