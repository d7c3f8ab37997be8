"""What changes a table's rows without the log showing it, and what must never be published."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from apps.engine.cdc.postgresql import publication
from apps.engine.definition.copy import SourceSpec
from apps.engine.errors import SourceMoved
from tests.support.replicas import Mirror, staying_connected
from tests.support.waiting import wait_for

ALTERATIONS = {
    "VACUUM FULL t": "",
    "CLUSTER tree USING tree_pkey": "",
    "ANALYZE; REINDEX TABLE t; CREATE INDEX ON t (v); GRANT SELECT ON t TO PUBLIC": "",
    "ALTER TABLE t ALTER v TYPE int USING v + 1": "t",
    "ALTER TABLE t ADD w int DEFAULT 1": "t",
    "ALTER TABLE t DROP w, ADD w int": "t",
    "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'": "t",
    "ALTER TYPE pair ADD ATTRIBUTE n int": "t",
    "ALTER PUBLICATION {0} DROP TABLE t; ALTER PUBLICATION {0} ADD TABLE t": "t",
    "ALTER PUBLICATION {0} SET (publish = 'insert')": "t tree",
    "ALTER PUBLICATION {0} SET (publish = 'insert'); "
    "ALTER PUBLICATION {0} SET (publish = 'insert, update, delete, truncate')": "t tree",
    "CREATE TABLE u (LIKE t INCLUDING ALL); ALTER TABLE t RENAME TO old; ALTER TABLE u RENAME TO t": "t",
    "ALTER TABLE tree DETACH PARTITION one; ALTER TABLE tree ATTACH PARTITION one FOR VALUES IN (1)": "tree",
    "CREATE TABLE two PARTITION OF tree FOR VALUES IN (2)": "tree",
    "DROP TABLE one": "tree",
}
WAITING = "SELECT FROM pg_locks WHERE relation = %s::regclass AND NOT granted"
TREE = """
    CREATE TABLE tree (id int PRIMARY KEY) PARTITION BY LIST (id);
    CREATE TABLE one PARTITION OF tree FOR VALUES IN (1);
"""


def test_the_shape_changes_with_whatever_the_log_does_not_show(postgres, follow):
    postgres.run(f"""
        CREATE TYPE mood AS ENUM ('sad'); CREATE TYPE pair AS (moods mood[]); CREATE DOMAIN pairs AS pair[];
        CREATE TABLE t (id int PRIMARY KEY, v int, deep pairs); {TREE}
    """)
    reader = follow(postgres, "t tree")
    reader.poll()

    with staying_connected(postgres):
        for sql, altered in ALTERATIONS.items():
            assert reader.poll(sql.format(reader.options.name)) == dict.fromkeys(
                altered.split(), "altered"
            ), sql
            assert not reader.obstacles
        assert reader.poll("INSERT INTO t VALUES (1); DELETE FROM t WHERE id = 1") == {"t": {"1"}}
    assert reader.list_published() == {"t", "two"}


def test_only_tables_whose_updates_go_on_working_are_published(postgres, follow, monkeypatch):
    monkeypatch.setattr(publication, "LOCK_TIMEOUT", "10ms")
    postgres.run(f"""
        CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE keyless (id int);
        CREATE TABLE busy (LIKE t INCLUDING ALL);
        CREATE TABLE deferred (id int PRIMARY KEY DEFERRABLE);
        CREATE TABLE parent (id int PRIMARY KEY); CREATE TABLE heir () INHERITS (parent);
        CREATE UNLOGGED TABLE scratch (id int PRIMARY KEY); CREATE VIEW seen AS TABLE t;
        {TREE} ALTER TABLE one REPLICA IDENTITY NOTHING
    """)
    reader = follow(postgres, "t keyless deferred parent scratch seen tree")
    reader.poll()
    reader.tables.append("busy")
    with postgres.connect() as other:
        other.execute("BEGIN; LOCK busy IN SHARE MODE")
        reader.poll()

    assert reader.list_published() == {"t"}
    fails = "so publishing it would make its UPDATEs fail"
    assert reader.obstacles == {
        "keyless": "it has no primary key",
        "deferred": f"it has no usable replica identity, {fails}",
        "parent": f"its child table public.heir has no primary key, {fails}",
        "scratch": "it is unlogged",
        "seen": "it is a view",
        "tree": f"its partition public.one has no usable replica identity, {fails}",
        "busy": "it could not be locked to publish it, which the next run will try again",
    }
    monkeypatch.setattr(publication, "LOCK_TIMEOUT", "1min")
    with ThreadPoolExecutor(1) as pool, postgres.connect() as migration:
        migration.execute("BEGIN; ALTER TABLE busy REPLICA IDENTITY NOTHING")
        run = pool.submit(reader.poll)
        wait_for(lambda: migration.execute(WAITING, ["busy"]).rowcount)
        migration.execute("COMMIT")
        run.result()
    assert reader.list_published() == {"t"}
    reader.poll("ALTER TABLE one REPLICA IDENTITY DEFAULT; ALTER TABLE busy REPLICA IDENTITY DEFAULT")
    assert reader.list_published() == {"t", "busy", "one"}

    postgres.run("ALTER TABLE t DROP CONSTRAINT t_pkey")
    reader.log.unpublish_keyless()
    postgres.run("UPDATE t SET id = 1")
    assert reader.list_published() == {"busy", "one"}
    reader.tables.remove("busy")
    reader.poll("ALTER TABLE one REPLICA IDENTITY NOTHING")
    assert reader.list_published() == set()


def test_a_keyless_table_has_cheap_signs_of_change(postgres, follow):
    postgres.run("CREATE TABLE t (v int); INSERT INTO t VALUES (1); CREATE VIEW seen AS TABLE t")
    reader = follow(postgres, "t seen")

    def read_signs():
        with reader.snapshot() as log:
            return reader.logged["t"].hint, *map(log.fingerprint, reader.names)

    hint, fingerprint, of_view = read_signs()
    assert (reader.logged["seen"].hint, of_view) == ("", "")
    postgres.run("VACUUM FREEZE t")
    assert read_signs()[1] == fingerprint
    wait_for(lambda: postgres.rows("SELECT 1 FROM pg_stat_user_tables WHERE n_tup_ins = 1"))
    hint = read_signs()[0]

    postgres.run("UPDATE t SET v = 2")

    assert read_signs()[1] != fingerprint
    wait_for(lambda: read_signs()[0] != hint)


def test_a_table_that_is_emptied_or_swapped_after_the_snapshot_is_noticed(postgres, follow):
    postgres.run(f"CREATE TABLE t (id int PRIMARY KEY, v int); CREATE TABLE u (LIKE t INCLUDING ALL); {TREE}")
    reader = follow(postgres, "t tree")

    def read_all(log):
        for table in reader.tables:
            rows = reader.source.read(SourceSpec(connection="pg", table=table), {})
            rows.keeps_snapshot = True
            rows.select({"id": None})
            list(rows.batches())
        log.check_snapshot(reader.names)

    for sql in (
        "TRUNCATE t",
        "ALTER TABLE t DROP v, ADD v int",
        "ALTER TABLE t RENAME TO old; ALTER TABLE u RENAME TO t",
        "ALTER TABLE tree DETACH PARTITION one",
    ):
        with reader.snapshot() as log:
            postgres.run(sql)
            with pytest.raises(SourceMoved):
                read_all(log)
    with reader.snapshot() as log:
        postgres.run("INSERT INTO t VALUES (1); CREATE INDEX ON t (v); ANALYZE t")
        read_all(log)


def test_comparing_behind_a_truncate_and_reload_deletes_nothing(steps, postgres, sqlite):
    postgres.run("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    mirror = Mirror(steps, postgres, sqlite)
    item = mirror.list_items()["t"]
    mirror.run_table("t", item=item)

    with ThreadPoolExecutor(1) as pool, postgres.connect() as loader:
        loader.execute("BEGIN; TRUNCATE t; INSERT INTO t VALUES (1), (2)")
        run = pool.submit(mirror.run_table, "t", item=item)
        wait_for(lambda: loader.execute(WAITING, ["t"]).rowcount)
        loader.execute("COMMIT")
        run.result()

    assert sqlite.rows("SELECT id FROM t") == [(1,), (2,)]
