"""Running a remote agent's nodes in the test's own process, with each call and answer sent as JSON."""

import io
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import pytest
from django.conf import settings

from apps.engine.connection_pool import ConnectionPool
from apps.engine.worker import wire
from apps.engine.worker.endings import Ended, Ending
from apps.engine.worker.host import Host
from apps.engine.worker.orders import Order
from apps.engine.worker.portal import ClaimLost, Portal
from apps.engine.worker.run import run_order
from apps.execution.worker.checks import check_ending
from apps.execution.worker.dispatch import claim_node
from apps.execution.worker.execute import begin, record_ending, work_in_portal
from apps.execution.worker.node_portal import NodePortal
from apps.nodes.models import Node
from apps.workflows.agents import save_agent
from apps.workflows.models import Agent
from tests.support.running import close_connection

METHODS = wire.list_methods(Portal)


def add_remote_agent(name, *tenants):
    Agent.objects.filter(pk=save_agent(name=name, tenants=tenants).pk).update(is_remote=True)


def open_portal(node):
    """Return the portal as a request from an agent finds it, with nothing left from an earlier one."""
    return NodePortal(Node.objects.get(pk=node.pk), is_remote=True)


def send(kind, value):
    return wire.decode(kind, wire.encode(kind, value))


class Download(io.BytesIO):
    def seekable(self):
        return False


def make_json_portal(node, called=None):
    """Each call is made twice, as if the first reply had been lost. `called` collects the methods' names."""

    def call(method, *arguments):
        for _ in range(2):
            given = method.decode_arguments(method.encode_arguments(*arguments))
            result = getattr(open_portal(node), method.name)(**given)
            if method.returns_file:
                with result:
                    result = Download(result.read())
        if called is not None:
            called.add(method.name)
        return result if method.returns_file else send(method.result, result)

    return SimpleNamespace(**{name: partial(call, method) for name, method in METHODS.items()})


def assert_kept_whole(node, ending):
    """The portal's checks leave out the keys that they do not know, and so must know all of the engine's."""

    def list_keys(value):
        if isinstance(value, dict):
            return {key: list_keys(one) for key, one in value.items()}
        return [*map(list_keys, value)] if isinstance(value, list) else None

    checked = check_ending(node, ending)
    assert checked.listing == ending.listing
    assert list_keys(checked.result.outputs) == list_keys(ending.result.outputs)


def work_remotely(node, *, pool=None, called=None):
    if work_in_portal(node) or not (order := begin(open_portal(node))):
        return
    host = Host(programs=settings.TOWPATH_PROGRAMS, pool=pool, close_thread=close_connection)
    ending = run_order(send(Order, order), make_json_portal(node, called), host)
    if ending.how is not Ended.UNCLAIMED:
        portal = open_portal(node)
        assert_kept_whole(portal.node, send(Ending, ending))
        record_ending(portal, send(Ending, ending))
        with pytest.raises(ClaimLost):
            record_ending(portal, send(Ending, ending))


def work_off_remotely(agent="depot"):
    """Work until nothing is ready, and return the names of the portal's methods that were called."""
    called = set()
    with closing(ConnectionPool()) as pool:
        while node := claim_node(agent):
            work_remotely(node, pool=pool, called=called)
    return called
