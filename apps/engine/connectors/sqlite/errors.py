"""Turns sqlite3's errors into messages that quote no row."""

import re
import sqlite3

from apps.engine.connectors.database import RowRefused
from apps.engine.connectors.sqlite.sandbox import HEAP_BYTES
from apps.engine.endpoints import Endpoint
from apps.engine.errors import StepError

CONSTRAINTS = {
    "PRIMARYKEY": "unique_violation",
    "UNIQUE": "unique_violation",
    "CHECK": "check_violation",
    "FOREIGNKEY": "foreign_key_violation",
    "NOTNULL": "not_null_violation",
}


def is_busy(error: Exception) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")


def translate(error: Exception, endpoint: Endpoint) -> StepError:
    name = getattr(error, "sqlite_errorname", "")
    # What follows these words is a row's value.
    text = re.split(r" with text '| near '|(?<=JSON path): ", str(error))[0].rstrip(".")
    said = f"SQLite ({endpoint.name}) said: {text}."
    if isinstance(error, sqlite3.IntegrityError):
        code = CONSTRAINTS.get(name.removeprefix("SQLITE_CONSTRAINT_"), "constraint_violation")
        listed = text.partition(": ")[2] if code in ("unique_violation", "not_null_violation") else ""
        column = ", ".join(part.partition(".")[2] for part in listed.split(", "))
        return RowRefused(code, said, reason=f"{text}.", column=column)
    if isinstance(error, MemoryError):
        message = (
            f"The SQL needed more than SQLite's {HEAP_BYTES // 2**20} MB of memory. Work in smaller parts."
        )
        return StepError("out_of_memory", message)
    if is_busy(error):
        message = f"Another program keeps the file of connection {endpoint.name} locked. Let it finish."
        return StepError("database_locked", message, transient=True)
    if name == "SQLITE_AUTH" or text.startswith("not authorized"):
        message = (
            "This SQL is not allowed: it may not open another file (ATTACH, VACUUM INTO), "
            "load an extension or use a PRAGMA that changes how SQLite runs."
        )
        return StepError("sql_refused", message)
    if name.startswith(("SQLITE_CANTOPEN", "SQLITE_NOTADB")):
        return StepError("connection_failed", f"{said} Check the path, and that its folder exists.")
    if name == "SQLITE_FULL":
        said += " Make room on its disk, or in the worker's temporary folder."
        if limit := endpoint.access.max_database_bytes:
            said += f" The file may not grow past {limit // 2**20:,} MB."
    if re.search("(within|inside) a transaction", text):
        said += " Add `transaction: false` to the step."
    return StepError("sql_error", said, transient=name == "SQLITE_FULL")
