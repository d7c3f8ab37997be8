"""Keep a remote agent to the tables that its step's connections can lead to.

Locks and records of loads join tenants by a table's key, and the agent says what that is. A key that it
cannot have found gets the agent's name in front, as its own paths have, and so meets nobody else's.
"""

import re
from collections.abc import Iterable
from dataclasses import replace

from apps.connections.models import Connection
from apps.engine.catalogue import get_kind
from apps.engine.endpoints import Endpoint
from apps.engine.job import Table
from apps.execution.worker.orders import list_connections
from apps.nodes.models import Node


class AgentKeys:
    def __init__(self, node: Node) -> None:
        connections = Connection.objects.filter(tenant=node.tenant_id, name__in=list_connections(node))
        self.endpoints = [replace(one.address, agent=node.agent) for one in connections]
        self.prefix = f"{node.agent}@"

    def is_shared(self, key: str) -> bool:
        """Return whether the key may mean the same table to other agents and to workers."""
        return any(one.qualify(key) == key and _may_lead_to(one, key) for one in self.endpoints)

    def confine(self, tables: Iterable[Table]) -> list[Table]:
        return [
            replace(one, key=self._confine(one.key), identity=self._confine(one.identity)) for one in tables
        ]

    def _confine(self, key: str) -> str:
        return key if not key or key.startswith(self.prefix) or self.is_shared(key) else self.prefix + key


def _may_lead_to(endpoint: Endpoint, key: str) -> bool:
    if (kind := get_kind(endpoint.scheme)) and kind.category == "files":
        # An Amazon bucket's keys have no host.
        places = endpoint.host.lower(), endpoint.database.strip("/").partition("/")[0]
        starts = tuple(f"{endpoint.scheme}://{place}{end}" for place in places if place for end in ":/")
        return f"{key}/".startswith(starts)
    # The rest is the server's own id, which the portal cannot know, and only its users can.
    system = re.match(r"(\w+):", key)
    return bool(kind and system and kind.category == "database" and get_kind(system[1]) in (None, kind))
