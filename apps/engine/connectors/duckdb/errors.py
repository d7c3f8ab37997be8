"""Turns DuckDB's errors into messages that quote no row."""

import re

import duckdb

from apps.engine.connectors.duckdb.sandbox import MEMORY_LIMIT
from apps.engine.endpoints import Endpoint
from apps.engine.errors import StepError

CONSTRAINTS = {
    "foreign key": ("foreign_key_violation", "a foreign key"),
    "NOT NULL": ("not_null_violation", "a NOT NULL constraint"),
    "CHECK": ("check_violation", "a CHECK constraint"),
    "": ("unique_violation", "a primary key or unique constraint, by repeating a value"),
}


def translate(error: Exception, endpoint: Endpoint) -> StepError:
    text = str(error).partition("\n")[0].rstrip(".")
    match error:
        case duckdb.ConstraintException():
            code, rule = next(found for mark, found in CONSTRAINTS.items() if mark in text)
            if named := re.search(r"(?:NOT NULL|CHECK) constraint failed(?::| on table) (.*)", text):
                rule += f" ({named[1]})"
            return StepError(
                code,
                f"In connection {endpoint.name}, a row breaks {rule}. DuckDB cannot set such a row aside and "
                "go on, so `max_error_percent` does not cover it. Fix the row, or filter it out."
                + (
                    " A table that others refer to needs `mode: merge`." if "still referenced" in text else ""
                ),
            )
        case duckdb.TransactionException() if "write-write conflict" in text:
            message = f"In connection {endpoint.name}, another step is changing the same table. Try again."
            return StepError("database_locked", message, transient=True)
        case duckdb.PermissionException():
            message = "SQL on DuckDB may open no other file and load no extension. Use a copy step."
            return StepError("not_allowed", message)
        case duckdb.OutOfMemoryException():
            message = f"DuckDB needs more than its {MEMORY_LIMIT} of memory. Work on fewer rows at once."
            return StepError("out_of_memory", message)
        case duckdb.IOException():
            return StepError("connection_failed", f"Connection {endpoint.name} cannot use its file. {text}.")
        case duckdb.ParserException() | duckdb.BinderException() | duckdb.CatalogException():
            return StepError("sql_error", f"{text}.")
        case _:
            return StepError("sql_error", re.sub(r"""['"].*['"]|-?\b\d[\d.e+-]*""", "...", text) + ".")
