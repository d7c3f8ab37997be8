import json
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest
from pydantic import ValidationError

from apps.engine import ledger
from apps.engine.errors import StepError
from apps.engine.incremental import hashes
from apps.engine.job import Mark

T = "2024-03-10 02:30:00"
LATER = "2024-03-11 00:00:00"


def read_state(store):
    return json.loads(store.rows("SELECT state FROM towpath_ledger WHERE seq > 0 ORDER BY seq DESC")[0][0])


@pytest.mark.parametrize("mode", ["append", "merge"])
def test_a_later_row_stamped_at_the_watermark_loads_once(follow, source, target, mode):
    source.run("CREATE TABLE s (id int, at timestamp)")
    feed = follow(source, target, mode)
    feed.add((1, T))
    assert feed.has_work()
    feed.run()
    feed.add((2, T))

    assert feed.has_work()
    assert feed.run().received == 1
    assert not feed.has_work()
    assert feed.run().received == 0
    assert feed.ids == [1, 2]


def test_identical_rows_are_counted(follow, store):
    feed = follow(store, store, reading={"query": "SELECT * FROM s"})
    feed.add((1, T), (1, T))
    feed.run()
    feed.add((1, T))

    assert feed.run().loaded == 1


@pytest.mark.parametrize(
    ("kind", "early", "late"),
    [("timestamp", "2020-01-01", T), ("text", 999, 5000), ("bigint", 1, 5000), ("bytea", "\\x01", "\\xffff")],
)
def test_a_commit_however_late_is_loaded(follow, postgres, kind, early, late):
    postgres.run(f"CREATE TABLE s (id int, at {kind})")
    feed = follow(postgres, postgres)
    with postgres.connect() as slow:
        # It has written nothing yet, so no snapshot lists it.
        slow.execute("BEGIN; SELECT now()")
        postgres.run(f"INSERT INTO s VALUES (2, '{late}')")
        feed.run()
        slow.execute(f"INSERT INTO s VALUES (1, '{early}')")
        feed.run()
        slow.execute("COMMIT")

    assert feed.run().received == 1
    assert feed.ids == [1, 2]
    assert read_state(postgres)["rows"]["floor"] is not None


def test_another_roles_open_transaction_is_seen(follow, postgres, sqlite, make_store):
    role = f"reader_{uuid4().hex}"
    postgres.run(f"CREATE ROLE {role} LOGIN PASSWORD 'reader'")
    postgres.run(f"CREATE TABLE s (id serial, at int); GRANT SELECT ON s TO {role}")
    reader = make_store("reader", url=f"postgresql://{role}:reader@{postgres.url.partition('@')[2]}")
    feed = follow(reader, sqlite, column="id", lookback=0)
    with postgres.connect() as slow:
        slow.execute("BEGIN; INSERT INTO s DEFAULT VALUES")
        postgres.run("INSERT INTO s DEFAULT VALUES")
        feed.run()
        slow.execute("COMMIT")
    feed.run()

    assert feed.ids == [1, 2]


def test_the_floor_rises_though_some_transaction_is_always_open(follow, postgres):
    postgres.run("CREATE TABLE s (id int, at int); INSERT INTO s VALUES (1, 5000)")
    feed = follow(postgres, postgres)
    for _ in range(2):
        with postgres.connect() as slow:
            slow.execute("BEGIN")
            feed.run()

    assert read_state(postgres)["rows"]["floor"] == 4000 * 10**9


def test_a_row_updated_during_the_read_is_not_skipped(follow, postgres, sqlite, steps, monkeypatch):
    postgres.run("CREATE TABLE s (id int, at timestamp)")
    feed = follow(postgres, sqlite, "merge")
    feed.add((1, "2024-01-01"), (2, T))
    # The table is created after the snapshot is taken, and before any row is read.
    monitor = steps.prepare().monitor
    update = f"UPDATE s SET at = '{LATER}' WHERE id = 1"
    monkeypatch.setattr(monitor, "log", lambda text, *_: text.startswith("Creating") and postgres.run(update))
    feed.run(monitor=monitor)

    assert feed.watermark == T
    assert feed.run().updated == 1


def test_rows_without_a_cursor_load_once_with_a_warning(follow, store):
    feed = follow(store, store)
    feed.add((1, None), (2, T))
    feed.run()
    assert "1 row has a missing" in feed.warnings
    feed.add((3, None))
    feed.run()
    feed.set_watermark(T)

    assert feed.run().received == 0
    assert (feed.ids, feed.watermark, feed.warnings) == ([1, 2, 3], T, "")


@pytest.mark.parametrize(("kind", "zone"), [("timestamp", ""), ("timestamptz", "+00")])
def test_the_sessions_zone_changes_nothing(follow, postgres, kind, zone):
    postgres.run(f"ALTER DATABASE {postgres.endpoint.database} SET TimeZone = 'America/Los_Angeles'")
    postgres.run(f"CREATE TABLE s (id int, at {kind})")
    feed = follow(postgres, postgres)
    feed.add((1, T + zone))
    feed.run()
    feed.add((2, "2024-03-10 02:31:00" + zone))
    feed.run()

    assert (feed.ids, feed.watermark) == ([1, 2], "2024-03-10 02:31:00" + zone)


def test_the_watermark_keeps_microseconds_and_survives_recovery(follow, store, steps):
    feed = follow(store, store)
    feed.add((1, "2024-03-10 10:30:33.614213"))
    feed.run()

    [mark] = ledger.settle(store.endpoint, steps.job.claim).result.marks
    assert mark == Mark("acme/orders", mark.target, 1, "at", None, "2024-03-10 10:30:33.614213")
    assert steps.result.marks == (mark,)


def test_a_future_cursor_loads_and_leaves_the_watermark(follow, store):
    feed = follow(store, store)
    feed.add((1, T), (2, "2206-01-01 00:00:00"))
    feed.run()
    assert "future" in feed.warnings
    feed.add((3, LATER))
    feed.run()

    assert (feed.ids, feed.watermark) == ([1, 2, 3], LATER)


def test_a_mistyped_future_cursor_can_be_corrected(follow, store):
    feed = follow(store, store, "merge")
    feed.add((1, "2206-01-01 00:00:00"))
    feed.run()
    store.run(f"UPDATE s SET at = '{T}'")

    assert feed.run().updated == 1


def test_local_time_ahead_of_utc_gives_no_warning(follow, store):
    feed = follow(store, store)
    feed.add((1, f"{datetime.now(UTC) + timedelta(hours=9):%F %T}"))
    feed.run()

    assert not feed.warnings
    assert feed.run().received == 0


def test_mixed_date_formats_in_sqlite_miss_no_row(follow, sqlite):
    sqlite.run("CREATE TABLE s (id int, at text)")
    feed = follow(sqlite, sqlite)
    feed.add((1, "2024-03-10T02:30:00"))
    feed.run()
    feed.add((2, "2024-03-10 09:00"), (3, "2024-03-09T23:00:00-08:00"), (4, "10/03/2024"), (5, 1710100000))
    feed.run()

    assert feed.run().received == 0
    assert (feed.ids, feed.watermark) == ([1, 2, 3, 4, 5], "2024-03-10 09:00:00")


def test_only_rows_near_the_top_are_hashed_and_old_states_go(follow, store, monkeypatch):
    hashed, hash_rows = [], hashes.hash_rows
    monkeypatch.setattr(hashes, "hash_rows", lambda rows: hashed.append(len(rows)) or hash_rows(rows))
    feed = follow(store, store, column="id", lookback=9)
    feed.add(*[(number, None) for number in range(1, 2001)])
    for _ in range(ledger.STATES_KEPT + 2):
        feed.run()

    assert hashed == [10]
    assert store.rows("SELECT count(state), count(*) FROM towpath_ledger WHERE stream LIKE 'acme/%'") == [
        (5, 7)
    ]


def test_a_new_source_column_duplicates_nothing_and_a_lost_one_fails(follow, store):
    feed = follow(store, store)
    feed.add((1, T))
    feed.run()
    store.run("ALTER TABLE s ADD extra int")
    assert feed.run().received == 0
    store.run("ALTER TABLE s DROP v")

    with pytest.raises(StepError, match="lost the column v"):
        feed.run()
    feed.set_watermark(T)
    feed.spec = feed.spec.model_copy(update={"exclude": ("v",)})
    assert feed.run().received == 0


def test_a_lost_table_or_another_cursor_asks_for_reset(follow, store):
    feed = follow(store, store)
    feed.add((1, T))
    feed.run()
    with pytest.raises(StepError, match=r"now follows id\. Reset"):
        follow(store, store, column="id").run()
    store.run("DROP TABLE t")

    assert feed.has_work()
    with pytest.raises(StepError, match=r"is gone.*Reset"):
        feed.run()
    feed.reset()
    assert feed.run().loaded == 1


def test_turning_a_full_append_incremental_duplicates_nothing(follow, store, steps):
    feed = follow(store, store)
    feed.add((1, T))
    steps.copy(store, store, table="s")

    with pytest.raises(StepError, match="append them again"):
        feed.run()


def test_mistaken_settings_are_named(follow, store):
    store.run(f"INSERT INTO s VALUES (1, '{T}', 'abc')")
    with pytest.raises(ValidationError, match="incremental replace"):
        follow(store, store, "replace")
    with pytest.raises(StepError, match="needs a unit"):
        follow(store, store, column="at", lookback=10).run()
    with pytest.raises(StepError, match="holds no times"):
        follow(store, store, column="v").run()


def test_checking_for_work_creates_nothing(follow, store, sqlite, tmp_path):
    assert follow(store, sqlite).has_work()
    assert follow(store, store).has_work()

    assert not (tmp_path / "lite.db").exists()
    assert not store.has_table("towpath_ledger")


def test_rows_are_taken_by_run_once_the_run_is_listed(follow, store):
    store.run("CREATE TABLE runs (n int, note text); ALTER TABLE s ADD run int")
    store.run(
        "INSERT INTO s (id, run) VALUES (1, 1), (2, 2), (3, 3), (4, 3); INSERT INTO runs (n) VALUES (1), (3)"
    )
    feed = follow(store, store, column="run", runs={"table": "runs", "column": "n"})
    feed.run()
    assert (feed.ids, feed.watermark, feed.has_work()) == ([1, 3, 4], "3", False)
    store.run("INSERT INTO runs (n) VALUES (2); UPDATE runs SET note = 'seen'")
    feed.run()

    assert feed.ids == [1, 2, 3, 4]


def test_deletions_follow_and_a_key_that_came_back_survives(follow, store):
    store.run("CREATE TABLE gone (id int, n int)")
    feed = follow(
        store, store, "merge", column="at", deletions={"query": "SELECT * FROM gone", "column": "n"}
    )
    feed.add((1, T), (2, T), (3, T))
    feed.run()
    store.run("DELETE FROM s WHERE id = 1; INSERT INTO gone VALUES (1, 1), (2, 2)")

    assert feed.has_work()
    feed.run()
    assert (feed.ids, feed.has_work(), feed.run().deleted) == ([2, 3], False, 0)


def test_postgresql_never_rounds_an_arrays_elements(steps, postgres):
    postgres.run("CREATE TABLE t (id int, v numeric(5,2)[])")

    steps.load('id,v\n1,"{1.50,2.250}"\n2,"{1,1.005}"\n', postgres, tolerate=50)

    assert [(reject.line, reject.code) for reject in steps.rejects] == [(3, "lost_digits")]


@pytest.mark.parametrize("lookback", [None, "1m"])
def test_the_hour_that_repeats_in_autumn_is_not_missed(follow, store, lookback):
    feed = follow(store, store, column="at", lookback=lookback)
    feed.add((1, "2024-11-03 01:00:30"), (2, "2024-11-03 01:59:59"))
    feed.run()
    feed.add((3, "2024-11-03 01:00:01"))
    feed.run()

    assert feed.ids == [1, 2, 3]


def test_an_emptied_target_stops_the_step_until_someone_decides(follow, store):
    feed = follow(store, store)
    feed.add((1, T))
    feed.run()
    store.run("DELETE FROM t")
    assert feed.has_work()
    with pytest.raises(StepError, match="is empty"):
        feed.run()
    feed.reset()
    feed.run()
    assert feed.ids == [1]

    store.run("DELETE FROM t")
    feed.set_watermark(T)
    feed.add((2, LATER))
    feed.run()
    assert feed.ids == [2]

    store.run("DELETE FROM t")
    assert follow(store, store, column="at", drained=True).run().loaded == 0


def test_a_user_who_may_only_insert_can_append(follow, sqlite, postgres, make_store):
    role = f"writer_{uuid4().hex}"
    postgres.run(f"CREATE ROLE {role} LOGIN PASSWORD 'writer'; GRANT CREATE ON SCHEMA public TO {role}")
    postgres.run(f"CREATE TABLE t (id int, at timestamp); GRANT INSERT ON t TO {role}")
    sqlite.run("CREATE TABLE s (id int, at timestamp)")
    feed = follow(sqlite, make_store("w", url=f"postgresql://{role}:writer@{postgres.url.partition('@')[2]}"))
    for row in (1, T), (2, LATER):
        feed.add(row)
        assert feed.run().loaded == 1
