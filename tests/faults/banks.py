"""Sources in which money moves all the time. Each transfer adds one amount to four tables."""

import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from random import Random

import psycopg
import pymysql

from benchmarks.soak.site import query
from tests.support.mysql import MariaDB
from tests.support.programs import find_program
from tests.support.servers import Postgres
from tests.support.waiting import wait_for

# One statement, and so one snapshot: four sums that must agree, and the number of transfers.
BALANCES = """
    SELECT (SELECT sum(abalance) FROM pgbench_accounts), (SELECT sum(tbalance) FROM pgbench_tellers),
           (SELECT sum(bbalance) FROM pgbench_branches), coalesce(sum(delta), 0), count(*)
    FROM pgbench_history
"""


class Bank:
    """`clients` run side by side. Each returns when its connection is lost, or once `ended` is set."""

    @contextmanager
    def transferring(self):
        self.ended = threading.Event()

        def keep_up(client):
            while not self.ended.wait(0.1):
                client()

        with ThreadPoolExecutor(len(self.clients)) as pool:
            jobs = [pool.submit(keep_up, client) for client in self.clients]
            try:
                yield
            finally:
                self.ended.set()
        for job in jobs:
            job.result()

    def read_balances(self):
        return tuple(map(int, self.query(BALANCES)[0]))


class PostgresBank(Bank):
    @contextmanager
    def running(self):
        self.pgbench = find_program("pgbench", also_in=sorted(Path("/usr/lib/postgresql").glob("*/bin")))
        self.clients = [lambda: self._run_pgbench("on"), lambda: self._run_pgbench("off")]
        with Postgres().running() as self.server:
            self.url = self.server.create_database()
            # With one branch, every transfer would wait for the one before it.
            subprocess.run([self.pgbench, "-iq", "-s2", self.url], check=True, capture_output=True)
            self.query("CHECKPOINT")  # or the first crash would replay all of that
            yield self

    def _run_pgbench(self, synchronous_commit):
        command = [self.pgbench, "--no-vacuum", "--client=3", "--rate=60", "--time=3600", self.url]
        env = os.environ | {"PGOPTIONS": f"-c synchronous_commit={synchronous_commit}"}
        with subprocess.Popen(
            command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as bench:
            while bench.poll() is None and not self.ended.wait(0.1):
                pass
            bench.kill()

    def query(self, sql):
        return query(self.url, sql)

    def restart(self, *, is_clean):
        self.server.process.stop(signal.SIGINT if is_clean else signal.SIGQUIT)
        self.server.process.start()

    def lose_position(self):
        def drop():
            with suppress(psycopg.errors.ObjectInUse):
                return self.query("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots")

        wait_for(drop)

    def list_leftovers(self):
        return self.query(
            "SELECT slot_name FROM pg_replication_slots UNION SELECT pubname FROM pg_publication"
        )


class MariaBank(Bank):
    sizes = {"accounts": 20_000, "tellers": 20, "branches": 4}

    @contextmanager
    def running(self):
        self.clients = [self._transfer] * 4
        # The tests' server would otherwise lose committed transactions when it is killed.
        with MariaDB("--innodb-flush-log-at-trx-commit=2").running() as self.server:
            self.url = self.server.create_database()
            for name, size in self.sizes.items():
                self.query(
                    f"CREATE TABLE pgbench_{name} (id int PRIMARY KEY, {name[0]}balance int) ENGINE InnoDB "
                    f"SELECT seq AS id, 0 AS {name[0]}balance FROM seq_1_to_{size}"
                )
            self.query("CREATE TABLE pgbench_history (account int, delta int) ENGINE InnoDB")
            yield self

    def _connect(self):
        return pymysql.connect(
            host="127.0.0.1",
            port=self.server.port,
            user="tester",
            password=self.server.password,
            database=self.url.rpartition("/")[2],
            ssl_disabled=True,
        )

    def _transfer(self):
        random = Random()
        with suppress(pymysql.OperationalError), self._connect() as session, session.cursor() as cursor:
            while not self.ended.wait(random.expovariate(30)):
                delta = random.randint(-5000, 5000)
                keys = {name: random.randint(1, size) for name, size in self.sizes.items()}
                for name, key in keys.items():
                    balance = f"{name[0]}balance"
                    cursor.execute(
                        f"UPDATE pgbench_{name} SET {balance} = {balance} + {delta} WHERE id = {key}"
                    )
                cursor.execute(f"INSERT INTO pgbench_history VALUES ({keys['accounts']}, {delta})")
                session.commit()

    def query(self, sql):
        with self._connect() as session, session.cursor() as cursor:
            cursor.execute(sql)
            session.commit()
            return cursor.fetchall()

    def restart(self, *, is_clean):
        if is_clean:
            pid_file = Path(self.query("SELECT @@pid_file")[0][0])
            self.server.run("SHUTDOWN")
            wait_for(lambda: not pid_file.exists())
        self.server.restart()

    def lose_position(self):
        self.query("RESET MASTER")

    def list_leftovers(self):
        return []
