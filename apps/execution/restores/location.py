"""Identify where the portal's database is stored. A copy has another location, whatever its name."""

import ctypes
import os
import struct
from functools import cache
from pathlib import Path

from django.db import DatabaseError, connection, transaction

from apps.core.db import outages
from apps.core.db.prepared import execute
from apps.execution.models import SiteState

POSTGRESQL = {
    "cluster": "(SELECT system_identifier FROM pg_control_system())",
    # pg_control_checkpoint() would give the former timeline until the first checkpoint after a promotion.
    "timeline": "CASE WHEN NOT pg_is_in_recovery() THEN left(pg_walfile_name(pg_current_wal_lsn()), 8) END",
    "database": "(SELECT oid FROM pg_database WHERE datname = current_database())",
    "table": f"to_regclass('{SiteState._meta.db_table}')::oid",
}
# From statx(2).
AT_FDCWD, STATX_BTIME, STATX_SIZE, BTIME_OFFSET = -100, 0x800, 256, 80
_statx = getattr(ctypes.CDLL(None), "statx", None)


def read_location() -> dict[str, str]:
    if connection.vendor == "sqlite":
        return {"file": identify_file(Path(connection.settings_dict["NAME"]))}
    parts = _list_readable_parts()
    [values] = execute(f"SELECT {', '.join(POSTGRESQL[part] for part in parts)}")
    return dict(zip(parts, map(str, values), strict=True))


def has_moved(former: dict[str, str]) -> bool:
    """Whether the location has changed. A part that only one of the two readings has is ignored."""
    return any(former.get(part, value) != value for part, value in read_location().items())


def is_standby() -> bool:
    if connection.vendor == "sqlite":
        return False
    with connection.cursor() as cursor:
        return bool(cursor.execute("SELECT pg_is_in_recovery()").fetchone()[0])


def identify_file(path: Path) -> str:
    """Return the file's creation time, which survives `mv`, `chown` and a restart, but no copying.

    The inode's number is only second best, since a file that replaces another often gets its number.
    """
    found = ctypes.create_string_buffer(STATX_SIZE)
    is_read = _statx and _statx(AT_FDCWD, os.fsencode(path), 0, STATX_BTIME, found) == 0
    if is_read and struct.unpack_from("I", found)[0] & STATX_BTIME:
        return "{}.{:09}".format(*struct.unpack_from("qI", found, BTIME_OFFSET))
    return str(path.stat().st_ino)


@cache
def _list_readable_parts() -> list[str]:
    """List the parts that this role may read. A hosted service may have revoked a function."""
    readable = []
    for part, expression in POSTGRESQL.items():
        try:
            with transaction.atomic(), connection.cursor() as cursor:
                cursor.execute(f"SELECT {expression}")
            readable.append(part)
        except DatabaseError as error:
            if outages.is_temporary(error):
                raise
    return readable
