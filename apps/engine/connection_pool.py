"""Keeps a worker's connections open between the tables of one replicate step."""

from collections.abc import Hashable
from typing import Any

from apps.engine.endpoints import Endpoint
from apps.engine.monitor import Closable


class ConnectionPool:
    """Holds at most one idle driver connection for each endpoint, on behalf of one owner at a time.

    A connector that finds a pool on its monitor may `take` a connection from it, and `put` one back.
    """

    def __init__(self) -> None:
        self._owner: Hashable = None
        self._idle: dict[str, tuple[Endpoint, Closable]] = {}

    def __len__(self) -> int:
        return len(self._idle)

    def assign(self, owner: Hashable) -> None:
        """Serve this owner from now on. Another owner's connections are closed."""
        if owner != self._owner:
            self.close()
        self._owner = owner

    def take(self, endpoint: Endpoint) -> Any:
        """Return the endpoint's connection, or None. A changed address, secret or allowance discards it."""
        opened_for, connection = self._idle.pop(endpoint.name, (None, None))
        if connection and opened_for != endpoint:
            connection.close()
            return None
        return connection

    def put(self, endpoint: Endpoint, connection: Closable) -> None:
        if earlier := self.take(endpoint):
            earlier.close()
        self._idle[endpoint.name] = endpoint, connection

    def close(self) -> None:
        """Close the idle connections. The pool can still be used."""
        while self._idle:
            _, (_, connection) = self._idle.popitem()
            connection.close()
