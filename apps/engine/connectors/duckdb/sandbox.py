"""Opens a DuckDB file so that SQL in it reaches nothing else.

DuckDB lets one process write a file, or several read it. So the sessions of a process share one open file,
and the last of them closes it.
"""

import threading
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import duckdb

MEMORY_LIMIT = "1GB"
# How much of a table stays in memory while it is loaded, and the size of an insert that is worth a trim.
LOAD_CACHE, TRIM_AFTER_BYTES = "32MB", 1024 * 1024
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
    "write_buffer_row_group_count": 1,
    # For `trim_cache`. A tenant's SQL may hold no statement that sets an option.
    "allowed_configs": ["memory_limit"],
}


class Busy(Exception):
    """Someone else has the file."""


@dataclass
class OpenFile:
    path: Path | None
    root: duckdb.DuckDBPyConnection
    read_only: bool
    sessions: int = 0
    writer: threading.Lock = field(default_factory=threading.Lock)


_open_files: dict[Path | None, OpenFile] = {}
_guard = threading.Lock()


def connect(path: Path | None = None, *, read_only: bool = False) -> duckdb.DuckDBPyConnection:
    """Open the file or, without a path, a database in memory."""
    root = duckdb.connect(str(path or ":memory:"), read_only=read_only, config=SETTINGS)
    root.execute("SET GLOBAL TimeZone = 'UTC'; SET GLOBAL Calendar = 'gregorian'")
    root.execute("SET GLOBAL lock_configuration = true")
    return root


def acquire(path: Path | None, *, read_only: bool) -> OpenFile:
    with _guard:
        if (file := _open_files.get(path)) is None:
            try:
                file = OpenFile(path, connect(path, read_only=read_only), read_only)
            except duckdb.IOException as error:
                if "Could not set lock" in str(error):
                    raise Busy from None
                raise
            if path:
                _open_files[path] = file
        if file.read_only and not read_only:
            raise Busy
        file.sessions += 1
        return file


def trim_cache(file: OpenFile) -> None:
    """Free the blocks that a load has written. DuckDB keeps them until it reaches its memory limit."""
    with _guard:
        if file.sessions > 1:
            return  # Another session's query would fail under the lower limit.
        try:
            # It frees what it can, and then refuses if an index needs more.
            with suppress(duckdb.OutOfMemoryException):
                file.root.execute(f"SET GLOBAL memory_limit = '{LOAD_CACHE}'")
        finally:
            file.root.execute(f"SET GLOBAL memory_limit = '{MEMORY_LIMIT}'")


def release(file: OpenFile) -> None:
    with _guard:
        file.sessions -= 1
        if not file.sessions:
            _open_files.pop(file.path, None)
            file.root.close()
