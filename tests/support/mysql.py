"""A real MariaDB server on loopback, with defaults that a connector must not rely on."""

import itertools
import os
import re
import secrets
import signal
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pymysql
import pytest
from pymysql.constants import CLIENT

from tests.support.certificates import make_certificates
from tests.support.programs import find_program, free_port, is_listening
from tests.support.servers import ServerProcess

QUICK = (
    "--innodb-log-file-size=16M --innodb-flush-log-at-trx-commit=0 --innodb-file-per-table=0 --debug-no-sync"
)
AWKWARD = "--sql-mode= --default-time-zone=+05:30 --default-storage-engine=MyISAM --max-allowed-packet=4M"
BINLOG = "--log-bin=binlog --binlog-format=ROW --log-bin-trust-function-creators"


class Client:
    """Another program's session. It takes the standard SQL in which tests of every database are written."""

    def __init__(self, endpoint):
        self.connection = pymysql.connect(
            host=endpoint.host,
            port=endpoint.port,
            user=endpoint.username,
            password=endpoint.secrets["password"],
            database=endpoint.database,
            autocommit=True,
            ssl_disabled=True,
            client_flag=CLIENT.MULTI_STATEMENTS,
            init_command="SET sql_mode = 'ANSI_QUOTES,PIPES_AS_CONCAT', default_storage_engine = InnoDB, "
            "time_zone = '+00:00', max_recursive_iterations = 1000000",
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.connection.close()

    def execute(self, sql):
        sql = re.sub(r"\btimestamp\b", "datetime(6)", sql).replace("timestamptz", "TIMESTAMP(6) NULL")
        with self.connection.cursor() as cursor:
            cursor.execute(re.sub(r"REFERENCES (\w+)\b(?! ?\()", r"REFERENCES \1 (id)", sql))
            self.rows = list(cursor.fetchall())
        return self

    def fetchall(self):
        return self.rows


class MariaDB:
    def __init__(self, *options):
        self.options, self._process = options, None
        self.port = free_port()
        self.password = secrets.token_hex(8)
        self._numbers = itertools.count(1)

    def run(self, sql):
        login = {"host": "127.0.0.1", "port": self.port, "user": "tester", "password": self.password}
        with pymysql.connect(**login, ssl_disabled=True) as connection, connection.cursor() as cursor:
            cursor.execute(sql)

    def create_database(self):
        name = f"test_{next(self._numbers)}"
        self.run(f"CREATE DATABASE {name} CHARACTER SET utf8mb4")
        return f"mysql://tester:{self.password}@127.0.0.1:{self.port}/{name}"

    @contextmanager
    def running(self):
        server = find_program("mariadbd", also_in=["/usr/sbin"])
        with tempfile.TemporaryDirectory(prefix="towpath-mariadb-") as folder:
            quietly = {"check": True, "capture_output": True, "cwd": folder}
            options = ["--no-defaults", f"--datadir={folder}/data", *QUICK.split()]
            options += ["--user=root"] * (os.geteuid() == 0)
            subprocess.run([find_program("mariadb-install-db"), *options, "--skip-test-db"], **quietly)
            self.certificate = make_certificates(folder)
            grant = f"GRANT ALL ON *.* TO tester@'%' IDENTIFIED BY '{self.password}' WITH GRANT OPTION;\n"
            Path(folder, "init.sql").write_text(grant)
            options += [
                *AWKWARD.split(),
                *BINLOG.split(),
                *("--bind-address=127.0.0.1", f"--port={self.port}", "--skip-name-resolve"),
                *(f"--socket={folder}/socket", f"--init-file={folder}/init.sql", f"--tmpdir={folder}"),
                *(f"--ssl-cert={folder}/cert.pem", f"--ssl-key={folder}/key.pem"),
            ]
            self._command = [server, *options, *self.options]
            with ExitStack() as self._stack:
                self.restart()
                yield self

    def restart(self, *options, stop_signal=signal.SIGKILL):
        """Stop the server if it runs, and start it with these options added."""
        if self._process:
            self._process.stop(stop_signal)
        self._stack.close()
        command = [*self._command, *options]
        self._process = ServerProcess(command, lambda: is_listening(self.port), signal.SIGKILL)
        self._stack.enter_context(self._process)


@pytest.fixture(scope="session")
def mysql_server():
    with MariaDB().running() as server:
        yield server


@pytest.fixture
def make_mysql_database(mysql_server):
    """A function that creates an empty database and returns its URL."""
    urls = []

    def make():
        urls.append(mysql_server.create_database())
        return urls[-1]

    yield make
    for url in urls:
        mysql_server.run(f"DROP DATABASE {url.rpartition('/')[2]}")
