"""Real PostgreSQL and Redis servers on loopback, started when a test first asks for one.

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


class Postgres:
    """A server whose address is known before it starts. Its one role is a superuser."""

    def __init__(self):
        self.port = free_port()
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
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"DROP DATABASE IF EXISTS {url.rpartition('/')[2]} WITH (FORCE)")

    @contextmanager
    def running(self):
        # Debian keeps the server's programs off the PATH.
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        initdb, postgres = (find_program(name, also_in=debian) for name in ("initdb", "postgres"))
        with tempfile.TemporaryDirectory(prefix="towpath-postgres-") as folder:
            options = {"cwd": folder}
            if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
                shutil.chown(folder, "nobody")
                options["user"] = "nobody"
            Path(folder, "password").write_text(self.password)
            Path(folder, "password").chmod(0o644)
            create = "-D data -U tester --pwfile password -A scram-sha-256 -E UTF8 --no-locale --no-sync"
            subprocess.run([initdb, *create.split()], check=True, stdout=subprocess.DEVNULL, **options)
            serve = f"-D data -h 127.0.0.1 -p {self.port} -c unix_socket_directories= -c fsync=off"
            self.process = ServerProcess([postgres, *serve.split()], self._answers, signal.SIGQUIT, **options)
            with self.process:
                yield self

    def _answers(self):
        try:
            psycopg.connect(self.url("postgres")).close()
        except psycopg.OperationalError:
            return False
        return True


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
        self.start()

    def __exit__(self, *exception):
        self.stop()

    def start(self):
        name = self._command[0]
        with tempfile.TemporaryFile("w+") as log:
            self.popen = subprocess.Popen(self._command, stdout=log, stderr=log, **self._options)
            try:
                wait_for(lambda: self.popen.poll() is not None or self._is_ready(), timeout=120, what=name)
            except BaseException:
                self.stop()
                raise
            if self.popen.poll() is not None:
                log.seek(0)
                pytest.fail(f"{name} did not start:\n{log.read()}")

    def stop(self, number=None):
        self.popen.send_signal(number or self._stop_signal)
        self.popen.wait()


@pytest.fixture(scope="session")
def postgres_server():
    with Postgres().running() as server:
        yield server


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
def redis_url():
    with Redis().running() as server:
        yield server.url
