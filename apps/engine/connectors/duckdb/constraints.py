"""Checks whether rows would break a constraint, since a failed insert would abort the transaction."""

from collections.abc import Callable, Iterator, Sequence

from apps.engine.columns import Column
from apps.engine.connectors.database import RowRefused
from apps.engine.connectors.duckdb.catalog import Constraint, list_constraints
from apps.engine.connectors.sql.precheck import Breaches, Precheck
from apps.engine.connectors.tables import TableName, quote, quote_all


class CheckPrecheck(Precheck):
    def list_rules(self) -> Breaches:
        found = list_constraints(self.database, self.table)
        return {f"NOT ({expression})": names for kind, names, expression in found if kind == "CHECK"}

    def attempt(self, search: Callable[[], list[int]]) -> list[int]:
        return search()  # An error has aborted the transaction, so it must end the step.


def list_probes(
    table: TableName, constraints: Sequence[Constraint], columns: Sequence[Column], batch: str
) -> Iterator[tuple[str, RowRefused]]:
    """Yield queries on `batch`, with columns c0, c1 and so on, each with the error that a row means."""
    typed = (f"CAST(c{n} AS {one.native_type}) AS {quote(one.name)}" for n, one in enumerate(columns))
    offered = f"(SELECT {', '.join(typed)} FROM {batch}) AS offered"
    for kind, names, expression in constraints:
        if not names or not set(names) <= {column.name for column in columns}:
            continue
        if kind == "CHECK":
            code, reason = "check_violation", f"The row breaks the check {expression}."
            sql = f"SELECT 1 FROM {offered} WHERE NOT ({expression})"
        elif kind in ("PRIMARY KEY", "UNIQUE"):
            code, reason = "unique_violation", f"Another row has the same {', '.join(names)}."
            key, given = quote_all(names), " AND ".join(f"{quote(name)} IS NOT NULL" for name in names)
            sql = (
                f"SELECT 1 FROM {offered} WHERE {given} GROUP BY {key} HAVING count(*) > 1 "
                f"UNION ALL SELECT 1 FROM {table.sql} AS held SEMI JOIN {offered} USING ({key})"
            )
        else:
            continue
        column = names[0] if len(names) == 1 else ""
        yield f"{sql} LIMIT 1", RowRefused(code, reason, reason=reason, column=column)
