"""A load of the same rows as last time says so, whatever the step adds to them."""

from collections import Counter
from types import SimpleNamespace
from unittest.mock import Mock

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from apps.engine.columns import Batch, Column
from apps.engine.connectors.store import FileStore
from apps.engine.definition.copy import CopySpec
from apps.engine.load.fingerprint import Fingerprint
from apps.engine.steps import copy

FILE = """\
id,day,at,utc,amount,share,is_paid,note
1,31.01.2026,2026-01-31T08:00,2026-01-31T08:00:00+01:00,"1,200.50",1e-3,yes,
2,01.02.2026,2026-02-01T09:30,2026-02-01T08:00:00Z,7.00,0.5,no,late
"""
ROUTE = {"from": {"connection": "inbox", "path": "in.csv"}, "to": {"connection": "inbox", "path": "out.csv"}}
VALUES = st.sampled_from([None, "", "a", "b", "ab"])
ROWS = st.lists(st.tuples(VALUES, VALUES), max_size=4)


@pytest.mark.parametrize("mode", ["replace", "append"])
def test_a_file_repeats_until_a_value_changes(steps, target, mode):
    found = []
    for number, text in enumerate((FILE, FILE, FILE.replace("late", "later"))):
        steps.prepare(run_id=number, parameters={"run_id": number}, varying_constants=["batch"])
        options = {"constants": {"batch": number}, "compute": {"run": ":run_id"}}
        steps.load(text, target, mode=mode, options=options)
        found.append(steps.result.is_repeat)

    assert found == [False, True, False]


def test_so_does_one_that_is_written_to_a_file(steps):
    found = []
    for text in (FILE, FILE, FILE.replace("late", "later")):
        (steps.inbox / "in.csv").write_text(text)
        steps.do(copy, CopySpec.model_validate(ROUTE | {"to": ROUTE["to"] | {"mode": "replace"}}))
        found.append(steps.result.is_repeat)

    assert found == [False, True, False]


@pytest.mark.parametrize("reading", [{"table": "s"}, {"query": "SELECT *, clock_timestamp() AS at FROM s"}])
def test_so_do_rows_from_a_database(steps, postgres, reading):
    found = []
    for sql in (
        "CREATE TABLE s AS SELECT generate_series(1, 30000) n",
        "UPDATE s SET n = n WHERE n < 9000",  # which moves them to the end
        "UPDATE s SET n = 0 WHERE n = 30000",
    ):
        postgres.run(sql)
        steps.copy(postgres, postgres, mode="replace", **reading)
        found.append(steps.result.is_repeat)

    assert found == [False, True, False]


def test_another_constant_is_no_repeat(steps, sqlite):
    for currency in ("EUR", "USD"):
        steps.load(FILE, sqlite, mode="replace", options={"constants": {"currency": currency}})

    assert not steps.result.is_repeat


def test_nor_is_another_total_that_depends_on_the_clock(steps, postgres):
    postgres.run("CREATE TABLE s (day date, n int)")
    for _ in range(2):
        postgres.run("INSERT INTO s VALUES (current_date, 1)")
        query = "SELECT 1 AS id, sum(CASE WHEN day > current_date - 7 THEN n END) AS week FROM s"
        steps.copy(postgres, postgres, mode="replace", query=query)

    assert not steps.result.is_repeat


def test_nor_are_rows_that_the_target_refused_last_time(steps, postgres):
    postgres.run("CREATE TABLE t (n int CONSTRAINT small CHECK (n < 2))")
    assert steps.load("n\n1\n2\n", postgres, mode="replace", tolerate=50).failed == 1
    postgres.run("ALTER TABLE t DROP CONSTRAINT small")
    steps.load("n\n1\n2\n", postgres, mode="replace", tolerate=50)

    assert not steps.result.is_repeat


def test_a_repair_that_finds_nothing_keeps_the_fingerprint(steps, sqlite):
    sqlite.run("CREATE TABLE s (n int); INSERT INTO s VALUES (1)")
    for is_repair in (False, True, False):
        steps.prepare(is_repair=is_repair)
        steps.copy(sqlite, sqlite, mode="replace", table="s")

    assert steps.result.is_repeat


def take_fingerprint(rows, size, source=None):
    fingerprint = Fingerprint(
        CopySpec.model_validate(ROUTE | {"to": ROUTE["to"] | {"mode": "replace"}}), source
    )
    job = SimpleNamespace(varying_constants=())
    reader = SimpleNamespace(selected=[Column("a"), Column("b")], copied={}, formulas={}, job=job)
    data = pa.record_batch([pa.array([row[at] for row in rows], pa.string()) for at in (0, 1)], ["a", "b"])
    parts = [data.slice(start, size) for start in range(0, len(rows), size)]
    list(fingerprint.watch(reader, (Batch(part, pa.array(range(len(part)))) for part in parts)))
    return fingerprint.value


@given(ROWS, ROWS, st.integers(1, 4))
def test_files_fingerprints_are_equal_only_for_equal_rows_in_any_batches(rows, others, size):
    store = Mock(FileStore)

    assert take_fingerprint(rows, size, store) == take_fingerprint(rows, 4, store)
    assert (take_fingerprint(rows, size, store) == take_fingerprint(others, size, store)) == (rows == others)


@given(ROWS, ROWS, st.integers(1, 4))
def test_fingerprints_are_equal_only_for_equal_rows_in_any_order_and_batches(rows, others, size):
    assert take_fingerprint(rows, size) == take_fingerprint(rows[::-1], 4)
    assert (take_fingerprint(rows, size) == take_fingerprint(others, size)) == (
        Counter(rows) == Counter(others)
    )
