"""Copies of the site's position, kept outside its database: a file on each machine, and a key in Redis.

Each is written after the database has committed. So a database that is behind one has lost work.
A witness may be missing or stale, and failing to write one never holds up a load.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar
from uuid import UUID

from django.conf import settings

from apps.core import broker
from apps.execution.restores.location import identify_file

# A sorted set. Its members name a site and one run of the Redis server, and their scores are positions.
KEY = "towpath:position"

T = TypeVar("T")


def read_positions() -> dict[str, int]:
    """Return the highest position that any witness has, by site id."""
    found = [(site, position) for site, position, _ in _list_files()]
    members = _ask_redis(lambda redis: redis.zrange(KEY, 0, -1, withscores=True)) or ()
    found += [(member.decode().partition(".")[0], int(score)) for member, score in members]
    return dict(sorted(found))


def record_position(site: UUID, position: int) -> None:
    with suppress(OSError):
        _write_file(str(site), position)
    _ask_redis(lambda redis: _write_member(redis, site, position))


def is_latest(site: UUID, position: int) -> bool:
    """Whether the witness that all workers write is at this position, and is no copy from a backup itself."""
    if settings.TOWPATH_REDIS_URL:
        return bool(_ask_redis(lambda redis: redis.zscore(KEY, _name_member(redis, site)) == position))
    path = _locate_folder() / f"{site}.{position}"
    with suppress(OSError):
        return path.read_text() == identify_file(path)
    return False


def _locate_folder() -> Path:
    return Path(settings.TOWPATH_PRIVATE, "position")


def _list_files() -> list[tuple[str, int, Path]]:
    files = _locate_folder().glob("*.*")
    return [(path.stem, int(path.suffix[1:]), path) for path in files if path.suffix[1:].isdecimal()]


def _write_file(site: str, position: int) -> None:
    """Write the position in a file's name, so that it survives a backup being copied over the folder."""
    path = _locate_folder() / f"{site}.{position}"
    path.parent.mkdir(exist_ok=True)
    with path.open("x") as file:
        file.write(identify_file(path))
    for other_site, other_position, other in _list_files():
        if other_site != site or other_position < position:
            other.unlink(missing_ok=True)


def _name_member(redis: Any, site: UUID) -> str:
    return f"{site}.{redis.info('server').get('run_id')}"


def _write_member(redis: Any, site: UUID, position: int) -> None:
    redis.zadd(KEY, {_find_member(redis, site, int(time.monotonic())): position}, gt=True)


@lru_cache(maxsize=1)
def _find_member(redis: Any, site: UUID, second: int) -> str:
    """Name this site's member and remove other sites'. A stale name can only make `is_latest` false."""
    if others := [one for one in redis.zrange(KEY, 0, -1) if not one.startswith(str(site).encode())]:
        redis.zrem(KEY, *others)
    return _name_member(redis, site)


def _ask_redis(request: Callable[[Any], T]) -> T | None:
    if not settings.TOWPATH_REDIS_URL:
        return None
    from redis import ResponseError

    def ask(redis: Any) -> T | None:
        with suppress(ResponseError):  # A server that refuses these commands can still carry messages.
            return request(redis)
        return None

    return broker.call_redis(ask)
