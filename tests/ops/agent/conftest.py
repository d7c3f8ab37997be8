from datetime import timedelta

import pytest
from django.utils import timezone

from apps.connections.models import Connection
from apps.execution.worker.recovery import sweep_leases
from apps.nodes.models import Node
from tests.faults.proxy import Proxy
from tests.support.cast import apply
from tests.support.depot import GATE
from tests.support.remote_agent import AGENT


@pytest.fixture
def relay(live_server):
    """The way to the portal, which a test can cut."""
    with Proxy(live_server.url.replace("localhost", "127.0.0.1")) as proxy:
        yield proxy


@pytest.fixture
def pin(acme, agent_token):
    """Apply a workflow of one step that runs on the agent, as all of acme's connections then do."""

    def pin(name, step, top=""):
        Connection.objects.filter(tenant=acme).exclude(scheme="uploads").update(agent=AGENT)
        return apply(acme, f"name: {name}\nagent: {AGENT}\n{top}\nsteps:\n  - {{id: one, {step}}}\n")

    return pin


@pytest.fixture
def add_writer(depot, pin):
    """Like `Depot.add_writer`, on the agent."""

    def add(name, *, then=GATE):
        run = f"INSERT INTO orders (writer) VALUES ('{name}'); {then}"
        return pin(name, f'sql: {{connection: depot, writes: [orders], run: "{run}"}}')

    return add


@pytest.fixture
def expire_leases():
    """Do what the scheduler does once the leases of running nodes have run out."""

    def expire():
        Node.objects.exclude(lease_until=None).update(lease_until=timezone.now() - timedelta(seconds=1))
        sweep_leases()

    return expire
