"""A real remote agent, which reaches the test's portal only through its web server."""

import sys
from contextlib import ExitStack

import pytest

from apps.agents.tokens import create_token
from apps.workflows.agents import save_agent
from tests.support.processes import start_agent_process

AGENT = "on-site"


@pytest.fixture
def agent_token(transactional_db, acme):
    """The token of the remote agent `on-site`, which acme may use."""
    return create_token(agent=save_agent(name=AGENT, tenants=[acme]))[1]


@pytest.fixture
def start_agent(live_server, agent_token, tmp_path):
    """`start_agent("--concurrency", 1, TOWPATH_LOG_LEVEL="INFO")` returns a Process that is ready."""
    with ExitStack() as started:

        def start(*arguments, url=live_server.url, wait=True, patch="", **env):
            """`patch` is Python that runs first in the agent's process."""
            code = f"{patch}\nimport sys, apps.ops.cli\napps.ops.cli.main(sys.argv[2:])"
            prefix = (sys.executable, "-c", code) if patch else ()
            process = start_agent_process(
                url, agent_token, tmp_path / "agent", *arguments, prefix=prefix, **env
            )
            started.callback(process.close)
            return process.wait_until_ready() if wait else process

        yield start


def list_steps(agent):
    """The ids of the processes that an agent has forked."""
    return [pid for pid in agent.members() if pid != agent.popen.pid]
