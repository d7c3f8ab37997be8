"""Opens a SQLite file so that SQL in it reaches nothing else. SQLite runs inside the worker's process."""

import sqlite3
from pathlib import Path

from apps.engine.errors import StepError

# SQLite has one heap for the whole process, so this bounds the portal's own use of it as well.
HEAP_BYTES = 512 * 1024 * 1024
VALUE_BYTES = 128 * 1024 * 1024
PAGE_BYTES = 4096  # SQLite's default, which no allowed pragma changes
PRAGMAS = frozenset(
    [
        "analysis_limit",
        "application_id",
        "defer_foreign_keys",
        "foreign_key_check",
        "foreign_key_list",
        "foreign_keys",
        "incremental_vacuum",
        "index_info",
        "index_list",
        "index_xinfo",
        "integrity_check",
        "optimize",
        "quick_check",
        "recursive_triggers",
        "table_info",
        "table_list",
        "table_xinfo",
        "user_version",
        "wal_checkpoint",
    ]
)
# Full-text and R-tree tables ask for these as they work.
READ_ONLY_PRAGMAS = frozenset({"data_version", "page_count", "page_size", "journal_mode"})
REFUSED_FUNCTIONS = frozenset({"load_extension", "fts3_tokenizer"})


def open_file(path: Path | None, *, read_only: bool, max_bytes: int | None = None) -> sqlite3.Connection:
    """Open the file or, without a path, a temporary database that is deleted on close."""
    # No busy timeout: SQLite's own waiting cannot be interrupted, so the caller waits instead.
    connection = sqlite3.connect(
        f"{path.as_uri()}?mode={'ro' if read_only else 'rwc'}" if path else "",
        uri=True,
        timeout=0,
        isolation_level=None,
        check_same_thread=False,
    )
    # SQLite follows links itself, so this shows one that was put there after the path had been checked.
    if path and Path(connection.execute("PRAGMA database_list").fetchone()[2]) != path:
        connection.close()
        raise StepError(
            "path_refused", f"{path.name} became a link while it was being opened. Remove the link."
        )
    connection.execute(f"PRAGMA hard_heap_limit = {HEAP_BYTES}")
    connection.execute("PRAGMA foreign_keys = ON")
    if max_bytes and not read_only:
        connection.execute(f"PRAGMA max_page_count = {max_bytes // PAGE_BYTES}")
    connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, VALUE_BYTES)
    connection.set_authorizer(authorize)
    return connection


def authorize(action: int, first: str | None, second: str | None, *context: str | None) -> int:
    match action:
        case sqlite3.SQLITE_ATTACH:
            # VACUUM attaches a nameless temporary database, and VACUUM INTO the file that it names.
            allowed = first == ""
        case sqlite3.SQLITE_PRAGMA:
            pragma, value = (first or "").lower(), second and second.lower()
            safe_journal = pragma == "journal_mode" and value in ("wal", "delete")
            allowed = pragma in PRAGMAS or safe_journal or (pragma in READ_ONLY_PRAGMAS and value is None)
        case sqlite3.SQLITE_FUNCTION:
            allowed = (second or "").lower() not in REFUSED_FUNCTIONS
        case _:
            allowed = True
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY
