"""Every kind of connection: those that come with Towpath, and those that other packages add."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from importlib.metadata import entry_points

from apps.engine.catalogue import builtin
from apps.engine.catalogue.kind import MODES, Kind, Part
from apps.engine.errors import StepError

__all__ = ["MODES", "Kind", "Part", "find_kind", "get_kind", "list_kinds"]

ENTRY_POINTS = "towpath.connectors"
MAX_SCHEME = 40  # what a connection can store

logger = logging.getLogger(__name__)


def list_kinds() -> list[Kind]:
    """Return the kinds that a URL can name."""
    return [kind for scheme, kind in load_kinds().items() if scheme == kind.scheme and kind.example]


def get_kind(scheme: str) -> Kind | None:
    if re.fullmatch(r"sqlalchemy(\+[a-z0-9_]+){1,2}", scheme) and len(scheme) <= MAX_SCHEME:
        # The scheme is kept whole, since it names the dialect.
        return replace(builtin.SQLALCHEMY, schemes=(scheme,))
    return load_kinds().get(scheme)


def find_kind(scheme: str) -> Kind:
    if kind := get_kind(scheme):
        return kind
    raise StepError(
        "missing_driver",
        f"No connector for {scheme}:// is installed here. Ask a site admin to install its package.",
    )


@cache
def load_kinds() -> dict[str, Kind]:
    kinds: dict[str, Kind] = {}
    for kind in (*builtin.KINDS, *_load_added()):
        if taken := kinds.keys() & set(kind.schemes):
            logger.error("The connector %s is left out: %s:// is taken.", kind.connector, min(taken))
        else:
            kinds |= dict.fromkeys(kind.schemes, kind)
    return kinds


def _load_added() -> Iterator[Kind]:
    for point in sorted(entry_points(group=ENTRY_POINTS), key=lambda point: point.name):
        try:
            kind = point.load()
        except Exception:  # One broken package must not stop every other connection.
            logger.exception("The connector %s could not be loaded.", point.value)
            continue
        if isinstance(kind, Kind):
            yield kind
        else:
            logger.error("The connector %s is left out: it is not a Kind.", point.value)
