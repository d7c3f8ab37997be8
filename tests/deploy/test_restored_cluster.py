"""PostgreSQL's own tools put the portal's database back, under a worker and a scheduler that stay up."""

import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg
import pytest
import redis

from apps.ops.backup.create import back_up
from tests.support.cast import apply
from tests.support.orders import APPEND_ALL, list_loaded
from tests.support.processes import Towpath
from tests.support.programs import find_program
from tests.support.running import start
from tests.support.servers import Postgres
from tests.support.stack import embedded_only
from tests.support.waiting import wait_for

pytestmark = [embedded_only, pytest.mark.django_db(transaction=True)]
RECONCILES = "SELECT count(*) FROM permissions_auditevent WHERE action = 'site.reconcile'"
LOCATION = "SELECT location FROM execution_sitestate"


class Cluster:
    """The portal's database belongs to a role with no special right."""

    def __init__(self, server):
        self.server = server
        self.url = f"postgresql://plain:plain@127.0.0.1:{server.port}/portal"
        self.administer("CREATE ROLE plain LOGIN PASSWORD 'plain'")
        self.empty()
        self.data = Path(self.administer("SHOW data_directory").fetchone()[0])
        self.dump, self.base = self.data.with_name("dump"), self.data.with_name("base")

    def administer(self, sql, database="postgres"):
        with psycopg.connect(self.server.url(database), autocommit=True) as connection:
            return connection.execute(sql)

    def ask(self, sql):
        """Return a query's first value, or None while there is none, or no database to ask."""
        with suppress(psycopg.Error), psycopg.connect(self.url) as connection:
            return next(connection.execute(sql), [None])[0]
        return None

    def call(self, program, *arguments):
        subprocess.run([find_program(program), *arguments], check=True)

    def empty(self):
        self.administer("DROP DATABASE IF EXISTS portal WITH (FORCE)")
        self.administer("CREATE DATABASE portal OWNER plain")

    def take_copies(self):
        self.call("pg_dump", "-Fc", "-f", self.dump, self.url)
        self.call("pg_basebackup", "-D", self.base, "-c", "fast", "-N", "-d", self.server.url("postgres"))

    def restore_dump(self, *sections):
        self.call("pg_restore", *(f"--section={name}" for name in sections), "-d", self.url, self.dump)

    def restore_base_backup(self, *, to_a_point):
        self.server.process.stop()
        shutil.rmtree(self.data)
        shutil.copytree(self.base, self.data)
        if to_a_point:
            (self.data / "recovery.signal").touch()
            (self.data / "postgresql.auto.conf").write_text(
                "restore_command = 'false'\nrecovery_target = immediate\nrecovery_target_action = promote\n"
            )
        for path in (self.data, *self.data.rglob("*")):
            shutil.chown(path, self.data.parent.owner())
        self.server.process.start()

    def switch_over(self):
        """Switch to a standby that has every commit."""
        self.server.process.stop(signal.SIGINT)
        (self.data / "standby.signal").touch()
        shutil.chown(self.data / "standby.signal", self.data.owner())
        self.server.process.start()
        self.administer("SELECT pg_promote()")


@pytest.fixture
def cluster():
    with Postgres().running() as server:
        yield Cluster(server)


@pytest.mark.timeout(400)
def test_only_a_database_that_may_lack_work_is_reconciled(
    acme, shop, warehouse, cluster, redis_url, tmp_path
):
    start(apply(acme, APPEND_ALL))
    with (tmp_path / "site.zip").open("wb") as file:
        back_up(file)
    home = tmp_path / "home"
    env = {"DATABASE_URL": cluster.url, "REDIS_URL": redis_url, "TOWPATH_TICK_SECONDS": 0.1}

    def wait_until_ended():
        ended = "SELECT status || ' ' || error_code FROM runs_run WHERE finished_at IS NOT NULL"
        outcome = wait_for(lambda: cluster.ask(ended), timeout=120)
        assert list_loaded(warehouse) == [1, 2, 3]
        return outcome.strip()

    @contextmanager
    def losing_witnesses():
        """Lose the restore witnesses, as a move to new machines does."""
        cluster.server.process.stop()
        for process in (worker, scheduler):
            process.signal(signal.SIGSTOP)
        cluster.server.process.start()
        yield
        for witness in (home / "private/position").iterdir():
            witness.unlink()
        with redis.from_url(redis_url) as client:
            client.delete("towpath:position")
        for process in (worker, scheduler):
            process.signal(signal.SIGCONT)

    with Towpath(cwd=tmp_path, TOWPATH_HOME=home, **env) as towpath:
        towpath.run("restore", "site.zip", "--moving")
        cluster.take_copies()

        # A crash loses nothing.
        cluster.server.process.stop()
        cluster.server.process.start()
        worker, scheduler = towpath.start("worker", "--concurrency", 1), towpath.start("beat")
        assert wait_until_ended() == "success"
        worker.wait_until_ready(), scheduler.wait_until_ready()

        # Nothing is touched until pg_restore has finished.
        cluster.empty()
        cluster.restore_dump("pre-data", "data")
        assert "still being restored" in towpath.run("tenant", "list", expect=1).stderr
        assert cluster.ask("SELECT status FROM runs_run") == "queued"
        cluster.restore_dump("post-data")
        assert wait_until_ended() == "error restored"

        # It has the same cluster, timeline and tables, so only a witness can tell.
        cluster.restore_base_backup(to_a_point=False)
        assert wait_until_ended() == "error restored"

        former = cluster.ask(LOCATION)
        position = cluster.ask("SELECT position FROM execution_sitestate")
        with redis.from_url(redis_url) as client:
            wait_for(lambda: client.zcount("towpath:position", position, position))
        cluster.switch_over()
        wait_for(lambda: cluster.ask(LOCATION) not in (None, former), timeout=120)
        assert cluster.ask(RECONCILES) == 1

        with losing_witnesses():
            cluster.restore_base_backup(to_a_point=True)
        assert wait_until_ended() == "error restored"

        with losing_witnesses():
            cluster.empty()
            cluster.restore_dump()
        assert wait_until_ended() == "error restored"
