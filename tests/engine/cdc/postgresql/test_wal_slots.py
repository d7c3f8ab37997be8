"""Joining the log, losing a place in it, and the slots and publications of a database's owner."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from apps.engine.cdc.postgresql import prepare, slot
from apps.engine.errors import StepError, Stopped
from tests.support.cdc import LogMirror
from tests.support.replicas import staying_connected
from tests.support.waiting import wait_for

TABLES = "CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE u (id int PRIMARY KEY);"
MOVED = "the replication slot was dropped or moved on, or the target was restored from a backup"
OPEN = "a transaction that began before it was published may still be open"


@contextmanager
def waiting(reader, call, until):
    """Start a call, and enter the block once it is seen waiting."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(call)
        try:
            wait_for(lambda: future.done() or until())
            assert not future.done(), future.result()
            yield future
        except BaseException:
            reader.monitor.stop()
            raise


def is_blocked(store):
    sql = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
    return lambda: store.rows(sql)


def test_a_table_joins_once_the_transactions_from_before_it_was_published_have_ended(
    postgres, follow, monkeypatch
):
    postgres.run(TABLES)
    reader = follow(postgres, "t")
    reader.poll()
    reader.tables.append("u")
    monkeypatch.setattr(prepare, "FIRST_WAIT_SECONDS", 0)
    monkeypatch.setattr(prepare, "LATER_WAIT_SECONDS", 0)

    with postgres.connect() as early, postgres.connect() as other:
        early.execute("BEGIN; INSERT INTO u VALUES (1)")
        other.execute("BEGIN; INSERT INTO t VALUES (1)")
        for _ in range(2):  # The second run knows only what the source tells it.
            assert (reader.poll(), reader.obstacles) == ({}, {"u": OPEN})

        monkeypatch.setattr(prepare, "LATER_WAIT_SECONDS", 60)
        reader.monitor.messages.clear()
        with waiting(reader, reader.poll, lambda: reader.monitor.messages) as run:
            early.execute("COMMIT")
        assert (run.result(), reader.obstacles) == ({"u": "altered"}, {})

        other.execute("INSERT INTO u VALUES (2)")
        assert (reader.poll(), reader.obstacles) == ({}, {})
        other.execute("COMMIT")
    assert reader.poll() == {"t": {"1"}, "u": {"2"}}


def test_a_write_from_before_the_owner_published_its_table_arrives(steps, postgres, sqlite, monkeypatch):
    monkeypatch.setattr(prepare, "LATER_WAIT_SECONDS", 0)
    postgres.run(f"{TABLES} CREATE PUBLICATION towpath")
    mirror = LogMirror(steps, postgres, sqlite)
    mirror.run()

    with postgres.connect() as owner, postgres.connect() as writer:
        # One table has joined the log already, and the other is yet to be loaded.
        owner.execute("CREATE TABLE new (id int PRIMARY KEY)")
        owner.execute("BEGIN; ALTER PUBLICATION towpath ADD TABLE t, new")
        writer.execute("BEGIN; INSERT INTO t VALUES (1); SAVEPOINT s; INSERT INTO new VALUES (1)")
        owner.execute("COMMIT")
        mirror.run()
        owner.execute("INSERT INTO t VALUES (2)")
        assert mirror.run() == {"t": (1, 0, 0)}
        writer.execute("COMMIT")

    assert mirror.run() == {"t": (1, 0, 0), "new": (1, 0, 0)}
    assert mirror.run() == {}


def test_nothing_is_left_when_making_the_slot_fails_or_is_stopped(postgres, follow, monkeypatch):
    postgres.run(TABLES)
    reader, stopped = follow(postgres, "t"), follow(postgres, "t")
    with postgres.connect() as other:
        other.execute("BEGIN; INSERT INTO u VALUES (1)")
        with waiting(stopped, stopped.poll, is_blocked(postgres)) as run:
            stopped.monitor.stop()
        assert isinstance(run.exception(), Stopped)

        monkeypatch.setattr(slot, "CREATE_SECONDS", 0.01)
        with pytest.raises(StepError, match="a transaction on the server of connection pg stayed open"):
            reader.poll()
    assert reader.list_made() == []


def test_a_busy_slot_is_waited_for_and_stop_ends_decoding(postgres, follow, monkeypatch):
    postgres.run("CREATE TABLE t (id int PRIMARY KEY, language regconfig DEFAULT 'english')")
    reader, rival = follow(postgres, "t"), follow(postgres, "t")
    reader.poll()
    rival.options = reader.options
    postgres.run("INSERT INTO t VALUES (1)")
    pauses = []
    pause = slot.ReplicationSlot._pause
    monkeypatch.setattr(slot.ReplicationSlot, "_pause", lambda *given: pauses.append(pause(*given)))

    with postgres.connect() as locker, reader.snapshot() as log, rival.snapshot() as rival_log:
        # Decoding the row needs this catalog, and so stalls while it holds the slot.
        locker.execute("BEGIN; LOCK pg_ts_config")
        with (
            waiting(rival, lambda: rival.read(rival_log), is_blocked(postgres)) as stalled,
            waiting(reader, lambda: reader.read(log), lambda: pauses) as run,
        ):
            rival.monitor.stop()
            assert isinstance(stalled.exception(), Stopped)
            locker.execute("COMMIT")
    assert run.result() == {"t": {"1"}}

    assert reader.log.measure().slot == reader.options.name
    for _ in range(2):
        reader.log.release()
        assert (reader.list_made(), reader.log.measure()) == ([], None)


def test_a_lost_position_is_reported_and_reading_goes_on(postgres, follow):
    postgres.run(TABLES)
    reader = follow(postgres, "t")
    name = reader.options.name
    drop = f"SELECT pg_drop_replication_slot('{name}')"
    advance = f"SELECT pg_replication_slot_advance('{name}', pg_current_wal_flush_lsn())"
    reader.poll()

    with staying_connected(postgres):
        for number, sql in enumerate(
            (
                drop,
                advance,
                f"{drop}; SELECT pg_create_logical_replication_slot('{name}', 'pgoutput')",
            )
        ):
            postgres.run(f"INSERT INTO t VALUES (-1 - {number})")
            assert reader.poll(sql) == MOVED, sql
            assert reader.poll(f"INSERT INTO t VALUES ({number})") == {"t": {str(number)}}, sql

        replaced = "the publication was dropped or replaced"
        assert reader.poll(f"DROP PUBLICATION {name}") == replaced
        assert reader.poll("INSERT INTO t VALUES (9)") == {"t": {"9"}}
        postgres.run(f"DROP PUBLICATION {name}; INSERT INTO t VALUES (10)")
        assert reader.poll(f"CREATE PUBLICATION {name} FOR TABLE t") == replaced
        backup = reader.position
        assert reader.poll("INSERT INTO t VALUES (11)") == {"t": {"11"}}
        reader.position = backup
        assert reader.poll() == MOVED

        for sql in (advance, drop):
            postgres.run("DELETE FROM t; INSERT INTO t VALUES (1)")
            with reader.snapshot() as log:
                postgres.run(sql)
                assert "the replication slot" in reader.read(log), sql
            reader.poll()


def test_requirements_come_with_the_sql_that_meets_them(postgres, guest, follow):
    postgres.run(f"{TABLES} CREATE TABLE keyless (id int)")
    reader, role = follow(guest, "t keyless"), f'"{guest.role}"'

    def list_sql(names):
        return [one.sql for one in reader.log.list_requirements(names)]

    database = postgres.url.rpartition("/")[2]
    assert list_sql([]) == [
        f"ALTER ROLE {role} REPLICATION;",
        f'GRANT CREATE ON DATABASE "{database}" TO {role};',
    ]
    assert list_sql(reader.names)[1:] == [
        'CREATE PUBLICATION "towpath" FOR TABLE ONLY "public"."t";',
        f'GRANT SELECT ON "public"."t", "public"."keyless" TO {role};',
    ]
    with pytest.raises(
        StepError, match=f"may not use replication slots. Run: ALTER ROLE {role} REPLICATION;"
    ):
        reader.poll()
    assert reader.list_made() == []

    # The user may now make a publication, but not add to it a table of someone else's.
    postgres.run("".join(list_sql([])))
    reader.poll()
    assert reader.obstacles["t"].endswith(
        'can run: CREATE PUBLICATION "towpath" FOR TABLE ONLY "public"."t";'
    )
    postgres.run("".join(list_sql(reader.names)))
    reader.poll()
    postgres.run("INSERT INTO t VALUES (1)")
    assert (reader.poll(), list(reader.obstacles), list_sql(reader.names)) == ({"t": {"1"}}, ["keyless"], [])
    reader.log.release()
    assert reader.list_made() == ["towpath"]


def test_a_user_who_may_only_read_learns_what_would_follow_the_log(postgres, guest, follow):
    postgres.run(f"{TABLES} ALTER TABLE u DROP CONSTRAINT u_pkey")
    reader = follow(guest, "t u missing")

    found = reader.log.open_snapshot(reader.names)

    assert [(one.key, one.obstacle) for one in found.values()] == [
        (["id"], ""),
        ((), "it has no primary key"),
    ]
    assert reader.list_made() == []


def test_an_owners_slot_and_publication_are_used_and_left_as_they_are(postgres, guest, follow):
    postgres.run(f"""
        {TABLES} CREATE TABLE private (id int PRIMARY KEY); ALTER TABLE private ENABLE ROW LEVEL SECURITY;
        CREATE TABLE left_out (id int PRIMARY KEY);
        GRANT SELECT ON ALL TABLES IN SCHEMA public TO {guest.role}; ALTER ROLE {guest.role} REPLICATION
    """)
    reader = follow(guest, "t private", slot=guest.role, publication="Theirs")
    for requirement in reader.log.list_requirements(reader.names):
        postgres.run(requirement.sql)
    postgres.run('ALTER PUBLICATION "Theirs" ADD TABLE left_out, private')
    reader.tables.append("u")
    reader.poll()
    assert reader.obstacles == {
        "private": "row-level security decides which of its rows the connection's user sees",
        "u": "it is not published. Its owner can run: "
        'ALTER PUBLICATION "Theirs" ADD TABLE ONLY "public"."u";',
    }

    postgres.run("""
        INSERT INTO t VALUES (1); ALTER PUBLICATION "Theirs" ADD TABLE u WHERE (id > 0);
        ALTER TABLE private DISABLE ROW LEVEL SECURITY
    """)
    assert reader.poll() == {"t": {"1"}, "u": "altered", "private": "altered"}
    assert reader.obstacles == {"u": "the publication Theirs has a row filter or a column list for it"}

    postgres.run("INSERT INTO t VALUES (2); ALTER TABLE left_out REPLICA IDENTITY NOTHING")
    reader.log.unpublish_keyless()
    reader.log.release()
    assert reader.list_made() == ["Theirs", guest.role]
    assert reader.list_published() == {"t", "u", "private", "left_out"}
    assert reader.poll() == MOVED
    postgres.run("""ALTER PUBLICATION "Theirs" SET (publish = 'insert')""")
    with pytest.raises(StepError, match=r"leaves out some kinds of change\. Run: ALTER PUBLICATION"):
        reader.poll()
