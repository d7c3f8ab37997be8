import threading

import pytest

from apps.engine.connectors.postgresql import binary_copy
from apps.engine.connectors.sqlite.database import SQLite
from apps.engine.definition.undo import UndoSpec
from apps.engine.errors import StepError, Stopped
from apps.engine.job import Job, UndoRetention
from apps.engine.load import table
from apps.engine.steps import copy as copy_step
from apps.engine.steps import undo, verify
from tests.support.waiting import wait_for

LIVE = "_deleted_at IS NULL"
# Other tests prove the same on SQLite.
OTHER_SYSTEMS = ["postgres", "maria", "duck"]


def fill(store, rows, key="PRIMARY KEY"):
    store.run(f"CREATE TABLE s (id integer {key}, v text)")
    store.run("INSERT INTO s VALUES " + ", ".join(f"({number}, '{number}')" for number in range(1, rows + 1)))


def test_marks_follow_the_source_through_every_mode(sync, shop, sqlite):
    fill(shop, 4)
    copy = sync(shop, sqlite, plain=True)
    copy.run()
    shop.run("DELETE FROM s WHERE id > 1")

    assert copy.run(deletes="keep") == (0, 0, 0)
    assert copy.run(deletes="mark") == (0, 0, 3)
    assert copy.run(deletes="mark") == (0, 0, 0)
    assert copy.report() == (0, 0, 0, 0)
    shop.run("INSERT INTO s VALUES (2, '2')")
    assert copy.report() == (1, 0, 0, 0)
    assert copy.run(deletes="mark") == (0, 1, 0)
    shop.run("INSERT INTO s VALUES (3, 'back')")
    assert copy.run(deletes="keep") == (0, 1, 0)
    assert copy.list_rows("id, v", LIVE) == [(1, "1"), (2, "2"), (3, "back")]
    assert copy.run(deletes="remove") == (0, 0, 1)
    assert copy.list_rows("id") == [(1,), (2,), (3,)]


@pytest.mark.parametrize("warehouse", OTHER_SYSTEMS, indirect=True)
def test_a_table_with_no_key_is_a_multiset(sync, shop, warehouse):
    shop.run("CREATE TABLE s (a text, b text)")
    shop.run("INSERT INTO s VALUES ('x', ''), ('x', ''), ('x', ''), ('x', NULL), ('', 'x'), ('y', 'y')")
    copy = sync(shop, warehouse)
    assert copy.run() == (6, 0, 0)

    shop.run("DELETE FROM s WHERE rowid IN (1, 5); INSERT INTO s VALUES ('y', 'y'), ('X', '')")
    assert copy.run() == (2, 0, 2)
    assert copy.list_rows() == sorted(shop.rows("SELECT * FROM s"), key=repr)

    shop.run("DELETE FROM s WHERE a = 'x'")
    assert copy.run(deletes="mark") == (0, 0, 3)
    shop.run("INSERT INTO s VALUES ('x', ''); DELETE FROM s WHERE rowid = 6")
    assert copy.run(deletes="mark") == (0, 1, 1)
    assert copy.list_rows("a, b", LIVE) == [("X", ""), ("x", ""), ("y", "y")]
    assert len(copy.list_rows()) == 6


def test_zero_and_null_are_told_apart_in_any_order(sync, shop, postgres):
    shop.run("CREATE TABLE s (a integer); INSERT INTO s VALUES (0), (NULL)")
    postgres.run("CREATE TABLE t (a bigint); INSERT INTO t VALUES (NULL), (0)")

    assert sync(shop, postgres, deletes="keep").run() == (0, 0, 0)


def test_a_new_column_does_not_double_a_keyless_table_that_keeps_its_rows(sync, shop, sqlite):
    fill(shop, 3, key="")
    copy = sync(shop, sqlite, writing={"new_columns": "add"}, deletes="keep")
    copy.run()
    shop.run("ALTER TABLE s ADD COLUMN w text DEFAULT 'w'; DELETE FROM s WHERE id = 3")

    assert copy.run() == (0, 2, 0)
    assert copy.list_rows() == [(1, "1", "w"), (2, "2", "w"), (3, "3", None)]


def test_nulls_and_repeats_in_a_key_given_by_hand_are_removed(sync, shop, warehouse):
    shop.run("CREATE TABLE s (a integer, b text, v text); INSERT INTO s VALUES (1, 'a', 'x'), (1, 'A', 'y')")
    warehouse.run("CREATE TABLE t (a integer, b varchar(5), v text)")
    warehouse.run("INSERT INTO t VALUES (1, 'a', 'x'), (1, 'a', 'x'), (1, 'a', 'z'), (1, NULL, 'n')")
    copy = sync(shop, warehouse, writing={"key": ["a", "b"]}, plain=True)

    if warehouse.system == "sqlite":
        with pytest.raises(StepError, match="Several rows"):
            copy.run(deletes="mark")
    assert copy.run() == (1, 0, 3)
    assert copy.list_rows("a, b, v") == [(1, "A", "y"), (1, "a", "x")]


def test_the_last_of_a_repeated_key_wins_on_every_run(sync, steps, shop, sqlite):
    shop.run("CREATE TABLE s (id integer, v text); INSERT INTO s VALUES (1, 'a'), (1, 'b'), (2, 'c')")
    copy = sync(shop, sqlite, reading={"query": "SELECT * FROM s"}, writing={"key": ["id"]}, plain=True)

    assert [copy.run(), copy.run()] == [(2, 0, 0), (0, 0, 0)]
    shop.run("INSERT INTO s VALUES (1, 'a')")
    assert [copy.run(), copy.run()] == [(0, 1, 0), (0, 0, 0)]
    assert copy.list_rows() == [(1, "a"), (2, "c")]
    assert "give the query an ORDER BY" in steps.job.monitor.warnings[0]
    for query in ("SELECT * FROM s ORDER BY rowid", "SELECT * FROM s WHERE v <> 'b'"):
        assert copy.run(**{"from": {"connection": shop.name, "query": query}}) == (0, 0, 0)
        assert not steps.job.monitor.warnings


def test_a_rejected_row_keeps_its_earlier_version(sync, shop, sqlite):
    fill(shop, 4)
    sqlite.run("CREATE TABLE t (code integer PRIMARY KEY, v integer)")
    options = {"compute": {"code": "id * 10"}, "exclude": ["id"], "max_error_percent": 50}
    copy = sync(shop, sqlite, writing={"key": ["code"]}, plain=True, **options)
    copy.run()
    shop.run("UPDATE s SET v = 'bad' WHERE id = 2; DELETE FROM s WHERE id = 3")

    assert copy.report() == (0, 0, 1, 1)
    assert (copy.run(), copy.counts.failed) == ((0, 0, 1), 1)
    assert copy.list_rows() == [(10, 1), (20, 2), (40, 4)]


def test_a_rejected_row_keeps_its_earlier_version_under_a_key_that_no_cast_takes(sync, postgres):
    postgres.run("CREATE TABLE s (id date PRIMARY KEY, v text); INSERT INTO s VALUES ('0044-03-15 BC', '1')")
    copy = sync(postgres, postgres, cast={"v": "integer"}, max_error_percent=100, plain=True)
    assert copy.run() == (1, 0, 0)
    postgres.run("UPDATE s SET v = 'bad'")

    assert (copy.run(), copy.counts.failed) == ((0, 0, 0), 1)


def test_nothing_is_deleted_while_a_line_of_a_file_has_no_readable_key(sync, steps, sqlite):
    copy = sync("inbox", sqlite, reading={"path": "in.csv"}, writing={"key": ["id"]}, plain=True)
    file = steps.inbox / "in.csv"
    file.write_text("id,v\n1,1\n2,2\n3,3\n4,4\n5,5\n")
    copy.run()

    file.write_text("id,v\n1,1\n2,2,2\n3,3\n4,4\n")
    assert copy.run(max_error_percent=50) == (0, 0, 0)
    assert "the key cannot be read in 1 of" in steps.log
    file.write_text("id,v\n1,1\n2,two\n3,3\n4,4\n")
    assert copy.run(max_error_percent=50) == (0, 0, 1)
    assert copy.list_rows("id") == [(1,), (2,), (3,), (4,)]


def test_a_mass_change_of_keys_waits_for_the_limit_that_its_error_names(sync, shop, sqlite):
    fill(shop, 101)
    copy = sync(shop, sqlite, deletes="mark")
    copy.run()
    shop.run("UPDATE s SET id = -id WHERE id <= 51")

    with pytest.raises(StepError, match=r"51 of the 101 rows .* set `max_delete_percent: 51`"):
        copy.run()
    assert copy.list_rows("min(id), count(*)") == [(1, 101)]
    assert copy.run(max_delete_percent=51) == (51, 0, 51)
    shop.run("DELETE FROM s WHERE id = 101")
    assert copy.run() == (0, 0, 1)
    shop.run("DELETE FROM s")
    assert copy.run() == (0, 0, 100)


def test_only_the_net_loss_of_a_keyless_table_is_guarded(sync, shop, sqlite):
    fill(shop, 200, key="")
    copy = sync(shop, sqlite)
    copy.run()

    shop.run("UPDATE s SET v = 'new'")
    assert copy.run() == (200, 0, 200)
    shop.run("DELETE FROM s WHERE id > 99")
    with pytest.raises(StepError, match="101 of the 200 rows"):
        copy.run()


@pytest.mark.parametrize("warehouse", OTHER_SYSTEMS, indirect=True)
def test_a_scope_confines_marks_and_deletions_and_stamps_are_not_compared(sync, shop, warehouse):
    fill(shop, 4)
    ours, theirs = (
        sync(shop, warehouse, writing={"scope": {"customer": name}}, stamps={"run": "run_id"})
        for name in "ab"
    )
    assert theirs.run() == ours.run() == (4, 0, 0)
    shop.run("DELETE FROM s WHERE id > 2; UPDATE s SET v = 'new' WHERE id = 2")

    assert ours.run({"run_id": 7}, deletes="mark") == (0, 1, 2)
    assert ours.list_rows("id, run", f"customer = 'a' AND {LIVE}") == [(1, 0), (2, 7)]
    shop.run("INSERT INTO s VALUES (3, '3')")
    assert ours.run() == (0, 1, 1)
    assert ours.list_rows("id", "customer = 'a'") == ours.list_rows("id", f"customer = 'a' AND {LIVE}")
    assert ours.list_rows("count(*)", f"customer = 'b' AND run = 0 AND {LIVE}") == [(4,)]


def test_another_tenants_rows_are_not_taken_for_extra(sync, steps, shop, sqlite):
    fill(shop, 3)
    copy = sync(shop, sqlite, plain=True)
    copy.run()
    shop.run("DELETE FROM s WHERE id > 1")

    with pytest.raises(StepError, match="another tenant has loaded"):
        copy_step.run(copy.make_spec(), Job(steps.endpoints, stream="other/orders"))
    assert len(copy.list_rows()) == 3


@pytest.mark.parametrize("store", ["sqlite", "duck"])
def test_the_source_may_be_in_the_targets_file(request, sync, store):
    both = request.getfixturevalue(store)
    fill(both, 3)
    copy = sync(both, both, deletes="mark")
    assert copy.run() == (3, 0, 0)
    both.run("UPDATE s SET id = 4 WHERE id = 3")

    assert copy.run({"is_test_run": True}) == copy.run() == (1, 0, 1)
    assert copy.list_rows("id", LIVE) == [(1,), (2,), (4,)]


def test_a_parent_is_deleted_after_its_children_have_moved(sync, shop, postgres):
    shop.run("CREATE TABLE s (id integer PRIMARY KEY, boss integer); INSERT INTO s VALUES (1, NULL), (2, 1)")
    postgres.run("CREATE TABLE t (id integer PRIMARY KEY, boss integer REFERENCES t)")
    copy = sync(shop, postgres, plain=True)
    copy.run()
    shop.run("UPDATE s SET id = 3 WHERE id = 1; UPDATE s SET boss = 3 WHERE id = 2")

    assert copy.run() == (1, 1, 1)


def test_a_policy_that_forbids_deleting_fails_the_load(sync, shop, postgres, guest):
    fill(shop, 2, key="")
    postgres.run(
        "CREATE TABLE t (id bigint, v text); INSERT INTO t VALUES (9, '9'); "
        f"GRANT ALL ON t TO {guest.role}; ALTER TABLE t ENABLE ROW LEVEL SECURITY; "
        "CREATE POLICY see ON t FOR SELECT USING (true)"
    )

    with pytest.raises(StepError, match="row-level security or a trigger"):
        sync(shop, guest).run()


def test_rows_that_a_new_policy_hides_are_not_deleted(sync, postgres, guest, sqlite):
    fill(postgres, 2)
    postgres.run(f"GRANT SELECT ON s TO {guest.role}; CREATE POLICY few ON s USING (id = 1)")
    copy = sync(guest, sqlite, plain=True)
    copy.run()
    postgres.run("ALTER TABLE s ENABLE ROW LEVEL SECURITY")

    with pytest.raises(StepError, match="allow_filtered"):
        copy.run()
    assert copy.run(allow_filtered=True) == (0, 0, 1)


@pytest.mark.parametrize(("store", "key"), [("sqlite", ""), ("postgres", ""), ("postgres", "PRIMARY KEY")])
def test_undo_takes_back_marks_and_deletions(request, sync, steps, shop, store, key):
    target = request.getfixturevalue(store)
    fill(shop, 3, key)
    copy, states = sync(shop, target, deletes="mark"), []
    copy.run()
    changes = {
        "DELETE FROM s WHERE id > 1": "mark",
        "INSERT INTO s VALUES (2, '2'), (4, '4'); UPDATE s SET v = 'new' WHERE id = 1": "remove",
    }
    for run, (change, deletes) in enumerate(changes.items(), 1):
        states.append(copy.list_rows())
        shop.run(change)
        copy.run({"run_id": run, "keeping": UndoRetention("acme/", 9)}, deletes=deletes)

    for run in (2, 1):
        assert copy.list_rows() != states[-1]
        steps.do(undo, UndoSpec(connection=target.name, prefix="acme/", run=run))
        assert copy.list_rows() == states.pop()


@pytest.mark.parametrize(("store", "extra"), [("sqlite", "1, '1'"), ("postgres", "NULL, 'x'")])
def test_undo_brings_back_a_repeated_or_null_key(request, sync, steps, shop, store, extra):
    target = request.getfixturevalue(store)
    fill(shop, 3)
    target.run(f"CREATE TABLE t (id integer, v text); INSERT INTO t VALUES (1, '1'), (2, 'old'), ({extra})")
    copy = sync(shop, target, writing={"key": ["id"]}, plain=True)
    before = copy.list_rows()
    assert copy.run({"run_id": 1, "keeping": UndoRetention("acme/", 9)}) == (1, 1, 1)

    steps.do(undo, UndoSpec(connection=target.name, prefix="acme/", run=1))

    assert copy.list_rows() == before


def test_an_empty_table_is_filled_by_binary_copy(sync, postgres, monkeypatch):
    tables, relay = [], binary_copy.relay
    monkeypatch.setattr(binary_copy, "relay", lambda *given: tables.append(given[3].name) or relay(*given))
    fill(postgres, 3)
    copy = sync(postgres, postgres, deletes="mark")

    assert [copy.run(), copy.run()] == [(3, 0, 0), (0, 0, 0)]
    assert tables == ["t"]


@pytest.mark.parametrize("deletes", ["mark", "keep"])
def test_two_keys_that_the_target_takes_for_one_fail_the_load(sync, shop, sqlite, deletes):
    shop.run("CREATE TABLE s (id text PRIMARY KEY, v text); INSERT INTO s VALUES ('a', '1'), ('b', '2')")
    sqlite.run("CREATE TABLE t (id text COLLATE NOCASE PRIMARY KEY, v text) WITHOUT ROWID")
    sqlite.run("INSERT INTO t VALUES ('gone', '0')")
    copy = sync(shop, sqlite, deletes=deletes, writing={"new_columns": "add"})
    copy.run()
    shop.run("UPDATE s SET id = 'B' WHERE id = 'b'")
    assert [any(copy.run()), any(copy.run())] == [True, False]
    shop.run("INSERT INTO s VALUES ('A', '3')")

    with pytest.raises(StepError, match="takes for the same"):
        copy.run()
    assert copy.list_rows("id, v", "id <> 'gone'") == [("B", "2"), ("a", "1")]


def test_two_new_keys_that_the_target_takes_for_one_fail_the_load(sync, shop, postgres):
    shop.run("CREATE TABLE s (id text); INSERT INTO s VALUES ('1.0'), ('1.00')")
    postgres.run("CREATE TABLE t (id numeric PRIMARY KEY)")
    copy = sync(shop, postgres, plain=True)

    for _ in ("into an empty table", "by comparing"):
        with pytest.raises(StepError, match="takes for the same"):
            copy.run()
        postgres.run("INSERT INTO t SELECT count(*) + 5 FROM t")


def test_a_key_may_be_the_scope_alone(sync, shop, sqlite):
    shop.run("CREATE TABLE s (total integer); INSERT INTO s VALUES (1)")
    copy = sync(shop, sqlite, writing={"key": ["day"], "scope": {"day": "monday"}}, plain=True)
    copy.run()
    shop.run("UPDATE s SET total = 2")

    assert (copy.report(), copy.run()) == ((0, 1, 0, 0), (0, 1, 0))


def test_verify_and_repair_leave_a_tables_own_deleted_at_alone(sync, steps, shop, sqlite):
    fill(shop, 2)
    sqlite.run("CREATE TABLE t (id integer PRIMARY KEY, v text, _deleted_at text)")
    sqlite.run("INSERT INTO t VALUES (1, '1', 'monday'), (2, 'wrong', 'monday')")
    copy = sync(shop, sqlite, deletes="keep", plain=True)

    found = steps.do(verify, copy.make_spec())["verification"]
    assert (found["missing"], found["different"]) == (0, 1)
    assert copy.run({"is_repair": True}) == (0, 1, 0)
    assert sqlite.rows("SELECT * FROM t") == [(1, "1", "monday"), (2, "2", "monday")]


@pytest.mark.parametrize(("deletes", "event"), [("remove", "DELETE"), ("mark", "UPDATE")])
def test_a_trigger_that_ignores_a_deletion_fails_the_load(sync, shop, sqlite, deletes, event):
    fill(shop, 1)
    sqlite.run(
        "CREATE TABLE t (id integer PRIMARY KEY, v text) WITHOUT ROWID; INSERT INTO t VALUES (9, '9'); "
        f"CREATE TRIGGER frozen BEFORE {event} ON t BEGIN SELECT RAISE(IGNORE); END"
    )

    with pytest.raises(StepError, match="or a trigger keeps rows"):
        sync(shop, sqlite, plain=True).run(deletes=deletes)


def test_a_connector_that_cannot_compare_says_so(sync, shop, sqlite, monkeypatch):
    fill(shop, 1)
    copy = sync(shop, sqlite, plain=True)
    copy.run()
    monkeypatch.delattr(SQLite, "read_stored")
    monkeypatch.setattr(table, "TARGET_SYSTEMS", ())

    with pytest.raises(StepError, match="connection lite cannot be compared"):
        copy.run()


def test_mark_refuses_a_source_that_has_the_column(sync, shop, sqlite):
    shop.run("CREATE TABLE s (id integer PRIMARY KEY, _deleted_at text); INSERT INTO s VALUES (1, 'x')")
    copy = sync(shop, sqlite)

    with pytest.raises(StepError, match="`rename`"):
        copy.run(deletes="mark")
    assert copy.run(deletes="mark", rename={"_deleted_at": "gone_at"}) == (1, 0, 0)


@pytest.mark.parametrize("cause", ["stop", "lost source"])
def test_a_blocked_read_of_the_target_ends_with_the_step(sync, steps, postgres, background, cause):
    postgres.run(
        "CREATE VIEW t AS SELECT id, v FROM (VALUES (1, '1'), (2, '2')) r(id, v) WHERE id = 1 "
        "UNION ALL SELECT 3, pg_sleep(600)::text"
    )
    reading = {"query": "SELECT 1 AS id, pg_sleep(600)::text AS v"}
    copy = sync(postgres, postgres, reading, {"key": ["id"]}, plain=True)
    job = steps.prepare()
    running = background(copy_step.run, copy.make_spec(), job)
    sleeping = "FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()"
    wait_for(lambda: len(postgres.rows(f"SELECT 1 {sleeping} AND query LIKE 'COPY%'")) == 2)

    if cause == "stop":
        job.monitor.stop()
    else:
        postgres.run(f"SELECT pg_terminate_backend(pid) {sleeping} AND query LIKE '%pg_sleep%'")

    with pytest.raises(Stopped if cause == "stop" else StepError):
        running.result()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("towpath-target")]
    wait_for(lambda: not postgres.rows(f"SELECT 1 {sleeping}"))
