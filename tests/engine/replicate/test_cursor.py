"""A replicate step with `changes: cursor`."""

import json
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from apps.engine.connectors import connect_database
from apps.engine.definition.reset import ResetSpec
from apps.engine.definition.undo import UndoSpec
from apps.engine.errors import StepError
from apps.engine.incremental import cursor, replica, rows
from apps.engine.job import UndoRetention, Window
from apps.engine.steps import reset, undo
from tests.support.replicas import Mirror

OLD, NEW, NEWER = "2024-01-01 00:00:00", "2024-06-01 00:00:00", "2024-07-01 00:00:00"
FULL = "Comparing all rows"


class Table(Mirror):
    """A table `t` of five rows, a day apart, that has been replicated once."""

    def __init__(self, steps, source, target, **options):
        self.steps, self.source, self.target = steps, source, target
        moment = "datetime NULL" if source.system == "mysql" else "timestamp"
        source.run(f"CREATE TABLE t (id int PRIMARY KEY, v text, seen {moment})")
        source.run(
            "INSERT INTO t VALUES " + ", ".join(f"({n}, 'a', '2024-02-0{n} 10:00:00')" for n in range(1, 6))
        )
        self.define(**options)
        self.load()

    def define(self, **options):
        options = {"changes": "cursor", "cursor": ["changed", "seen"]} | options
        super().__init__(self.steps, self.source, self.target, **options)

    def load(self, **details):
        self.counts = self.run_table("t", **details)
        return self.counts.inserted, self.counts.updated, self.counts.deleted

    @property
    def log(self):
        return "\n".join(message.text for message in self.jobs["t"].monitor.messages)

    @property
    def watermark(self):
        return self.results["t"].marks[0].after

    @property
    def is_equal(self):
        sql = "SELECT id, v FROM t ORDER BY id"
        return list(self.source.rows(sql)) == list(self.target.rows(sql))

    @property
    def state(self):
        with connect_database(self.target.endpoint) as database:
            stream = f"{self.jobs['t'].stream} > {database.locate('t')}"
            return database.open_ledger().read_latest(stream).state


@pytest.fixture
def table(steps, sqlite, make_store):
    return Table(steps, sqlite, make_store("copy"))


def check_every_kind_of_change(table):
    table.source.run(f"UPDATE t SET v = 'b', seen = '{NEW}' WHERE id = 1")
    table.source.run(f"INSERT INTO t VALUES (6, 'new', '{NEW}'), (7, 'old', '{OLD}'), (8, 'none', NULL)")
    table.source.run("DELETE FROM t WHERE id = 2")
    table.source.run("UPDATE t SET id = 9 WHERE id = 3")

    assert table.load() == (4, 1, 2)
    assert (table.counts.received, table.watermark, table.is_equal) == (5, NEW, True)
    assert FULL not in table.log
    assert not table.jobs["t"].monitor.warnings
    state = table.state
    assert table.load() == (0, 0, 0)
    assert (table.counts.received, table.state) == (0, state)


def test_one_run_finds_every_kind_of_change(steps, route):
    check_every_kind_of_change(Table(steps, *route))


def test_a_change_that_moves_no_cursor_waits_for_the_daily_comparison(table, monkeypatch):
    table.source.run("UPDATE t SET v = 'quiet' WHERE id = 1")
    assert table.load() == (0, 0, 0)
    table.source.run(f"UPDATE t SET v = 'b', seen = '{NEW}' WHERE id = 2")
    table.target.run(f"UPDATE t SET v = 'ahead', seen = '{NEWER}' WHERE id = 3")

    monkeypatch.setattr(replica, "time", SimpleNamespace(time=lambda: time.time() + 25 * 3600))

    assert table.load() == (0, 3, 0)
    assert (table.counts.received, table.watermark, table.is_equal) == (5, NEW, True)
    assert "over a day ago" in table.log
    table.load()
    assert (table.counts.received, FULL in table.log) == (0, False)


@pytest.mark.parametrize(
    ("definition", "reason"),
    [
        ("id int PRIMARY KEY, other int", "it has no column seen"),
        ("id int, seen int", "it has no key"),
        ("id int PRIMARY KEY, seen text", "seen holds no times"),
    ],
)
def test_a_table_that_cannot_follow_a_cursor_is_compared(steps, sqlite, make_store, definition, reason):
    value = "'x'" if "text" in definition else "1"
    sqlite.run(f"CREATE TABLE t ({definition}); INSERT INTO t VALUES (1, {value}), (2, {value})")
    mirror = Mirror(steps, sqlite, make_store("copy"), changes="cursor", cursor=["seen"])
    mirror.run()
    sqlite.run("UPDATE t SET id = 3 WHERE id = 1")

    assert mirror.run() == {"t": (1, 0, 1)}
    assert any(reason in message.text for message in mirror.jobs["t"].monitor.messages)


def move_source(table):
    endpoint = table.steps.endpoints[table.source.name]
    table.source.run(f"VACUUM INTO '{endpoint.path}.moved'")
    table.steps.endpoints[table.source.name] = replace(endpoint, path=f"{endpoint.path}.moved")


def switch_to_compare_and_back(table):
    table.define(changes="compare", cursor=[])
    table.load()
    assert table.watermark is None
    table.target.run("UPDATE t SET v = 'x'")
    table.define()


UPSETS = {
    "dropped": lambda table: table.target.run("DROP TABLE t"),
    "emptied": lambda table: table.target.run("DELETE FROM t"),
    "recreated": lambda table: table.target.run("DROP TABLE t; CREATE TABLE t (id int PRIMARY KEY, v text)"),
    "lost a column": lambda table: table.target.run("ALTER TABLE t DROP COLUMN v"),
    "new column": lambda table: table.source.run("ALTER TABLE t ADD COLUMN w int DEFAULT 1"),
    "another cursor": lambda table: table.source.run("ALTER TABLE t ADD COLUMN changed int DEFAULT 1"),
    "cursor of numbers": lambda table: table.source.run("UPDATE t SET seen = id"),
    "restored": lambda table: table.source.run(f"UPDATE t SET seen = '{OLD}' WHERE id = 5"),
    "lost its newest rows": lambda table: table.source.run("UPDATE t SET id = 6, seen = NULL WHERE id = 5"),
    "options": lambda table: table.define(tables={"t": {"where": "id > 0"}}),
    "moved": move_source,
    "switched": switch_to_compare_and_back,
    "reset": lambda table: table.steps.do(reset, ResetSpec(connection=table.target.name, prefix="acme/")),
}


@pytest.mark.parametrize("upset", UPSETS)
def test_what_would_stop_a_plain_copy_leads_to_one_full_comparison(table, upset):
    table.source.run("UPDATE t SET v = 'quiet' WHERE id = 1")
    UPSETS[upset](table)

    table.load()

    assert (FULL in table.log, table.counts.received, table.is_equal) == (True, 5, True)
    assert table.load() == (0, 0, 0)
    assert (FULL in table.log, table.counts.received) == (False, 0)


def test_a_lost_cursor_column_leads_to_comparing(table):
    table.source.run("ALTER TABLE t DROP COLUMN seen; UPDATE t SET v = 'b' WHERE id = 1")

    table.load()

    assert (table.is_equal, table.watermark) == (True, None)


def test_a_restore_is_found_although_the_source_has_passed_the_watermark_since(table):
    table.source.run(f"UPDATE t SET v = 'restored', seen = '{OLD}' WHERE id = 2")
    table.source.run(f"INSERT INTO t VALUES (6, 'new', '{NEW}')")

    assert table.load() == (1, 1, 0)
    assert table.is_equal


def test_the_watermark_goes_back_with_a_source_whose_cursor_is_not_loaded(steps, postgres, sqlite):
    table = Table(steps, postgres, sqlite, tables={"t": {"exclude": ["seen"]}})
    postgres.run(f"UPDATE t SET v = 'restored', seen = '{OLD}' WHERE id > 2")

    assert table.load() == (0, 3, 0)
    assert table.watermark == "2024-02-02 10:00:00"


@pytest.mark.parametrize("excluded", [[], ["seen"]])
def test_an_update_that_commits_late_is_loaded(steps, postgres, sqlite, excluded):
    table = Table(steps, postgres, sqlite, tables={"t": {"exclude": excluded}})
    with postgres.connect() as slow, slow.transaction():
        slow.execute(f"UPDATE t SET v = 'late', seen = '{NEW}' WHERE id = 1")
        postgres.run(f"UPDATE t SET seen = '{NEWER}' WHERE id = 2")
        table.load()

    assert table.load() == (0, 1, 0)
    assert (table.is_equal, FULL in table.log) == (True, False)


def test_a_row_whose_cursor_is_before_all_times_is_loaded(steps, postgres, make_store):
    table = Table(steps, postgres, make_store("copy", "postgresql"))
    postgres.run("INSERT INTO t VALUES (6, 'a', '-infinity')")
    assert table.load() == (1, 0, 0)

    postgres.run("UPDATE t SET seen = '0044-03-15 BC' WHERE id = 1")

    assert table.load() == (0, 1, 0)


def test_a_marked_row_is_unmarked_when_it_returns_with_its_old_cursor(steps, sqlite, postgres):
    table = Table(steps, sqlite, postgres, deletes="mark")
    sqlite.run("DELETE FROM t WHERE id = 1")
    assert (table.load(), table.load()) == ((0, 0, 1), (0, 0, 0))
    assert postgres.rows("SELECT id FROM t WHERE _deleted_at IS NOT NULL") == [(1,)]

    sqlite.run("INSERT INTO t VALUES (1, 'a', '2024-02-01 10:00:00')")
    table.load()

    assert (table.counts.loaded, FULL in table.log) == (1, False)
    assert postgres.rows("SELECT id FROM t WHERE _deleted_at IS NOT NULL") == []


def test_kept_rows_stay(steps, sqlite, make_store):
    table = Table(steps, sqlite, make_store("copy"), deletes="keep")
    sqlite.run("UPDATE t SET id = 9 WHERE id = 1")

    assert table.load() == (1, 0, 0)


@pytest.mark.parametrize("excluded", [[], ["seen"]])
def test_a_rejected_row_is_a_warning_until_it_loads(steps, sqlite, postgres, excluded):
    postgres.run("CREATE TABLE t (id int PRIMARY KEY, v text CONSTRAINT good CHECK (v <> 'bad'))")
    table = Table(steps, sqlite, postgres, max_error_percent=25, tables={"t": {"exclude": excluded}})
    sqlite.run("UPDATE t SET v = 'bad' WHERE id = 1")
    table.load(is_repair=True)

    table.load()
    assert (table.counts.failed, len(table.rejects)) == (1, 2)
    assert table.jobs["t"].monitor.warnings
    assert ("cannot be found by their cursor" in table.log, FULL in table.log) == (bool(excluded),) * 2
    assert table.counts.received == (5 if excluded else 1)

    postgres.run("ALTER TABLE t DROP CONSTRAINT good")
    assert table.load() == (0, 1, 0)
    table.load()
    assert (table.counts.received, table.jobs["t"].monitor.warnings) == (0, [])


def test_too_many_old_rows_to_read_again_lead_to_comparing(table, monkeypatch):
    monkeypatch.setattr(cursor, "MAX_REVISITED", 2)
    table.target.run("DELETE FROM t WHERE id < 4")

    assert table.load() == (3, 0, 0)
    assert "many rows below the watermark differ" in table.log


def test_the_state_stays_small_when_many_rows_share_a_cursor_value(table, monkeypatch):
    monkeypatch.setattr(rows, "MAX_REPLICA_HASHES", 100)
    table.source.run(
        "WITH RECURSIVE n(i) AS (SELECT 10 UNION ALL SELECT i + 1 FROM n WHERE i < 2009) "
        f"INSERT INTO t SELECT i, 'a', '{NEW}' FROM n"
    )
    assert table.load() == (2000, 0, 0)
    table.source.run("UPDATE t SET v = 'same second' WHERE id = 500")

    assert len(json.dumps(table.state)) < 3000
    assert table.load() == (0, 1, 0)


def test_mass_deletion_is_refused(table):
    table.source.run(
        "WITH RECURSIVE n(i) AS (SELECT 10 UNION ALL SELECT i + 1 FROM n WHERE i < 300) "
        f"INSERT INTO t SELECT i, 'a', '{OLD}' FROM n"
    )
    table.load()
    table.source.run("DELETE FROM t WHERE id >= 10")

    with pytest.raises(StepError, match="max_delete_percent"):
        table.load()


def test_a_range_deletes_nothing(table):
    table.source.run("DELETE FROM t WHERE id = 1; UPDATE t SET v = 'b'")

    assert table.load(window=Window("2024-02-02", "2024-02-04")) == (0, 2, 0)


def test_undo_restores_the_rows_and_the_state(table):
    before = table.state
    table.source.run(f"DELETE FROM t WHERE id = 1; UPDATE t SET v = 'b', seen = '{NEW}' WHERE id = 2")
    table.load(run_id=7, keeping=UndoRetention("acme/mirror/", 2))

    table.steps.do(undo, UndoSpec(connection=table.target.name, prefix="acme/mirror/", run=7))

    assert table.state == before
    assert table.load() == (0, 1, 1)
    assert FULL not in table.log


def test_a_replica_in_the_source_s_own_file(steps, sqlite):
    sqlite.run("CREATE TABLE t (id int PRIMARY KEY, seen timestamp)")
    sqlite.run(f"INSERT INTO t VALUES (1, '{OLD}'), (2, '{NEW}')")
    mirror = Mirror(
        steps, sqlite, sqlite, {"tables": ["t"]}, {"prefix": "c_"}, changes="cursor", cursor=["seen"]
    )
    mirror.run()
    sqlite.run("UPDATE t SET id = 3 WHERE id = 1")

    assert mirror.run() == {"t": (1, 0, 1)}


def test_a_source_that_is_reached_through_sqlalchemy(steps, postgres, sqlite, make_store):
    table = Table(steps, postgres, sqlite)
    make_store(postgres.name, url=postgres.url.replace("postgresql:", "sqlalchemy+postgresql+psycopg:"))
    table.load()

    check_every_kind_of_change(table)


def test_a_value_that_widens_a_column_leads_to_comparing(steps, sqlite, postgres):
    table = Table(steps, sqlite, postgres)
    sqlite.run(f"INSERT INTO t VALUES ('six', 'a', '{NEW}'); DELETE FROM t WHERE id = 1")

    assert table.load() == (1, 0, 1)
    assert "new values need other types" in table.log


def test_a_source_without_snapshots(steps, house, sqlite):
    house.run("CREATE TABLE t (id Int32, seen DateTime('UTC')) ENGINE = MergeTree ORDER BY id")
    house.run(f"INSERT INTO t VALUES (1, '{OLD}'), (2, '{NEW}')")
    mirror = Mirror(steps, house, sqlite, changes="cursor", cursor=["seen"], tables={"t": {"key": ["id"]}})
    mirror.run()
    house.run("ALTER TABLE t DELETE WHERE id = 1 SETTINGS mutations_sync = 1")
    house.run(f"INSERT INTO t VALUES (3, '{OLD}'), (4, '{NEWER}')")

    assert mirror.run() == {"t": (2, 0, 1)}
    assert mirror.jobs["t"].monitor.counts.received == 2
