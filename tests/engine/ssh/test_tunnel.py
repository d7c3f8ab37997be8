"""Steps whose connections go through a real OpenSSH server."""

import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from random import Random
from uuid import uuid4

import paramiko
import psycopg
import pytest

from apps.engine.connection_pool import ConnectionPool
from apps.engine.connectors import check_connection, connect, connect_database, connect_store
from apps.engine.definition.programs import CommandSpec
from apps.engine.definition.replicate import ReplicateSpec
from apps.engine.errors import CommitInDoubt, StepError, Stopped
from apps.engine.job import Job
from apps.engine.monitor import Monitor
from apps.engine.programs.catalog import load_programs
from apps.engine.replicate.tables import list_tables
from apps.engine.ssh import tunnel
from apps.engine.steps import command
from tests.support.bastion import Bastion, list_relays, read_command
from tests.support.cdc import LogMirror
from tests.support.network import VanishingRoute
from tests.support.programs import free_port
from tests.support.waiting import wait_for

SLEEPS = {"postgresql": "SELECT pg_sleep(600)", "mysql": "SELECT SLEEP(600)"}
LIST_SLEEPERS = {
    "postgresql": "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep' "
    "AND datname = current_database()",
    "mysql": "SELECT 1 FROM information_schema.processlist WHERE state = 'User sleep' AND db = database()",
}
BOTH = pytest.mark.parametrize("system", SLEEPS)


@pytest.fixture
def make_routed(make_store, steps, bastion):
    def make(name, system):
        store = make_store(name, system)
        steps.endpoints[name] = store.endpoint = bastion.route(store.endpoint)
        return store

    return make


@pytest.fixture
def background(bastion):
    with ThreadPoolExecutor() as pool:
        yield pool.submit
        bastion.cut()


@pytest.fixture
def echo():
    """The URL of a server that sends back what it gets."""

    def serve(client):
        with client, suppress(OSError):
            while chunk := client.recv(2**16):
                client.sendall(chunk)

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=serve, args=[listener.accept()[0]], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"postgresql://etl@127.0.0.1:{listener.getsockname()[1]}/echo"
        listener.shutdown(socket.SHUT_RDWR)


def explain(endpoint):
    with pytest.raises(StepError) as raised:
        check_connection(endpoint)
    return raised.value


def test_bytes_arrive_whole_in_both_directions_while_another_connection_is_blocked(
    bastion, echo, background, monkeypatch
):
    monkeypatch.setattr(tunnel, "IDLE_SECONDS", 0)
    endpoint, content = bastion.route(echo), Random(1).randbytes(24 * 2**20)
    logins = bastion.logins
    with tunnel.open_socket(endpoint) as blocked, tunnel.open_socket(endpoint) as busy:
        blocked.settimeout(0.3)
        with pytest.raises(TimeoutError):  # It reads nothing, so every buffer on the way fills.
            while True:
                blocked.send(content[: 2**20])
        sending = background(busy.sendall, content)
        with busy.makefile("rb") as received:
            is_whole = received.read(len(content)) == content
        assert is_whole
        sending.result()
        assert bastion.logins == logins + 1

    wait_for(lambda: not bastion.list_sessions() and not list_relays(), what="the tunnel to close")


def test_rows_go_between_databases_behind_a_bastion(steps, make_routed):
    shop, warehouse = make_routed("shop", "postgresql"), make_routed("warehouse", "mysql")
    shop.run(
        "CREATE TABLE t AS SELECT n AS id, repeat(md5(n::text), 100) AS note FROM generate_series(1, 3000) n"
    )

    steps.copy(shop, warehouse, table="t")
    steps.copy(warehouse, shop, table="t", to="back")

    assert shop.rows("SELECT count(*), count(t.id) FROM back LEFT JOIN t USING (id, note)") == [(3000, 3000)]


@BOTH
def test_a_log_is_followed_and_stop_ends_a_statement_with_one_login(
    steps, make_routed, sqlite, bastion, background, system
):
    shop, logins = make_routed("shop", system), bastion.logins
    shop.run("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (2)")
    mirror = LogMirror(steps, shop, sqlite, {"tables": ["t"]})
    with tunnel.open_tunnel(shop.endpoint):
        mirror.run()
        shop.run("INSERT INTO t VALUES (3); DELETE FROM t WHERE id = 1")
        assert (mirror.run(), mirror.compared) == ({"t": (1, 0, 1)}, {})

        running = background(steps.sql, shop, f"DELETE FROM t; {SLEEPS[system]}")
        wait_for(lambda: shop.rows(LIST_SLEEPERS[system]))
        steps.job.monitor.stop()
        with pytest.raises(Stopped):
            running.result(30)
    assert not shop.rows(LIST_SLEEPERS[system])
    assert shop.rows("SELECT count(*) FROM t") == [(2,)]
    assert bastion.logins == logins + 1


@pytest.mark.parametrize(
    ("system", "fault", "cause"),
    [("postgresql", "cut", "closed the tunnel"), ("mysql", "freeze", "has stopped answering")],
)
def test_a_lost_tunnel_fails_the_step_and_frees_its_locks(
    steps, make_routed, bastion, background, monkeypatch, system, fault, cause
):
    monkeypatch.setattr(tunnel, "SILENT_SECONDS", 3)
    shop = make_routed("shop", system)
    shop.run("CREATE TABLE t (id int)")
    running = background(steps.sql, shop, f"INSERT INTO t VALUES (1); {SLEEPS[system]}")
    wait_for(lambda: shop.rows(LIST_SLEEPERS[system]))

    getattr(bastion, fault)()

    with pytest.raises(StepError, match=f"The bastion 127.0.0.1 of connection shop {cause}") as raised:
        running.result(30)
    assert (raised.value.code, raised.value.transient) == ("bastion_failed", True)
    # The server had not noticed, so its session was ended through another tunnel.
    wait_for(lambda: not shop.rows(LIST_SLEEPERS[system]))
    steps.sql(shop, "INSERT INTO t VALUES (2)")
    assert shop.rows("SELECT * FROM t") == [(2,)]


@BOTH
def test_a_quiet_server_is_waited_for_and_one_that_vanishes_is_not(
    steps, make_routed, background, monkeypatch, system
):
    for name, seconds in (("SILENT_SECONDS", 15), ("QUIET_SECONDS", 0.5), ("POLL_SECONDS", 0.05)):
        monkeypatch.setattr(tunnel, name, seconds)
    shop = make_routed("shop", system)
    direct = replace(shop.endpoint, options={})
    with VanishingRoute(direct.port) as route:
        options = shop.endpoint.options | {"connect_timeout": "3"}
        steps.endpoints["shop"] = shop.endpoint = replace(shop.endpoint, port=route.port, options=options)
        running = background(steps.sql, shop, SLEEPS[system])
        wait_for(lambda: shop.rows(LIST_SLEEPERS[system]))
        connections = route.connections
        wait_for(lambda: route.connections >= connections + 2, what="two probes")
        assert not running.done()

        route.vanish()

        with pytest.raises(StepError, match="works, but has lost touch with") as raised:
            running.result(30)
    assert raised.value.transient
    with connect_database(direct) as database:
        database.end_session(f"towpath {steps.job.claim}")


def test_a_bastion_past_its_max_startups_is_tried_again(sftp_server, postgres_url, background):
    def take_the_only_place():
        client = socket.create_connection(("127.0.0.1", busy.port))
        return client if client.recv(4) == b"SSH-" else client.close()

    with Bastion(sftp_server, "MaxStartups 1", "LogLevel VERBOSE").running() as busy:
        with wait_for(take_the_only_place):
            dropped = busy.process.read_log().count("drop connection")
            checking = background(check_connection, busy.route(postgres_url))
            wait_for(lambda: busy.process.read_log().count("drop connection") > dropped)
        assert "PostgreSQL" in checking.result(30)


def test_a_tunnel_that_is_opened_ahead_signs_in_once(bastion, sftp_server, postgres_url):
    shop, logins = bastion.route(postgres_url), bastion.logins
    with tunnel.open_ahead(shop):
        wait_for(lambda: bastion.logins > logins)
        assert check_connection(shop)
    assert bastion.logins == logins + 1

    def count_refusals():
        return bastion.process.read_log().count("Connection closed by authenticating user")

    wrong, refusals = bastion.route(shop, via_private_key=sftp_server.read("host")), count_refusals()
    with tunnel.open_ahead(wrong):
        wait_for(lambda: count_refusals() > refusals)
        assert explain(wrong).code == "login_failed"
    assert count_refusals() == refusals + 1


@BOTH
def test_one_server_id_behind_two_bastions_is_two_servers(steps, make_routed, bastion, system):
    """Servers that were cloned from one image have one id, as one server has under two bastions' names."""
    shop = make_routed("shop", system)
    shop.run("CREATE TABLE t (id int PRIMARY KEY)")
    clone = bastion.route(shop.endpoint, via=bastion.url.replace("127.0.0.1", "localhost"))
    spec = ReplicateSpec.model_validate({"from": {"connection": "shop"}, "to": {"connection": "clone"}})
    steps.endpoints["clone"] = clone
    with connect_database(shop.endpoint) as one, connect_database(clone) as other:
        assert one.identify("t").digest != other.identify("t").digest
        assert one.identify("t").lock_key != other.identify("t").lock_key
    # This one is no clone, and must not be overwritten with itself.
    with pytest.raises(StepError, match="one database"):
        list_tables(spec, Job(steps.endpoints, uuid4()), [])


def test_a_tunnel_that_is_cut_during_the_commit_leaves_the_ledger_to_tell(
    steps, make_routed, bastion, background
):
    warehouse = make_routed("warehouse", "postgresql")
    # Only a commit materialises a held cursor.
    warehouse.run("CREATE TABLE t (id int)")
    sql = "INSERT INTO t VALUES (1); DECLARE late CURSOR WITH HOLD FOR SELECT pg_advisory_xact_lock(7)::text"
    with psycopg.connect(warehouse.url) as gate:
        gate.execute("SELECT pg_advisory_xact_lock(7)")
        running = background(steps.sql, warehouse, sql)
        wait_for(
            lambda: warehouse.rows(
                "SELECT 1 FROM pg_stat_activity WHERE query = 'COMMIT' AND wait_event = 'advisory'"
            )
        )
        bastion.cut()
        with pytest.raises(CommitInDoubt, match="closed the tunnel"):
            running.result(30)

    with connect(warehouse.endpoint) as database:
        assert database.open_ledger().settle(steps.job.claim)[0] == "fenced"
    assert not warehouse.rows("SELECT * FROM t")


def test_a_pooled_connection_keeps_its_tunnel_and_outlives_a_cut_one(make_routed, bastion, monkeypatch):
    monkeypatch.setattr(tunnel, "IDLE_SECONDS", 0)
    monkeypatch.setattr(tunnel, "POLL_SECONDS", 0.01)
    shop, monitor = make_routed("shop", "postgresql"), Monitor()

    def find_session():
        with connect(shop.endpoint, monitor) as database:
            return database.query("SELECT pg_backend_pid(), pg_sleep(0.1)")

    with closing(ConnectionPool()) as monitor.pool:
        first = find_session()
        assert find_session() == first
        bastion.cut()
        wait_for(lambda: not list_relays())
        assert find_session() != first
    wait_for(lambda: not list_relays())


def test_errors_name_the_hop_that_failed(bastion, sftp_server, postgres_url, mysql_server):
    shop, closed = bastion.route(postgres_url), free_port()
    keys, via = sftp_server, f"ssh://{sftp_server.user}@127.0.0.1"
    mistakes = {
        "bastion .* could not be reached: Connection refused": bastion.route(shop, via=f"{via}:{closed}"),
        "bastion .* no SSH server answered": bastion.route(shop, via=f"{via}:{mysql_server.port}"),
        "bastion .* has no host key.* SHA256:": bastion.route(shop, via_host_key=""),
        "host key of the bastion .* not the pinned": bastion.route(shop, via_host_key=keys.read("plain.pub")),
        "bastion .* refused the login": bastion.route(shop, via_private_key=keys.read("host")),
        f"bastion .* works, but could not reach port {closed} .*refused": replace(shop, port=closed),
        "password authentication failed.* The bastion works": replace(
            shop, secrets=shop.secrets | {"password": "wrong"}
        ),
    }
    for cause, endpoint in mistakes.items():
        with pytest.raises(StepError, match=cause):
            check_connection(endpoint)
    with Bastion(keys, "AllowTcpForwarding no").running() as strict:
        refusal = explain(strict.route(postgres_url))
    assert ("AllowTcpForwarding" in refusal.message, refusal.transient) == (True, False)


def test_sftp_goes_through_with_a_passphrase_and_the_fingerprint_of_a_second_host_key(bastion, sftp_server):
    folder, direct = sftp_server.make_folder("drop")
    # The server's own key counts under any name, beside an old one that has this name.
    old = f"[127.0.0.1]:{sftp_server.port} {sftp_server.read('plain.pub')}"
    direct.options["host_key"] = f"{old}next.example {sftp_server.read('host.pub')}"
    content = Random(2).randbytes(10 * 2**20)
    (folder / "big").write_bytes(content)
    fingerprint = paramiko.PKey.from_path(sftp_server.home / "host_ecdsa").fingerprint
    parts = {"via_private_key": sftp_server.read("locked"), "via_passphrase": "open sesame"}

    with (
        connect_store(bastion.route(direct, via_host_key=fingerprint, **parts)) as store,
        store.open("big") as file,
    ):
        start = file.read(2**20)
        bastion.cut()
        is_whole = start + file.read() == content
        assert is_whole
        with connect_store(direct) as other:
            assert store.identify("big").key != other.identify("big").key


def test_a_bastion_may_take_a_password(bastion, postgres_url):
    """OpenSSH checks passwords only against the machine's accounts, so the library's own server stands in."""
    key = paramiko.ECDSAKey.generate()

    class Server(paramiko.ServerInterface):
        def check_auth_password(self, username, password):
            return paramiko.AUTH_SUCCESSFUL if password == "right " else paramiko.AUTH_FAILED

    def serve():
        transport = paramiko.Transport(listener.accept()[0])
        transport.add_server_key(key)
        transport.start_server(threading.Event(), Server())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        parts = {"via": f"ssh://etl@127.0.0.1:{listener.getsockname()[1]}", "via_host_key": key.fingerprint}
        for password, cause in (("wrong", "refused the login"), ("right ", "may not forward")):
            threading.Thread(target=serve, daemon=True).start()
            endpoint = bastion.route(postgres_url, via_private_key="", via_password=password, **parts)
            assert cause in explain(endpoint).message


@pytest.mark.parametrize("scheme", ["postgresql", "sqlalchemy+postgresql+psycopg", "mysql"])
def test_a_certificate_is_verified_by_the_real_name(request, bastion, monkeypatch, tmp_path, scheme):
    """It is for 127.0.0.1, which is neither `localhost` nor the tunnel's address."""
    if scheme == "mysql":
        url, authority = (
            request.getfixturevalue("make_mysql_database")(),
            request.getfixturevalue("mysql_server").certificate,
        )
    else:
        url, authority = (
            request.getfixturevalue("postgres_url"),
            request.getfixturevalue("postgres_authority"),
        )
    endpoint = bastion.route(f"{scheme}://{url.partition('://')[2]}?sslmode=verify-full")
    if scheme.startswith("sqlalchemy"):
        (tmp_path / "ca.pem").write_text(authority)
        monkeypatch.setenv("PGSSLROOTCERT", str(tmp_path / "ca.pem"))
    else:
        endpoint.options["ca_certificate"] = authority

    assert endpoint.database in check_connection(endpoint)
    refusal = explain(replace(endpoint, host="localhost")).message
    assert "certificate" in refusal
    assert "localhost" in refusal


PROGRAM = """
import os, pathlib, subprocess, sys, time
assert not any("VIA" in name or "PRIVATE KEY" in value for name, value in os.environ.items())
# Its own child connects, as that of a script would.
client = "import psycopg; psycopg.connect(autocommit=True).execute('CREATE TABLE t ()')"
subprocess.run([sys.executable, "-c", client], check=True)
print(os.environ["TOWPATH_CONNECTION_HOST"], os.environ["TOWPATH_CONNECTION_PORT"])
while not pathlib.Path("go").exists():
    time.sleep(0.02)
sys.exit(3)
"""
# The byte with which PostgreSQL answers a request for TLS, or nothing.
KNOCK = """
import socket, sys
with socket.create_connection((sys.argv[1], int(sys.argv[2]))) as door:
    try:
        door.sendall(bytes.fromhex("0000000804d2162f"))
        print(door.recv(1).decode(), end="")
    except ConnectionError:
        pass
"""


def knock(address, port):
    return subprocess.check_output([sys.executable, "-IS", "-c", KNOCK, address, str(port)], text=True)


def test_a_program_gets_a_tunnel_that_no_other_process_can_use(
    steps, make_routed, bastion, background, tmp_path
):
    shop = make_routed("shop", "postgresql")
    (tmp_path / "job.py").write_text(PROGRAM)
    (site := tmp_path / "programs.toml").write_text(
        f'[commands.job]\nrun = ["{sys.executable}", "job.py"]\nfolder = "{tmp_path}"'
    )
    running = background(
        steps.do, command, CommandSpec(name="job", connection="shop"), programs=load_programs(site)
    )
    try:
        address, port = wait_for(lambda: steps.log).split()
        assert shop.has_table("t")
        assert knock("127.0.0.1", shop.endpoint.port)
        assert not knock(address, port)
        with tunnel.open_tunnel(shop.endpoint) as workers:
            assert not knock(workers.address, workers.port)
            # Another tenant's step may run in this very process.
            other = replace(shop.endpoint, host=workers.address, port=workers.port, options={})
            assert explain(other).code == "address_refused"
        bastion.cut()
        wait_for(lambda: not list_relays())
    finally:
        (tmp_path / "go").touch()

    with pytest.raises(StepError, match=r"closed the tunnel.* exit code 3"):
        running.result(30)


WORKER = """
import sys
from apps.engine.endpoints import Access, Endpoint
from apps.engine.ssh.tunnel import open_socket
port, via, host_key, key = sys.argv[1:]
parts = {"options": {"via": via, "via_host_key": host_key}, "secrets": {"via_private_key": key}}
shop = Endpoint("shop", "postgresql", "127.0.0.1", int(port), access=Access(trusted=True), **parts)
opened = open_socket(shop)
print(flush=True)
sys.stdin.read()
"""


def test_no_tunnel_outlives_a_killed_worker(bastion, echo):
    arguments = [str(bastion.route(echo).port), *bastion.parts.values()]
    with subprocess.Popen(
        [sys.executable, "-c", WORKER, *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as worker:
        worker.stdout.readline()
        [relay] = list_relays(worker.pid)
        assert bastion.list_sessions()
        os.kill(worker.pid, signal.SIGKILL)

    wait_for(lambda: not read_command(relay) and not bastion.list_sessions())
