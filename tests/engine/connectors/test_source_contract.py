"""What every database source must do, asked of those that the main suite does not pair up."""

import pytest

from apps.engine.definition.check import CheckSpec
from apps.engine.errors import StepError
from apps.engine.steps import check, items
from tests.engine.connectors.alchemy.test_sqlalchemy import DIALECTS


@pytest.fixture(params=["duck", "house", *DIALECTS])
def other(request, make_store):
    """A store with three tables, and the name of the connection that reads it."""
    if (system := request.param) in DIALECTS:
        store = make_store("behind", system)
        name = make_store("other", url=store.url.replace(system, DIALECTS[system], 1)).name
    else:
        store = request.getfixturevalue(system)
        name = store.name
    engine = "ENGINE = MergeTree ORDER BY id" if system == "house" else ""
    for table in ("s", "runs", "gone"):
        store.run(f"CREATE TABLE {table} (id int, n int) {engine}")
    store.run("INSERT INTO s VALUES (1, 1), (2, 2), (3, 2)")
    return store, name


def test_rows_are_taken_by_run_and_deletions_follow(follow, other, sqlite):
    store, name = other
    feeds = {"runs": {"table": "runs", "column": "n"}, "deletions": {"table": "gone", "column": "n"}}
    feed = follow(name, sqlite, "merge", column="n", **feeds)
    store.run("INSERT INTO runs VALUES (0, 2)")
    feed.run()
    assert (feed.ids, feed.has_work()) == ([2, 3], False)
    store.run("INSERT INTO runs VALUES (0, 1)")
    store.run("INSERT INTO gone VALUES (3, 1)")
    feed.run()
    assert feed.ids == [1, 2]


def test_a_query_feeds_a_check_and_a_loop(steps, other):
    name, query = other[1], "SELECT id FROM s WHERE n = 1"
    with pytest.raises(StepError, match="found 1 row"):
        steps.do(check, CheckSpec(connection=name, query=query))
    assert items.list_query(steps.endpoints[name], query, steps.prepare(), 10) == [{"id": 1}]


@pytest.mark.parametrize("system", ["duck", "house"])
def test_nanosecond_types_become_timestamps_where_no_value_needs_more(request, steps, postgres, system):
    store = request.getfixturevalue(system)
    held = {"duck": "TIMESTAMP_NS", "house": "DateTime64(9, 'UTC')"}[system]
    store.run(f"CREATE TABLE s (plain {held}, fine {held}) {'ENGINE = Memory' * (system == 'house')}")
    plain, fine = "'2024-03-10 02:30:00.000001'", "'2024-03-10 02:30:00.000000001'"
    store.run(f"INSERT INTO s VALUES ({plain}, {fine})")

    steps.copy(store, postgres, table="s")
    store.run(f"INSERT INTO s VALUES ({fine}, {fine})")
    counts = steps.copy(store, postgres, table="s", mode="replace", options={"max_error_percent": 50})

    [(moment, text)] = postgres.rows("SELECT * FROM t")
    assert (moment.microsecond, text[19:29], counts.failed) == (1, ".000000001", 1)
