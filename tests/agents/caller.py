"""A remote agent that a test drives call by call, through the test client."""

import io
from uuid import uuid4

import pytest
from click.testing import CliRunner
from django.test import Client

from apps.agents.tokens import create_token
from apps.engine.worker import wire
from apps.engine.worker.endings import Ended, Ending
from apps.engine.worker.orders import Order
from apps.engine.worker.portal import Portal
from apps.ops.cli import main
from apps.workflows.agents import save_agent
from tests.support.cast import apply

METHODS = wire.list_methods(Portal)


class Unreadable(io.RawIOBase):
    def read(self, size=-1):
        pytest.fail("The body was read.")


class Caller:
    """One process of an agent. A call that is refused raises `wire.Failure`."""

    def __init__(self, name, *tenants):
        self.agent = save_agent(name=name, tenants=tenants or None)
        self.token, self.text = create_token(agent=self.agent)
        self.client = Client(headers={"Authorization": f"Bearer {self.text}"})
        self.facts = {"process": uuid4(), "version": wire.get_version(), "host": "depot-1", "pid": 7}

    def post(self, path, body=b"{}", **meta):
        response = self.client.post(wire.ROOT + path, body, "application/json", **meta)
        if response.status_code != 200:
            failure = wire.decode(wire.Failure, response.content)
            assert response.status_code == wire.STATUSES[failure.code]
            raise failure
        return response.getvalue()

    def describe(self, **facts):
        slots = {"concurrency": 4, "free_slots": 4, "free_request_slots": 4}
        return wire.encode(wire.Poll, wire.Poll(**{**self.facts, **slots, **facts}))

    def poll(self, **facts):
        return wire.decode(wire.Work, self.post(wire.POLL, self.describe(**facts)))

    def claim(self):
        (claim,) = self.poll(free_slots=1).claims
        return claim

    def fetch_order(self, claim):
        return wire.decode(Order, self.post(claim.path + wire.ORDER))

    def call(self, claim, name, *arguments):
        method = METHODS[name]
        reply = self.post(claim.path + wire.CALLS + name, method.encode_arguments(*arguments))
        return reply if method.returns_file else wire.decode(method.result, reply)

    def end(self, claim, how=Ended.FINISHED, **facts):
        self.post(claim.path + wire.ENDING, wire.encode(Ending, Ending(how, **facts)))


def refusal(call, *arguments, **options):
    with pytest.raises(wire.Failure) as caught:
        call(*arguments, **options)
    return caught.value


def towpath(line, expect=0):
    result = CliRunner().invoke(main, line, catch_exceptions=False)
    assert result.exit_code == expect, result.output
    return result.output


def pin(tenant, agent="depot", name="tidy", steps=1, keys=""):
    """Add a workflow whose steps can all run at once. It needs the connection `warehouse`."""
    listed = [f"{{id: s{n}, needs: [], sql: {{connection: warehouse, run: SELECT 1}}}}" for n in range(steps)]
    return apply(tenant, f"name: {name}\nagent: {agent}\n{keys}\nsteps: [{', '.join(listed)}]")
