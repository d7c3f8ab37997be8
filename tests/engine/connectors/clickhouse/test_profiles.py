"""What a ClickHouse user's profile, a table's engine and other programs could do to a copy unseen."""

from dataclasses import replace
from urllib.parse import urlencode

import pytest

from apps.engine import ledger
from apps.engine.connectors import check_connection, connect
from apps.engine.connectors.clickhouse import ledger as stage_ledger
from apps.engine.definition.copy import SourceSpec
from apps.engine.errors import StepError
from tests.engine.connectors.clickhouse.test_clickhouse import interrupt, list_tables
from tests.support.waiting import wait_for

ROWS = 300
# Limits are checked between blocks.
SMALL_BLOCKS = {"max_block_size": 10, "max_threads": 1}


@pytest.fixture
def log_in(steps, house):
    def log_in(**profile):
        steps.endpoints["house"] = replace(house.endpoint, username=urlencode(profile))

    return log_in


@pytest.fixture
def source(house):
    house.run(
        "CREATE TABLE s (id Int32, at DateTime64(3, 'UTC'), ok Bool, v LowCardinality(String)) "
        "ENGINE = MergeTree ORDER BY id SETTINGS index_granularity = 10"
    )
    house.run(f"INSERT INTO s SELECT number, '2024-03-10 10:00:00', true, 'v' FROM numbers({ROWS})")
    return house


def assert_whole(sqlite):
    assert sqlite.rows("SELECT count(*), at, ok, v FROM t GROUP BY 2, 3, 4") == [
        (ROWS, "2024-03-10 10:00:00+00:00", 1, "v")
    ]


@pytest.mark.parametrize(
    "profile",
    [
        {"result_overflow_mode": "break", "max_result_rows": 20},
        {"read_overflow_mode": "break", "max_rows_to_read": 20},
        {"group_by_overflow_mode": "any", "max_rows_to_group_by": 20},
        {"limit": 20, "offset": 1, "additional_result_filter": "0"},
        {"additional_table_filters": "{'s': 'id < 20'}"},
        {"date_time_output_format": "unix_timestamp", "bool_true_representation": "ja"},
        {"readonly": 1, "result_overflow_mode": "break", "output_format_json_quote_64bit_integers": 1},
    ],
    ids=lambda profile: next(iter(profile)),
)
def test_a_profile_truncates_no_read(steps, source, sqlite, log_in, profile):
    log_in(**SMALL_BLOCKS, **profile)

    steps.copy(source, sqlite, query="SELECT id, at, ok, v FROM s GROUP BY ALL")

    assert_whole(sqlite)


@pytest.mark.parametrize(
    "profile", [{"result_overflow_mode": "break", "max_result_rows": 20}, {"apply_deleted_mask": 0}], ids=str
)
def test_a_truncation_that_the_user_cannot_lift_is_refused(steps, source, sqlite, log_in, profile):
    log_in(**profile, readonly=1)

    with pytest.raises(StepError, match=f"{next(iter(profile))} = .* readonly at 0 or 2"):
        check_connection(steps.endpoints["house"])

    log_in(**profile, readonly=2)
    steps.copy(source, sqlite, table="s")
    assert_whole(sqlite)
    with pytest.raises(StepError, match="may only read"):
        steps.load("id\n1\n", source)


def test_a_limit_that_stays_gives_an_error_and_not_some_rows(steps, source, sqlite, log_in):
    log_in(**SMALL_BLOCKS, result_overflow_mode="break", max_result_rows=20, profile="capped")

    with pytest.raises(StepError, match="Limit for result exceeded") as caught:
        steps.copy(source, sqlite, table="s")

    assert not caught.value.transient


def test_a_read_has_no_time_limit(steps, house, sqlite, log_in):
    log_in(max_execution_time=30)

    steps.copy(house, sqlite, query="SELECT toInt32(getSetting('max_execution_time')) AS seconds")

    assert sqlite.rows("SELECT seconds FROM t") == [(0,)]


def test_a_profile_changes_no_write(steps, source, log_in):
    source.run(
        "CREATE TABLE t (id Int32) ENGINE = MergeTree ORDER BY id "
        "SETTINGS non_replicated_deduplication_window = 10"
    )
    log_in(
        **SMALL_BLOCKS,
        read_overflow_mode="break",
        max_rows_to_read=20,
        insert_deduplication_token="same",
        empty_result_for_aggregation_by_empty_set=1,
        data_type_default_nullable=1,
    )

    steps.load("id\n1\n", source, mode="replace")
    steps.sql(source, "INSERT INTO t SELECT id FROM s; INSERT INTO t VALUES (2)", transaction=False)

    assert source.rows("SELECT count() FROM t") == [(ROWS + 2,)]


def test_a_server_with_too_many_queries_is_waited_for(steps, source, sqlite, log_in, background):
    slow = "SELECT sum(sleepEachRow(0.1)) AS busy FROM numbers(900) SETTINGS max_block_size = 1"
    background(source.run, slow)
    wait_for(lambda: source.rows("SELECT 1 FROM system.processes WHERE query LIKE 'SELECT sum%AS busy%'"))
    log_in(max_concurrent_queries_for_all_users=1)
    try:
        running = background(steps.copy, source, sqlite, table="s")
        wait_for(lambda: running.done() or "too many connections" in steps.log)
    finally:
        source.run("KILL QUERY WHERE query LIKE 'SELECT sum%AS busy%'\n FORMAT JSONCompactEachRow")

    assert (running.result().loaded, "too many connections" in steps.log) == (ROWS, True)


def test_a_row_policy_is_reported(steps, chdb, house):
    chdb.rows("default", "CREATE DATABASE IF NOT EXISTS secured")
    for table in ("secured.t", "t"):
        house.run(f"CREATE OR REPLACE TABLE {table} ENGINE = MergeTree ORDER BY id AS SELECT 1 AS id")

    with connect(house.endpoint) as connector:
        for table in ("secured.t", "t"):
            connector.read(SourceSpec(connection="house", table=table), {})

    assert connector.filtered_tables == ["secured.t"]


@pytest.mark.parametrize("readonly", [0, 1])
def test_rows_are_merged_behind_whatever_holds_them(steps, house, sqlite, log_in, readonly):
    totals = "SELECT id, sumState(n) AS n FROM plain GROUP BY id"
    for definition in (
        "TABLE plain (id Int32, n Int64) ENGINE = MergeTree ORDER BY id",
        "TABLE simple (id Int32, n SimpleAggregateFunction(sum, Int64)) "
        "ENGINE = AggregatingMergeTree ORDER BY id",
        "MATERIALIZED VIEW feeding TO simple AS SELECT * FROM plain",
        f"MATERIALIZED VIEW states ENGINE = AggregatingMergeTree ORDER BY id AS {totals}",
        "TABLE merged AS simple ENGINE = Merge(currentDatabase(), '^simple$')",
        "VIEW shown AS SELECT * FROM simple",
    ):
        house.run(f"CREATE {definition}")
    for table in list_tables(house) - {"feeding", "states", "merged", "shown"}:
        house.run(f"SYSTEM STOP MERGES `{table}`")
    house.run("INSERT INTO plain VALUES (1, 2)")
    house.run("INSERT INTO plain VALUES (1, 3)")
    log_in(readonly=readonly)

    for table in ("simple", "feeding", "states", "merged", *["shown"] * (not readonly)):
        steps.copy(house, sqlite, table=table, to=table)
        assert sqlite.rows(f"SELECT * FROM {table}") == [(1, 5)], table
    assert steps.copy(house, sqlite, table="plain").loaded == 2


def test_a_replace_drops_the_old_table_whatever_its_size(steps, house, log_in):
    log_in(max_table_size_to_drop=1)

    for _ in range(2):
        steps.load("id\n1\n", house, mode="replace")

    assert (list_tables(house), steps.job.monitor.warnings) == ({"t", "towpath_ledger"}, [])


def test_an_old_table_that_could_not_be_dropped_goes_with_the_next_load(steps, house, monkeypatch):
    def refuse():
        raise StepError("table_size_exceeds_max_drop_size_limit", "Too large.")

    steps.load("id\n1\n", house)
    interrupt(monkeypatch, "DROP", refuse)
    steps.load("id\n2\n", house, mode="replace")
    assert "Too large" in steps.job.monitor.warnings[0]

    steps.load("id\n3\n", house)

    assert list_tables(house) == {"t", "towpath_ledger"}


def test_recovery_finds_an_old_table_that_was_left_detached(steps, house, monkeypatch):
    def die():
        raise SystemExit

    steps.load("id\n1\n", house)
    interrupt(monkeypatch, "ATTACH", die)
    with pytest.raises(SystemExit):
        steps.load("id\n2\n", house, mode="replace")

    assert ledger.settle(house.endpoint, steps.job.claim).outcome == "done"

    assert house.rows("SELECT table FROM system.detached_tables WHERE database = database()") == []
    assert list_tables(house) == {"t", "towpath_ledger"}


@pytest.mark.parametrize("outlasts_the_wait", [False, True])
def test_an_insert_that_is_running_at_the_swap_is_kept(
    steps, house, monkeypatch, background, outlasts_the_wait
):
    steps.load("id\n1\n", house)
    inserts = []

    def start_insert():
        inserts.append(background(house.run, "INSERT INTO t SELECT 7 + sleep(1)"))
        running = "SELECT 1 FROM system.processes WHERE query LIKE 'INSERT INTO t %' AND elapsed > 0.1"
        wait_for(lambda: house.rows(running) or inserts[0].done())

    interrupt(monkeypatch, "EXCHANGE", start_insert)
    if outlasts_the_wait:
        monkeypatch.setattr(stage_ledger, "LAST_USE_SECONDS", 0)
    steps.load("id\n2\n", house, mode="replace")
    inserts[0].result()
    if outlasts_the_wait and not steps.job.monitor.warnings:
        steps.load("id\n2\n", house, mode="replace")

    [kept] = list_tables(house) - {"t", "towpath_ledger"}
    assert kept in steps.job.monitor.warnings[0]
    assert house.rows(f"SELECT id FROM {kept} ORDER BY id") == [(1,), (7,)]


def test_a_view_that_cannot_be_read_with_final_is_refused(steps, house, sqlite, log_in):
    house.run("CREATE TABLE `my r` (id Int32, n Int32) ENGINE = ReplacingMergeTree ORDER BY id")
    house.run("CREATE TABLE plain ENGINE = MergeTree ORDER BY id AS SELECT 1 AS id, [2] AS list")
    house.run("SYSTEM STOP MERGES `my r`")
    for version in 1, 2:
        house.run(f"INSERT INTO `my r` VALUES (1, {version})")
    house.run("CREATE VIEW one AS SELECT * FROM `my r` WHERE id = {id:Int32}")
    stale = {
        "among": "SELECT id, 2 AS n FROM plain WHERE (id, 2) IN `my r`",
        "called": "SELECT * FROM one(id = 1)",
        "unparsed": "SELECT id, 2 AS n FROM plain WHERE in((id, 2), `my r`)",
        "shown": "SELECT * FROM `my r`",
        "nested": "SELECT * FROM shown FINAL",
        "summed": "SELECT id, (SELECT sum(n) FROM `my r`) AS n FROM plain",
        "halfway": "SELECT a.id AS id, b.n AS n FROM `my r` AS a FINAL, `my r` AS b",
        "matched": "SELECT * FROM merge(currentDatabase(), '^my r$')",
    }
    exact = {
        "folded": "SELECT * FROM `my r` AS r FINAL",
        "above": "WITH kept AS (SELECT * FROM folded) SELECT * FROM kept",
        "quoting": "SELECT * FROM `my r` FINAL WHERE 'merge(' != ''",
        "dotted": "SELECT id, n FROM (SELECT id, list AS `a.b` FROM plain) AS p ARRAY JOIN p.a.b AS n",
        "listed": "SELECT id, n FROM plain AS p ARRAY JOIN p.list AS n",
    }
    for name, query in (stale | exact).items():
        house.run(f"CREATE VIEW {name} AS {query}")

    log_in(readonly=1)
    for name in stale:
        with pytest.raises(StepError, match=r"without FINAL.*final = 1"):
            steps.copy(house, sqlite, table=name, to=name)
    for name in exact:
        steps.copy(house, sqlite, table=name, to=name)
    log_in(final=1, readonly=1)
    for name in stale:
        steps.copy(house, sqlite, table=name, to=name)

    for name in stale | exact:
        assert sqlite.rows(f"SELECT * FROM {name}") == [(1, 2)], name
