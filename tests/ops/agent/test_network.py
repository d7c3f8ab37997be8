"""An agent in a customer's network, which lets nothing in, and lets out only HTTPS to the portal."""

import ssl
from contextlib import closing
from ipaddress import ip_network
from pathlib import Path

import httpx
import pytest

from apps.execution.worker import rpc_previews
from apps.permissions.members import command_line_member
from apps.workflows.connections import add_connection
from benchmarks.soak.site import query
from tests.support import stack
from tests.support.cast import apply
from tests.support.certificates import make_certificates
from tests.support.network import PORTAL_HOST
from tests.support.processes import start_agent_process
from tests.support.programs import is_listening
from tests.support.remote_agent import AGENT
from tests.support.running import run_now, start, wait_until_ended
from tests.support.web import serve_pages

ORDERS = "CREATE TABLE orders AS SELECT id, md5(id::text) AS note FROM generate_series(1, 5000) id"
LOAD = """
    name: {0}
    agent: {1}
    steps:
      - id: load
        copy:
          from: {{connection: {0}, table: orders}}
          to: {{connection: {0}, table: orders_copy, mode: append}}
"""
LISTENING = "0A"


@pytest.fixture
def https_port(live_server, settings, tmp_path):
    """The port of a proxy that ends TLS in front of the portal, with a certificate from tmp_path/ca.pem."""
    settings.TOWPATH_TRUSTED_PROXIES = [ip_network("127.0.0.1")]
    make_certificates(tmp_path, f"DNS:{PORTAL_HOST}")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    # The portal takes the caller for another machine, whose plain HTTP it would refuse.
    forwarded = {"X-Forwarded-Proto": "https", "X-Forwarded-For": "203.0.113.9"}
    with (
        httpx.Client(base_url=live_server.url, headers=forwarded, trust_env=False, timeout=60) as portal,
        serve_pages(tls) as proxy,
    ):

        def pass_on(query):
            call = proxy.current
            headers = {name: call.headers[name] for name in ("Authorization", "Content-Type")}
            reply = portal.post(call.path, content=call.text, headers=headers)
            return reply.text, reply.status_code, {}

        proxy.answer = pass_on
        yield proxy.server_port


def list_reachable_ports(pid):
    """Return every TCP port that the process could connect to, given that no route leaves its loopback."""
    network = Path(f"/proc/{pid}/net")
    assert network.joinpath("route").read_text().splitlines()[1:] == []
    rows = [line.split() for table in network.glob("tcp*") for line in table.read_text().splitlines()]
    return {int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == LISTENING}


def test_the_portal_cannot_reach_a_database_and_loads_it_through_an_agent(
    private_network, private_postgres, live_server, https_port, agent_token, acme, tmp_path
):
    member, url = command_line_member(acme), private_postgres.create_database()
    query(url, ORDERS)
    add_connection(member=member, name="direct", url=private_postgres.name_inside(url, "127.0.0.1"))
    assert "Connection refused" in run_now(apply(acme, LOAD.format("direct", "default"))).error

    shop = add_connection(member=member, name="shop", url=private_postgres.name_inside(url), agent=AGENT)
    private_network.let_out(https_port)
    home, portal = tmp_path / "agent", f"https://{PORTAL_HOST}:{https_port}"
    inside = private_network.wrap([], cwd=home)[0]
    arguments = "--ca-file", tmp_path / "ca.pem"
    with closing(start_agent_process(portal, agent_token, home, *arguments, prefix=inside)) as agent:
        agent.wait_until_ready()
        run = wait_until_ended(start(apply(acme, LOAD.format("shop", AGENT))))
        shown = rpc_previews.preview(member=member, connection=shop, source={"table": "orders_copy"})
        assert list_reachable_ports(agent.popen.pid) == {private_postgres.port, https_port}

    assert run.status == "success", run.error
    assert query(url, "TABLE orders_copy ORDER BY id") == query(url, "TABLE orders ORDER BY id")
    assert shown["rows"]
    # The embedded stack's database and broker have no port.
    servers = [stack.postgres, stack.redis] if stack.PRODUCTION else []
    for port in (live_server.thread.port, *(server.port for server in servers)):
        assert is_listening(port)
        assert not private_network.is_listening(port)
