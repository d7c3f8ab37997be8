"""Each place that Towpath writes to runs out of room, and later has room again."""

import shutil
import tempfile

import kombu
import psycopg
import pytest

from apps.core.embedded_broker import Transport
from apps.execution.actions.restart.service import restart_run
from apps.locks.models import Lock
from tests.support.cast import Warehouse, apply, connect, reload
from tests.support.running import run_now, work_off

ROWS = 5_000
SOME_ROOM = 150_000  # for the ledger, but not for the rows

pytestmark = pytest.mark.django_db(transaction=True)


def write_orders(inbox, rows):
    lines = (f"{number},{'rope ' * 40}\n" for number in range(rows))
    (inbox / "orders.csv").write_text("id,note\n" + "".join(lines))


def define(tenant, target, *, source="{connection: inbox, path: orders.csv}", more=""):
    copy = f"{{from: {source}, to: {{{target}}}, {more}}}"
    return apply(tenant, f"name: orders\nsteps:\n  - id: load\n    copy: {copy}\n")


def assert_blames_the_disk(run):
    assert run.status == "failed", run.error
    assert "No space left" in run.error or "disk is full" in run.error
    assert (run.loaded, Lock.objects.count()) == (0, 0)


def resume(operator, run):
    restart_run(member=operator, run=run)
    work_off()
    return reload(run)


@pytest.fixture(params=["sqlite", "file", "postgresql"])
def target(request, acme, disk):
    """What a copy writes under `to`, and a function that counts the rows there."""
    if request.param == "sqlite":
        connect(acme, "out", f"sqlite:///{disk.path}/out.db")
        yield "table: orders", lambda: len(Warehouse(disk.path / "out.db").query("SELECT id FROM orders"))
    elif request.param == "file":
        connect(acme, "out", f"file://{disk.path}")
        yield "path: orders.csv", lambda: (disk.path / "orders.csv").read_text().count("\n") - 1
    else:
        url = request.getfixturevalue("postgres_url")
        connect(acme, "out", url)
        (space := disk.path / "space").mkdir()
        shutil.chown(space, "nobody")
        with psycopg.connect(url, autocommit=True) as database:
            database.execute(f"CREATE TABLESPACE small LOCATION '{space}'")
            database.execute(f"ALTER DATABASE {database.info.dbname} SET default_tablespace = small")
            yield "table: orders", lambda: database.execute("SELECT count(*) FROM orders").fetchone()[0]
            database.execute("DROP SCHEMA public CASCADE")
            database.execute("DROP TABLESPACE small")


def test_a_full_target_keeps_what_it_had_and_takes_the_rest_later(acme, operator, inbox, disk, target):
    place, count_rows = target
    write_orders(inbox, 10)
    workflow = define(acme, f"connection: out, {place}, mode: append", more="incremental: {column: id}")
    assert run_now(workflow).status == "success"
    write_orders(inbox, ROWS)

    for room in (SOME_ROOM, 0):
        disk.fill(leaving=room)
        failed = run_now(workflow)
        disk.free()
        assert_blames_the_disk(failed)
        assert count_rows() == 10

    assert (resume(operator, failed).loaded, count_rows()) == (ROWS - 10, ROWS)


def test_a_commit_that_finds_the_disk_full_says_so(acme, operator, inbox, disk):
    """SQLite holds a small load in memory until it commits."""
    connect(acme, "out", f"sqlite:///{disk.path}/out.db")
    workflow = define(acme, "connection: out, table: orders, mode: append")
    write_orders(inbox, 1)
    run_now(workflow)
    write_orders(inbox, 2000)
    disk.fill(leaving=SOME_ROOM)

    assert_blames_the_disk(failed := run_now(workflow))

    disk.free()
    assert resume(operator, failed).loaded == 2000


def test_rows_that_cannot_be_set_aside_are_not_passed_over(acme, operator, inbox, warehouse, disk, settings):
    settings.MEDIA_ROOT = disk.path
    warehouse.query("CREATE TABLE orders (id integer, note text)")
    (inbox / "orders.csv").write_text("id,note\n1,rope\nbad,fender\n")
    workflow = define(
        acme, "connection: warehouse, table: orders, mode: append", more="max_error_percent: 90"
    )
    disk.fill()

    assert_blames_the_disk(failed := run_now(workflow))

    assert warehouse.query("SELECT * FROM orders") == []
    assert not list(disk.path.rglob("*.gz"))
    disk.free()
    resumed = resume(operator, failed)
    assert (resumed.status, resumed.loaded, resumed.failed) == ("warning", 1, 1)


def test_a_full_temporary_folder_is_named(acme, operator, warehouse, disk, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(disk.path))
    warehouse.query("CREATE TABLE arrivals AS SELECT 1 AS id")
    source = "{connection: warehouse, table: arrivals}"
    workflow = define(acme, "connection: warehouse, table: orders, mode: append", source=source)
    disk.fill()

    assert_blames_the_disk(failed := run_now(workflow))

    assert "temporary folder" in failed.error
    disk.free()
    assert resume(operator, failed).loaded == 1


def test_the_embedded_broker_leaves_nothing_of_a_message_that_did_not_fit(disk):
    disk.fill()

    with kombu.Connection(transport=Transport, transport_options={"folder": disk.path}) as broker:
        producer = broker.Producer()
        with pytest.raises(OSError, match="No space left"):
            producer.publish("look", routing_key="work")

    assert not list(disk.path.glob("*.queue/*"))
