"""MySQL's lexing rules. This module imports no driver."""

from collections.abc import Sequence

from apps.engine.connectors.sql.dialect import SqlDialect

NO_LIMIT = 2**64 - 1
ROUTINES = {"TRIGGER", "PROCEDURE", "FUNCTION", "EVENT"}
MYSQL = SqlDialect(
    # The server runs what is in a comment that starts with ! or M!.
    tokens=r"""
        (?P<comment> (?:--(?=\s|\Z)|\#)[^\n]* | /\*(?!M?!).*?(?:\*/|\Z) )
        | (?P<special> `[^`]*(?:`|\Z) | /\*.*?(?:\*/|\Z)
            | '(?:[^'\\]|\\.)*+(?:'|\\?\Z) | "(?:[^"\\]|\\.)*+(?:"|\\?\Z) )
    """,
    opens_body=lambda words: words[-1] == "BEGIN" and not ROUTINES.isdisjoint(words),
    nests_blocks=True,
    reads_iso_dates=True,
    add_day="{name} {sign} INTERVAL 1 DAY",
    sqlglot="mysql",
)


def keep_order(words: Sequence[str]) -> str:
    """Return what to append to a query to keep its order as a subquery. MariaDB needs a LIMIT for that."""
    is_unlimited = "ORDER" in words and {"LIMIT", "FETCH", "OFFSET"}.isdisjoint(words)
    return f" LIMIT {NO_LIMIT}" if is_unlimited else ""
