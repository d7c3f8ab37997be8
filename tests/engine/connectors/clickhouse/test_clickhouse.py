"""The parts of the contract that ClickHouse declares, and what it needs because it has no transactions."""

import shutil

import pytest

from apps.engine import ledger
from apps.engine.connectors import check_connection, connect
from apps.engine.connectors.clickhouse.session import Session
from apps.engine.definition.check import CheckSpec
from apps.engine.definition.copy import CopySpec
from apps.engine.endpoints import parse_url
from apps.engine.errors import CommitInDoubt, StepError, Stopped
from apps.engine.steps import check, copy


@pytest.fixture
def feed(follow, sqlite, house):
    sqlite.run("CREATE TABLE s (id int, at timestamp)")
    made = follow(sqlite, house)
    made.add((1, "2024-01-01 00:00:00"))
    made.run()
    made.add((2, "2024-01-02 00:00:00"))
    return made


def list_tables(house):
    return {name for (name,) in house.rows("SELECT name FROM system.tables WHERE database = database()")}


def interrupt(monkeypatch, verb, action, *, after=False):
    """Do something once, beside the first statement that starts with a verb."""
    query = Session.query

    def watched(session, sql, **parameters):
        if not sql.startswith(verb):
            return query(session, sql, **parameters)
        monkeypatch.setattr(Session, "query", query)
        if after:
            query(session, sql, **parameters)
        action()
        return [] if after else query(session, sql, **parameters)

    monkeypatch.setattr(Session, "query", watched)


def lose_connection():
    raise StepError("connection_failed", "Lost.")


def test_append_keeps_partitions_and_replace_swaps_them(steps, house):
    house.run("CREATE TABLE t (id Int32) ENGINE = MergeTree PARTITION BY id % 2 ORDER BY id")
    steps.load("id\n1\n2\n", house)
    steps.load("id\n1\n3\n", house)
    assert house.rows("SELECT id FROM t ORDER BY id") == [(1,), (1,), (2,), (3,)]
    assert steps.load("id\n9\n", house, mode="replace").deleted == 4
    assert house.rows("SELECT id FROM t") == [(9,)]
    assert list_tables(house) == {"t", "towpath_ledger"}
    assert check_connection(house.endpoint).startswith("ClickHouse")
    with connect(house.endpoint) as connector:
        assert connector.list_sources() == ["t"]


def test_values_that_the_server_would_alter_are_rejected(steps, house):
    house.run(
        "CREATE TABLE t (n UInt8, big UInt64, d Date, e Enum8('a' = 1), m Decimal(4, 1), "
        "at DateTime('Asia/Tokyo')) ENGINE = MergeTree ORDER BY n"
    )
    good = ["255", "18446744073709551615", "2024-01-01", "a", "1.5", "2024-01-01 00:00:00+00"]
    bad = ["256", "-1", "1969-12-31", "b", "1.55", "2200-01-01 00:00:00+00"]
    lines = [good, *([*good[:n], value, *good[n + 1 :]] for n, value in enumerate(bad))]
    steps.load("n,big,d,e,m,at\n" + "\n".join(map(",".join, lines)), house, tolerate=100)
    assert [reject.column for reject in steps.rejects] == ["n", "big", "d", "e", "m", "at"]
    assert house.rows("SELECT * FROM t") == [(255, 2**64 - 1, "2024-01-01", "a", 1.5, "2024-01-01 09:00:00")]


@pytest.mark.parametrize(
    ("table", "mode", "code"),
    [
        ("(id Int32) ENGINE = Log", "append", "unsafe_target"),
        ("(id Array(IPv4)) ENGINE = MergeTree ORDER BY ()", "append", "unsupported_type"),
        ("(id Int32) ENGINE = MergeTree ORDER BY id", "merge", "not_supported"),
        ("(id Int32, CONSTRAINT c CHECK id < 2) ENGINE = MergeTree ORDER BY id", "append", "violated"),
    ],
)
def test_what_cannot_be_loaded_safely_leaves_nothing(steps, house, table, mode, code):
    house.run(f"CREATE TABLE t {table}")
    with pytest.raises(StepError) as caught:
        steps.load("id\n1\n2\n", house, mode=mode, key=["id"] * (mode == "merge"))
    assert caught.value.code.startswith(code)
    assert house.rows("SELECT * FROM t") == []
    assert list_tables(house) == {"t", "towpath_ledger"}


def test_watermark_and_resets(feed):
    assert feed.run().loaded == 1
    assert not feed.has_work()
    assert feed.reset("t").deleted == 2
    assert feed.ids == []
    feed.run()
    feed.reset()
    assert feed.run().loaded == 2
    assert list_tables(feed.target) == {"t", "towpath_ledger"}


def test_it_is_read_from_a_watermark_and_by_query(follow, steps, house, sqlite):
    house.run("CREATE TABLE s (id Int32, at DateTime('UTC'), v String) ENGINE = MergeTree ORDER BY id")
    feed = follow(house, sqlite)
    for row in (1, "2024-01-01 00:00:00"), (2, "2024-01-01 00:00:00"):
        feed.add(row)
        assert feed.run().loaded == 1
    assert feed.ids == [1, 2]
    query = "SELECT unhex(arrayJoin(['61', 'ff'])) AS v"
    steps.copy(house, sqlite, to="q", query=query, options={"max_error_percent": 50})
    assert (sqlite.rows("SELECT v FROM q"), steps.rejects[0].code) == ([("a",)], "stray_bytes")


@pytest.mark.parametrize("settled", [True, False])
@pytest.mark.parametrize(("verb", "after"), [("RENAME", False), ("RENAME", True), ("ALTER", True)])
def test_a_worker_lost_while_publishing_loads_each_row_once(feed, monkeypatch, verb, after, settled):
    interrupt(monkeypatch, verb, lose_connection, after=after)
    with pytest.raises(CommitInDoubt):
        feed.run()
    claim, outcome = feed.steps.job.claim, "done" if after else "fenced"
    if settled:
        assert ledger.settle(feed.target.endpoint, claim).outcome == outcome
    feed.run()
    assert feed.ids == [1, 2]
    assert ledger.settle(feed.target.endpoint, claim).outcome == outcome
    assert list_tables(feed.target) == {"t", "towpath_ledger"}


@pytest.mark.parametrize("verb", ["CREATE TABLE", "RENAME"])
def test_a_frozen_worker_is_fenced(feed, monkeypatch, verb):
    interrupt(monkeypatch, verb, lambda: ledger.settle(feed.target.endpoint, feed.steps.job.claim))
    with pytest.raises((StepError, CommitInDoubt)):
        feed.run()
    assert feed.ids == [1]
    assert ledger.settle(feed.target.endpoint, feed.steps.job.claim).outcome == "fenced"


def test_stop_leaves_nothing(feed, monkeypatch):
    interrupt(monkeypatch, "CREATE TABLE", lambda: feed.steps.job.monitor.stop(), after=True)
    with pytest.raises(Stopped):
        feed.run()
    assert (feed.ids, list_tables(feed.target)) == ([1], {"t", "towpath_ledger"})


def test_a_worker_frozen_between_partitions_has_its_load_finished(steps, house, monkeypatch):
    house.run("CREATE TABLE t (id Int32) ENGINE = MergeTree PARTITION BY id % 3 ORDER BY id")
    outcomes = []

    def settle():
        outcomes.append(ledger.settle(house.endpoint, steps.job.claim).outcome)

    interrupt(monkeypatch, "ALTER", settle, after=True)
    steps.load("id\n1\n2\n3\n", house)
    assert (outcomes, house.rows("SELECT id FROM t ORDER BY id")) == (["done"], [(1,), (2,), (3,)])


@pytest.mark.parametrize("verb", ["CREATE TABLE", "RENAME", "ALTER"])
def test_an_append_leaves_other_writers_their_table(feed, monkeypatch, verb):
    # An insert that is under way holds the table by its UUID, whatever takes its name meanwhile.
    identify = "SELECT uuid FROM system.tables WHERE database = database() AND name = 't'"
    before = feed.target.rows(identify)
    interrupt(monkeypatch, verb, lambda: feed.target.run("INSERT INTO t (id) VALUES (7)"), after=True)
    feed.run()
    assert (feed.ids, feed.target.rows(identify)) == ([1, 2, 7], before)


def test_a_replace_keeps_what_was_written_at_the_last_moment(steps, house, monkeypatch):
    steps.load("id\n1\n", house)
    interrupt(monkeypatch, "EXCHANGE", lambda: house.run("INSERT INTO t VALUES (7)"))
    steps.load("id\n2\n", house, mode="replace")
    [kept] = list_tables(house) - {"t", "towpath_ledger"}
    assert kept in steps.job.monitor.warnings[0]


def test_an_emptied_table_is_noticed(feed):
    feed.target.run("TRUNCATE TABLE t")
    with pytest.raises(StepError, match="is empty"):
        feed.run()


def test_sql_runs_only_outside_a_transaction_and_settles_as_open(steps, house):
    steps.load("id\n1\n", house)
    script = "INSERT INTO t SELECT :n; ALTER TABLE t DELETE WHERE id = 1; SELECT sum(id) AS total FROM t"
    with pytest.raises(StepError, match="transaction: false"):
        steps.sql(house, script)
    steps.prepare(parameters={"n": 5})
    steps.sql(house, script, transaction=False)
    assert steps.result.outputs["total"] == 5
    assert ledger.settle(house.endpoint, steps.job.claim).outcome == "done"
    with pytest.raises(StepError, match="stays"):
        steps.sql(house, "INSERT INTO t VALUES (6); DROP TABLE absent", transaction=False)
    assert ledger.settle(house.endpoint, steps.job.claim).outcome == "open"


def test_the_guard_refuses_a_private_address(house):
    with pytest.raises(StepError, match="private address"):
        check_connection(parse_url("house", house.url))


def test_chinook_comes_back_exact(steps, make_store, house, shared_data):
    original, back = make_store("original"), make_store("back")
    shutil.copyfile(shared_data / "chinook" / "Chinook_Sqlite.sqlite", original.endpoint.path)
    tables = [name for (name,) in original.rows("SELECT name FROM sqlite_master WHERE type = 'table'")]
    assert len(tables) == 11
    for table in tables:
        steps.copy(original, house, table=table, to=table, mode="replace")
        steps.copy(house, back, table=table, to=table)
        everything = f"SELECT * FROM {table} ORDER BY 1, 2"
        assert back.rows(everything) == original.rows(everything)


def test_only_the_latest_states_are_kept(feed):
    for _ in range(ledger.STATES_KEPT):
        feed.run()
    kept = "FROM towpath_ledger FINAL WHERE state != '' AND startsWith(stream, 'acme/')"
    states = feed.target.rows(f"SELECT min(seq), max(seq) {kept}")
    assert (states, feed.ids) == ([(2, ledger.STATES_KEPT + 1)], [1, 2])


def test_emptying_several_tables_can_end_partly_committed(feed, steps, monkeypatch):
    steps.load("id\n1\n", feed.target, to="u")
    interrupt(monkeypatch, "EXCHANGE", lose_connection, after=True)
    with pytest.raises(CommitInDoubt):
        feed.reset("t", "u")
    assert ledger.settle(feed.target.endpoint, steps.job.claim).outcome == "open"
    assert (feed.ids, feed.target.rows("SELECT id FROM u")) == ([], [(1,)])


def test_a_new_column_and_a_bound_parameter(steps, house):
    steps.load("id\n1\n", house)
    steps.prepare(parameters={"v": "it's \\ :v"})
    spec = {
        "from": {"connection": "house", "query": "SELECT id + 1 AS id, :v AS v FROM t"},
        "to": {"connection": "house", "table": "t", "mode": "append", "new_columns": "add"},
    }
    copy.run(CopySpec.model_validate(spec), steps.job)
    assert house.rows("SELECT id, v FROM t ORDER BY id") == [(1, None), (2, "it's \\ :v")]
    assert steps.do(check, CheckSpec(connection="house", query="SELECT 1 FROM t WHERE id > 2")) == {"rows": 0}
