"""Deletion of a scope's rows, on the systems where that is more than one DELETE."""

import pytest

from apps.engine import ledger
from apps.engine.connectors import connect_database
from apps.engine.connectors.database import RowRefused
from apps.engine.connectors.tables import Condition
from apps.engine.errors import StepError


def empty(steps, store, sql, **values):
    job = steps.prepare()
    with connect_database(store.endpoint) as database, ledger.writing(database, job):
        return database.empty(database.inspect(database.locate("t")), Condition(sql, values))


def test_clickhouse_keeps_the_other_rows_as_they_were(steps, house):
    house.run(
        "CREATE TABLE t (id Int32, n Nullable(Int32), day Date, v String, stamp UInt32 MATERIALIZED rand()) "
        "ENGINE = ReplacingMergeTree ORDER BY id"
    )
    house.run("SYSTEM STOP MERGES t")
    day = "'2024-03-10'"
    house.run(f"INSERT INTO t VALUES (1, 7, {day}, 'a'), (2, NULL, {day}, 'b'), (3, 8, {day}, 'old')")
    house.run(f"INSERT INTO t VALUES (3, 8, {day}, 'new')")
    others = house.rows("SELECT id, v, stamp FROM t FINAL WHERE id > 1 ORDER BY id")

    assert empty(steps, house, '"n" = :n AND "day" = :day', n="7", day="2024-03-10") == 1

    assert house.rows("SELECT id, v, stamp FROM t FINAL ORDER BY id") == others


def test_mysql_leaves_no_other_row_without_its_parent(steps, maria):
    maria.run(
        "CREATE TABLE t (id int PRIMARY KEY, boss int REFERENCES t, site text);"
        "INSERT INTO t VALUES (1, NULL, 'a'), (2, 1, 'a'), (3, NULL, 'b'), (4, 3, 'b'), (5, 4, NULL)"
    )

    assert empty(steps, maria, '"site" = :site', site="a") == 2
    with pytest.raises(RowRefused):
        empty(steps, maria, '"site" = :site', site="b")

    assert maria.rows("SELECT id FROM t ORDER BY id") == [(3,), (4,), (5,)]


def test_clickhouse_drops_no_rows_that_a_policy_hides(steps, chdb, house, make_store):
    chdb.rows("default", "CREATE DATABASE IF NOT EXISTS secured")
    chdb.rows("secured", "CREATE OR REPLACE TABLE t ENGINE = MergeTree ORDER BY id AS SELECT 1 AS id")
    secured = make_store("secured", url=house.url.replace(house.endpoint.database, "secured"))

    with pytest.raises(StepError, match="row policy"):
        empty(steps, secured, '"id" = :id', id="1")
