"""Real PostgreSQL, PgBouncer and Redis servers on loopback, started when a test first asks for one.

PYTEST_DONT_REWRITE: the test settings import this before pytest could rewrite it.
"""

import itertools
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest

from tests.support.programs import find_program, free_port, is_listening
from tests.support.waiting import wait_for
from tests.support.web import make_certificate


class Postgres:
    """A server whose address is known before it starts. Its one role is a superuser."""

    def __init__(self, max_connections=100, **settings):
        self.settings = settings
        self.port, self.max_connections = free_port(), max_connections
        self.password = secrets.token_hex(8)
        self._numbers = itertools.count(1)

    def url(self, database):
        return f"postgresql://tester:{self.password}@127.0.0.1:{self.port}/{database}"

    def create_database(self):
        name = f"test_{next(self._numbers)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def drop_database(self, url):
        """Its replication slots go with it, but not while a session is using one."""
        name = url.rpartition("/")[2]
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            evict = "SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots"
            evict += f" WHERE database = '{name}' AND active"
            wait_for(lambda: not connection.execute(evict).fetchall(), what="the slots to be free")
            connection.execute(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")

    @contextmanager
    def running(self):
        # Debian keeps the server's programs off the PATH.
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        initdb, postgres = (find_program(name, also_in=debian) for name in ("initdb", "postgres"))
        with tempfile.TemporaryDirectory(prefix="towpath-postgres-") as folder:
            options = self._options = _leave_root(folder)
            self.folder, self._programs = Path(folder), Path(postgres).parent
            Path(folder, "password").write_text(self.password)
            Path(folder, "password").chmod(0o644)
            create = "-D data -U tester --pwfile password -A scram-sha-256 -E UTF8 --no-locale --no-sync"
            subprocess.run([initdb, *create.split()], check=True, stdout=subprocess.DEVNULL, **options)
            serve = f"-D data -h 127.0.0.1 -p {self.port} -c unix_socket_directories= -c fsync=off"
            serve += f" -c max_connections={self.max_connections} -c wal_level=logical"
            # Reading the log waits for it to be flushed.
            serve += " -c max_replication_slots=50 -c wal_writer_delay=10ms"
            serve += "".join(f" -c {name}={value}" for name, value in self.settings.items())
            self.process = self._make_process([postgres, *serve.split()], **options)
            with self.process:
                yield self

    def _make_process(self, command, **options):
        return ServerProcess(command, self._answers, signal.SIGQUIT, **options)

    def run_program(self, name, *arguments):
        """Run one of PostgreSQL's programs, or of the system's, in the folder that holds `data`."""
        command = [find_program(name, also_in=[self._programs]), *arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **self._options)

    def _answers(self):
        try:
            psycopg.connect(self.url("postgres")).close()
        except psycopg.OperationalError:
            return False
        return True


class PgBouncer:
    """A pooler in transaction mode, for every database and role of a server.

    With `forgets`, no session state outlives a transaction, as when each gets another server connection.
    """

    def __init__(self, postgres, *, pool_size, forgets):
        self.postgres, self.pool_size, self.forgets = postgres, pool_size, forgets
        self.port = free_port()

    def route(self, url):
        return url.replace(f":{self.postgres.port}/", f":{self.port}/")

    @contextmanager
    def running(self):
        program = find_program("pgbouncer", also_in=["/usr/sbin"])
        with tempfile.TemporaryDirectory(prefix="towpath-pgbouncer-") as folder:
            Path(folder, "users").write_text(f'"tester" "{self.postgres.password}"\n')
            Path(folder, "pgbouncer.ini").write_text(
                f"[databases]\n* = host=127.0.0.1 port={self.postgres.port} auth_user=tester\n"
                f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
                "auth_type = scram-sha-256\nauth_file = users\npool_mode = transaction\n"
                f"default_pool_size = {self.pool_size}\nserver_reset_query_always = {self.forgets:d}\n"
            )
            options = _leave_root(folder)
            command = [program, "pgbouncer.ini"]
            with ServerProcess(command, lambda: is_listening(self.port), signal.SIGKILL, **options):
                yield self


def _leave_root(folder):
    """How to start a program in a folder. PostgreSQL and PgBouncer refuse to run as root."""
    if os.geteuid():
        return {"cwd": folder}
    shutil.chown(folder, "nobody")
    return {"cwd": folder, "user": "nobody"}


class Redis:
    """A server whose address is known before it starts. It keeps nothing on disk."""

    def __init__(self):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"

    @contextmanager
    def running(self):
        command = [
            find_program("redis-server"),
            "--bind",
            "127.0.0.1",
            "--port",
            str(self.port),
            "--save",
            "",
        ]
        self.process = ServerProcess(command, lambda: is_listening(self.port), signal.SIGKILL)
        with self.process:
            yield self


class ServerProcess:
    """Runs inside `with`, and may be stopped and started again there."""

    def __init__(self, command, is_ready, stop_signal, **options):
        self._command, self._is_ready, self._stop_signal = command, is_ready, stop_signal
        self._options = options

    def __enter__(self):
        self._log = tempfile.NamedTemporaryFile("a")
        self.start()

    def __exit__(self, *exception):
        self.stop()
        self._log.close()

    def start(self):
        name = self._command[0]
        self.popen = subprocess.Popen(self._command, stdout=self._log, stderr=self._log, **self._options)
        try:
            wait_for(lambda: self.popen.poll() is not None or self._is_ready(), timeout=120, what=name)
        except BaseException:
            self.stop()
            raise
        if self.popen.poll() is not None:
            pytest.fail(f"{name} did not start:\n{self.read_log()}")

    def read_log(self):
        """All that it has printed, across restarts."""
        return Path(self._log.name).read_text(errors="replace")

    def stop(self, number=None):
        self.popen.send_signal(number or self._stop_signal)
        self.popen.wait()


@pytest.fixture(scope="session")
def postgres_server():
    with Postgres().running() as server:
        yield server


@pytest.fixture(scope="session")
def pgbouncer(postgres_server):
    with PgBouncer(postgres_server, pool_size=20, forgets=True).running() as pooler:
        yield pooler


@pytest.fixture(scope="session")
def narrow_pgbouncer(postgres_server):
    """Each database has one server connection, so the next client finds whatever the last has left."""
    with PgBouncer(postgres_server, pool_size=1, forgets=False).running() as pooler:
        yield pooler


@pytest.fixture
def make_postgres_database(postgres_server):
    """A function that creates an empty database and returns its URL."""
    urls = []

    def make():
        urls.append(postgres_server.create_database())
        return urls[-1]

    yield make
    for url in urls:
        postgres_server.drop_database(url)


@pytest.fixture
def postgres_url(make_postgres_database):
    return make_postgres_database()


@pytest.fixture
def postgres_authority(postgres_url):
    """The server speaks TLS for one test, with this certificate."""
    with psycopg.connect(postgres_url, autocommit=True) as session:
        folder = Path(session.execute("SHOW data_directory").fetchone()[0])
        files = make_certificate(folder / "server")
        for file in files:
            os.chown(file, folder.stat().st_uid, -1)

        def switch(value):
            session.execute(f"ALTER SYSTEM SET ssl = {value}")
            session.execute("SELECT pg_reload_conf()")
            wait_for(lambda: session.execute("SHOW ssl").fetchone() == (value,))

        switch("on")
        yield files[0].read_text()
        switch("off")


@pytest.fixture
def redis_url():
    with Redis().running() as server:
        yield server.url
