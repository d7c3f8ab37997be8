"""Opens a DuckDB file so that SQL in it reaches nothing else.

DuckDB lets one process write a file, or several read it. So the sessions of a process share one opening, and
the last of them lets the file go.
"""

import threading
from dataclasses import dataclass, field
from pathlib import Path

import duckdb

MEMORY_LIMIT = "1GB"
SETTINGS: dict[str, str | bool | int | float | list[str]] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "allow_community_extensions": False,
    "allow_persistent_secrets": False,
    "python_enable_replacements": False,
    "memory_limit": MEMORY_LIMIT,
    "max_temp_directory_size": "50GB",
    "threads": 2,
}


class Busy(Exception):
    """Someone else has the file."""


@dataclass
class Opening:
    path: Path | None
    root: duckdb.DuckDBPyConnection
    read_only: bool
    sessions: int = 0
    writer: threading.Lock = field(default_factory=threading.Lock)


_openings: dict[Path | None, Opening] = {}
_guard = threading.Lock()


def connect(path: Path | None = None, *, read_only: bool = False) -> duckdb.DuckDBPyConnection:
    """Without a path, a database in memory."""
    root = duckdb.connect(str(path or ":memory:"), read_only=read_only, config=SETTINGS)
    root.execute("SET GLOBAL TimeZone = 'UTC'; SET GLOBAL Calendar = 'gregorian'")
    root.execute("SET GLOBAL lock_configuration = true")
    return root


def acquire(path: Path | None, *, read_only: bool) -> Opening:
    with _guard:
        if (opening := _openings.get(path)) is None:
            try:
                opening = Opening(path, connect(path, read_only=read_only), read_only)
            except duckdb.IOException as error:
                if "Could not set lock" in str(error):
                    raise Busy from None
                raise
            if path:
                _openings[path] = opening
        if opening.read_only and not read_only:
            raise Busy
        opening.sessions += 1
        return opening


def release(opening: Opening) -> None:
    with _guard:
        opening.sessions -= 1
        if not opening.sessions:
            _openings.pop(opening.path, None)
            opening.root.close()
