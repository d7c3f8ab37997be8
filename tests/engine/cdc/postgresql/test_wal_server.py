"""Commits that the log and a snapshot disagree on, crashes and restores. These need a server of their own."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from apps.engine.cdc.postgresql import prepare
from apps.engine.cdc.postgresql.positions import Snapshot
from apps.engine.errors import StepError
from tests.support.servers import Postgres
from tests.support.waiting import wait_for

RESTORED = "the source was restored to an earlier point"
ENDED = "a transaction has ended whose changes the log may lack"


@pytest.fixture(scope="module")
def server():
    settings = {
        "max_prepared_transactions": 1,
        "autovacuum": "off",
        "work_mem": "64kB",
        "wal_writer_delay": "200ms",
    }
    # Only a session that asks for it waits for this standby, which never comes.
    settings |= {
        "synchronous_standby_names": "absent",
        "synchronous_commit": "local",
        "max_replication_slots": 1,
    }
    with Postgres(**settings).running() as server:
        server.process.stop(signal.SIGINT)
        # The log has 32 bits of a transaction's id, and a snapshot 64. With these they differ.
        server.run_program("pg_resetwal", "--epoch=3", "--wal-segsize=1", "data")
        server.process.start()
        yield server


@pytest.fixture
def shop(server, make_store):
    store = make_store("shop", url=server.create_database())
    store.run("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE other (v text)")
    yield store
    server.drop_database(store.url)


def restart(server, reader, *commands, how=signal.SIGINT):
    reader.source.close()
    reader.source = type(reader.source)(reader.store.endpoint, reader.monitor)
    server.process.stop(how)
    for command in commands:
        server.run_program(*command.split())
    server.process.start()


@contextmanager
def awaiting_standby(shop, sql):
    """During the block, the statement's commit is in the log but in no snapshot."""
    with shop.connect() as writer, ThreadPoolExecutor(1) as pool:
        writer.execute("SET synchronous_commit = on")
        pool.submit(writer.execute, sql)
        try:
            wait_for(lambda: shop.rows("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'"))
            yield
        finally:
            writer.cancel_safe()


def test_ids_compare_across_a_wraparound():
    snapshot = Snapshot(f"{2**32 - 2}:{2**32 + 5}:{2**32 - 2},{2**32 + 3}")

    held = [xid for xid in (2**32 - 3, 2**32 - 2, 2**32 - 1, 3, 4, 5, 6) if snapshot.holds(xid)]

    assert held == [2**32 - 3, 2**32 - 1, 4]
    assert [snapshot.widen_past(xid) for xid in (2**32 - 1, 4)] == [2**32 - 1, 2**32 + 4]


def test_a_stretch_covers_the_snapshot_and_ends_before_what_it_lacks(shop, follow):
    reader = follow(shop, "t")
    reader.poll()

    with shop.connect() as writer:
        writer.execute("SET synchronous_commit = off")
        for number in range(3):
            writer.execute(f"INSERT INTO t VALUES ({number})")
            assert reader.poll() == {"t": {str(number)}}
            assert not reader.stretch.is_silent
        wait_for(lambda: reader.poll() == {} and reader.stretch.is_silent)

        writer.execute("BEGIN; INSERT INTO t VALUES (10); PREPARE TRANSACTION 'later'")
    with awaiting_standby(shop, "INSERT INTO t VALUES (11)"):
        assert reader.poll("INSERT INTO t VALUES (12)") == {"t": {"12"}}
    shop.run("COMMIT PREPARED 'later'")

    assert reader.poll() == {"t": {"10", "11", "12"}}
    assert reader.poll() == {}


def test_a_commit_that_the_slot_has_passed_and_no_snapshot_holds_yet_arrives(shop, follow, monkeypatch):
    monkeypatch.setattr(prepare, "LATER_WAIT_SECONDS", 0)
    shop.run("CREATE PUBLICATION towpath FOR TABLE t")
    shop.run("SELECT pg_create_logical_replication_slot('theirs', 'pgoutput')")
    reader = follow(shop, "t", slot="theirs")

    for number, outcome in enumerate(("{}", "dropped or moved on")):  # before a first load, and after it
        with awaiting_standby(shop, f"INSERT INTO t VALUES ({number})"):
            reader.log.release()
            assert outcome in str(reader.poll())
        assert reader.poll() == {"t": ENDED}

    log = reader.log
    log.prepare(reader.names)
    with awaiting_standby(shop, "INSERT INTO t VALUES (2)"):  # too late for the run to have seen it open
        reader.log.release()
        log.open_snapshot(reader.names)
        reader.read(log)
    assert "dropped or moved on" in reader.poll()


def test_an_idle_slot_keeps_no_wal_and_an_invalidated_one_is_replaced(shop, follow):
    reader = follow(shop, "t")
    reader.poll()
    [requirement] = follow(shop, "t").log.list_requirements()
    assert requirement.sql == "ALTER SYSTEM SET max_replication_slots = 6;"

    def write_wal():
        for _ in range(3):
            shop.run("SELECT pg_logical_emit_message(false, 'filler', repeat('x', 1000000)); CHECKPOINT")

    write_wal()
    assert reader.log.measure().bytes > 3_000_000
    assert reader.poll() == {}
    assert reader.log.measure().bytes < 500_000

    shop.run("ALTER SYSTEM SET temp_file_limit = 0")
    shop.run("SELECT pg_reload_conf()")
    wait_for(lambda: reader.source.query("SHOW temp_file_limit") == [("0",)])
    with awaiting_standby(shop, "INSERT INTO t VALUES (2)"):
        assert "temp_file_limit" in reader.poll("INSERT INTO t SELECT generate_series(10, 3000)")
        assert reader.poll("DELETE FROM t WHERE id = 10") == {"t": {"10"}}
    assert reader.poll() == {"t": ENDED}

    for change in ("SET max_slot_wal_keep_size = 0", "RESET ALL"):
        shop.run(f"ALTER SYSTEM {change}")
        shop.run("SELECT pg_reload_conf()")
        wait_for(lambda: reader.log.measure().is_lost or write_wal())
    assert "max_slot_wal_keep_size" in reader.poll()
    assert reader.poll("INSERT INTO t VALUES (1)") == {"t": {"1"}}


def test_a_crash_loses_nothing_but_a_restore_or_a_failover_is_noticed(server, shop, follow):
    reader = follow(shop, "t")
    reader.poll()
    restart(server, reader, "cp -a data backup")
    assert reader.poll("INSERT INTO t VALUES (1)") == {"t": {"1"}}
    assert reader.poll("INSERT INTO t VALUES (2)", confirm=False) == {"t": {"2"}}

    restart(server, reader, how=signal.SIGQUIT)
    assert reader.poll("INSERT INTO t VALUES (3)") == {"t": {"3"}}

    restart(server, reader, "rm -r data", "mv backup data")
    with reader.snapshot() as log:
        assert log.explain_lost(reader.position) == RESTORED
    # Its log is now longer than before, and its slot is behind, as after the crash.
    assert reader.poll("INSERT INTO t SELECT generate_series(4, 9000)") == RESTORED
    assert reader.poll("DELETE FROM t WHERE id = 4") == {"t": {"4"}}

    restart(server, reader, "touch data/standby.signal")
    with pytest.raises(StepError, match="The server is a standby"):
        reader.poll()
    assert (
        reader.poll("SELECT pg_promote()")
        == "the source is another server, or has failed over or been restored"
    )
    assert reader.poll("DELETE FROM t WHERE id = 5") == {"t": {"5"}}
