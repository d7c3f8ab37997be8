"""A watch is a small query whose answer changes whenever the rows that a panel shows may have.

It reads the rows themselves and keeps no high-water mark, so the order of commits does not matter, and
nothing has to be written for it. Its answer never leaves the server.
"""

from collections.abc import Iterable, Mapping
from datetime import timedelta
from functools import cache
from typing import NamedTuple

from django.db import connection
from django.utils import timezone

from apps.core.db.prepared import execute


class Watch(NamedTuple):
    columns: tuple[str, ...]
    source: str  # all that follows FROM, with %s for each parameter
    parameters: tuple[int | timedelta, ...] = ()  # A duration stands for the time that long ago.


Stamp = Mapping[Watch, int]


def read_stamp(watches: Iterable[Watch]) -> dict[Watch, int]:
    """Return a hash of each watch's rows, in one statement."""
    # In a fixed order, since each text is prepared once on a connection.
    if not (ordered := sorted(set(watches))):
        return {}
    now = timezone.now()
    sql = ", ".join(_write_sql(*watch[:2], *map(type, watch.parameters)) for watch in ordered)
    values = [
        now - one if isinstance(one, timedelta) else one for watch in ordered for one in watch.parameters
    ]
    [answers] = execute(f"SELECT {sql}", *values)
    return {watch: hash(answer) for watch, answer in zip(ordered, answers, strict=True)}


@cache
def _write_sql(columns: tuple[str, ...], source: str, *types: type) -> str:
    line = " || ',' || ".join(f"coalesce(CAST({column} AS text), '')" for column in columns)
    joined = "group_concat(line, ';')"
    if connection.vendor == "postgresql":
        joined = "md5(string_agg(line, ';'))"
        # If it could see the values, it would plan for them at each poll, which costs more than the query.
        source %= tuple(f"(SELECT CAST(%s AS {'bigint' if one is int else 'timestamptz'}))" for one in types)
    return f"(SELECT {joined} FROM (SELECT {line} AS line FROM {source}) AS watched)"
