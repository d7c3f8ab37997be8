"""How the agent's process starts, idles and ends."""

import os
import re
import signal
from pathlib import Path

import pytest

from apps.agents.models import AgentToken
from apps.agents.tokens import revoke_tokens
from apps.engine.worker import wire
from tests.support.cast import reload
from tests.support.remote_agent import list_steps
from tests.support.running import read_log, start, wait_until_ended
from tests.support.waiting import wait_for

pytestmark = pytest.mark.django_db(transaction=True)


def list_listening_sockets(pid):
    tables = "".join(Path(f"/proc/{pid}/net/{name}").read_text() for name in ("tcp", "tcp6"))
    listening = {f"socket:[{row[9]}]" for row in map(str.split, tables.splitlines()) if row[3] == "0A"}
    return listening & {os.path.realpath(one).rpartition("/")[2] for one in Path(f"/proc/{pid}/fd").iterdir()}


def test_it_needs_no_django_home_or_port_and_idles_in_little_memory(
    start_agent, pin, inbox, warehouse, tmp_path
):
    (inbox / "prices.csv").write_text("sku\nA\n")
    copy = "from: {connection: inbox, path: prices.csv}, to: {connection: warehouse, table: prices}"
    workflow = pin("prices", f"copy: {{{copy}}}")
    agent = start_agent(
        PYTHONPROFILEIMPORTTIME=1, patch="import apps.ops.agent.pool as p; p.IDLE_SECONDS = 0.2"
    )

    assert wait_until_ended(start(workflow)).status == "success"

    wait_for(lambda: not list_steps(agent))
    kilobytes = re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{agent.popen.pid}/status").read_text())[1]
    assert int(kilobytes) < 120_000_000 / 1024
    assert not list_listening_sockets(agent.popen.pid)
    assert agent.stop() == 0
    modules = set(re.findall(r"^import time:.*\| +([\w.]+)$", agent.output, flags=re.MULTILINE))
    assert "apps.engine.load.plan" in modules
    assert not modules & {"django", "celery", "kombu"}
    assert [path.name for path in (tmp_path / "agent").rglob("*")] == ["tmp"]


def test_sigterm_lets_a_step_finish_and_hands_back_one_that_does_not(start_agent, add_writer, depot, pin):
    depot.database.execute("SELECT pg_advisory_lock(8)")
    quick = pin("quick", "sql: {connection: depot, run: SELECT pg_advisory_xact_lock_shared(8)}")
    slow, quick = start(add_writer("slow")), start(quick)
    agent = start_agent(TOWPATH_SHUTDOWN_SECONDS=2)
    wait_for(lambda: len(depot.list_sessions("advisory")) == 2)

    agent.signal(signal.SIGTERM)
    depot.database.execute("SELECT pg_advisory_unlock(8)")

    assert agent.popen.wait(30) == 0
    assert (reload(quick).status, slow.nodes.get().status) == ("success", "queued")
    assert "handed back" in read_log(slow)
    assert (depot.list_writers(), depot.list_sessions("advisory"), agent.members()) == ([], [], {})


def test_it_waits_while_its_version_is_wrong_and_exits_once_its_token_is_revoked(
    start_agent, add_writer, depot, monkeypatch
):
    start(add_writer("never"))
    with monkeypatch.context() as upgraded:
        upgraded.setattr("apps.agents.poll.is_compatible", lambda version: False)
        upgraded.setattr("apps.agents.poll.HEARTBEAT_SECONDS", 0.1)
        agent = start_agent(wait=False)
        wait_for(lambda: f"Install {wire.get_version()}" in agent.output, timeout=60)
    depot.wait_for_session()

    revoke_tokens(tokens=AgentToken.objects.all())

    assert agent.popen.wait(30) == 3
    assert agent.output.count("gets no work") == 1
    assert re.search("Error: .*revoked", agent.output.splitlines()[-1])
    assert (depot.list_writers(), depot.list_sessions("advisory")) == ([], [])


def test_a_wrong_address_ends_it_with_the_reason(start_agent, live_server):
    agent = start_agent(url=f"{live_server.url}/static", wait=False)

    assert agent.popen.wait(60) == 1
    assert re.match("Error: .*it answers with status 404", agent.output.splitlines()[-1])
