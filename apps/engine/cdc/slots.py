"""Measures, releases and lists replication slots, outside any step."""

from collections.abc import Mapping

from apps.engine.cdc import open_log
from apps.engine.cdc.log import LogOptions
from apps.engine.connectors import connect_database
from apps.engine.endpoints import Endpoint
from apps.engine.monitor import Monitor

# Only those that the connection's user could drop.
LIST_SLOTS = """
    SELECT slot_name::text FROM pg_replication_slots
    WHERE database = current_database() AND slot_name ~ '^towpath_[0-9a-f]{20}$'
      AND (SELECT rolsuper OR rolreplication OR EXISTS (
               SELECT FROM pg_publication WHERE pubname = slot_name AND pubowner = pg_roles.oid)
           FROM pg_roles WHERE rolname = current_user)
"""


def measure(
    endpoint: Endpoint, monitor: Monitor, options: Mapping[str, str], max_retained: int | None
) -> int | None:
    """Return the bytes that a slot retains. Within its limit, also stop logging tables without a key."""
    with connect_database(endpoint, monitor) as source:
        log = open_log(source, LogOptions(**options))
        retained = found.bytes if (found := log.measure()) else None
        if max_retained is not None and (retained or 0) <= max_retained:
            log.unpublish_keyless()
    return retained


def release(endpoint: Endpoint, monitor: Monitor, options: Mapping[str, str]) -> None:
    with connect_database(endpoint, monitor) as source:
        open_log(source, LogOptions(**options)).release()


def list_own(endpoint: Endpoint, monitor: Monitor) -> list[str]:
    """Return the slots that are named as Towpath names them."""
    with connect_database(endpoint, monitor) as source:
        return [slot for (slot,) in source.query(LIST_SLOTS)]
