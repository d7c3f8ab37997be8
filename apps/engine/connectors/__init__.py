"""One connector for each kind of system. `base` and `database` hold their base classes."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from apps.engine.catalogue import find_kind
from apps.engine.connectors.base import Connector
from apps.engine.connectors.database import Database, SqlSource
from apps.engine.endpoints import Endpoint
from apps.engine.errors import StepError
from apps.engine.monitor import Monitor

if TYPE_CHECKING:
    from apps.engine.connectors.store import FileStore


def find_endpoint(endpoints: Mapping[str, Endpoint], name: str) -> Endpoint:
    if name not in endpoints:
        raise StepError(
            "unknown_connection", f"There is no connection named {name}. Add it, or fix the name."
        )
    return endpoints[name]


def find_connector(scheme: str) -> type[Connector]:
    kind = find_kind(scheme)
    kind.check_installed()
    connector: type[Connector] = resolve_name(kind.connector)
    return connector


def connect(endpoint: Endpoint, monitor: Monitor | None = None) -> Connector:
    """Return a connector to use in a `with` block. It connects when it is first needed."""
    return find_connector(endpoint.scheme)(endpoint, monitor or Monitor())


def connect_database(endpoint: Endpoint, monitor: Monitor | None = None) -> Database:
    return Database.require(connect(endpoint, monitor))


def connect_queried(endpoint: Endpoint, monitor: Monitor | None = None) -> Connector:
    """Return a connector whose `read` takes a query and returns a CursorReader. It need not be writable."""
    connector = connect(endpoint, monitor)
    return connector if "query" in endpoint.kind.sources else SqlSource.require(connector)


def connect_store(endpoint: Endpoint, monitor: Monitor | None = None) -> "FileStore":
    from apps.engine.connectors.store import FileStore  # it brings the file readers, which are slow to load

    connector = connect(endpoint, monitor)
    if not isinstance(connector, FileStore):
        raise StepError("not_a_folder", f"Connection {endpoint.name} holds no files. Name a folder here.")
    return connector


def check_connection(endpoint: Endpoint, monitor: Monitor | None = None) -> str:
    """Connect to an endpoint and return a description of what answered, or raise StepError."""
    with connect(endpoint, monitor) as connector:
        return connector.describe() + (f",{endpoint.via}" if endpoint.bastion else "")
