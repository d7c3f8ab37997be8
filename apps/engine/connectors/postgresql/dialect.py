"""PostgreSQL's lexing rules. This module imports no driver."""

from apps.engine.connectors.sql.dialect import SqlDialect

POSTGRESQL = SqlDialect(
    tokens=r"""
        (?P<comment> --[^\r\n]* ) | (?P<nesting> /\* )
        | (?P<special> [eE]'(?:[^'\\]|\\.|'')*+(?:'|\\?\Z) | (?P<tag>\$(?:[^\W\d]\w*)?\$).*?(?:(?P=tag)|\Z) )
    """,
    reads_iso_dates=True,
    sqlglot="postgres",
)
