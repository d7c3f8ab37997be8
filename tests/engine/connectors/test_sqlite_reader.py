"""SQLite's rows are read once to find their types, and are the same whether they were kept or read again."""

from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from apps.engine.connectors.sql import row_batches
from apps.engine.connectors.sqlite import first_pass, values
from apps.engine.connectors.sqlite.database import SQLite
from apps.engine.definition.copy import SourceSpec
from apps.engine.formats.read import spool

NUMBERS = st.none() | st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False) | st.floats(-1e10, 1e10)
ODD = st.sampled_from([None, 1, 2.5, 1e-7, "1.50", "2:30", "02:30:00.123456789", b"\0"])


@settings(derandomize=True)
@given(st.lists(NUMBERS))
def test_mixed_numbers_are_written_as_python_writes_them(numbers):
    written = values.format_values(numbers, {int, float}).to_pylist()

    assert written == [None if number is None else str(number) for number in numbers]


@settings(max_examples=12, derandomize=True, suppress_health_check=list(HealthCheck))
@given(rows=st.lists(st.tuples(ODD, ODD, ODD, ODD), min_size=1, max_size=4), follows=st.booleans())
def test_a_source_that_is_too_large_to_keep_gives_the_same_rows(steps, sqlite, monkeypatch, rows, follows):
    monkeypatch.setattr(row_batches, "BATCH_ROWS", 1)
    sqlite.run(
        "DROP TABLE IF EXISTS s; CREATE TABLE s (id integer PRIMARY KEY, a int, b decimal(4,1), c time, d)"
    )
    with sqlite.connect() as connection:
        connection.executemany("INSERT INTO s (a, b, c, d) VALUES (?, ?, ?, ?)", rows)

    def copy(max_bytes):
        monkeypatch.setattr(first_pass, "MAX_BYTES", max_bytes)
        sqlite.run("DROP TABLE IF EXISTS t; DROP TABLE IF EXISTS towpath_ledger")
        options = {"max_error_percent": 100, **({"incremental": {"column": "id"}} if follows else {})}
        steps.copy(sqlite, sqlite, table="s", options=options)
        return sqlite.rows("SELECT * FROM t"), sqlite.rows("PRAGMA table_info(t)"), steps.rejects

    assert copy(2**20) == copy(40)


@pytest.mark.parametrize("place", ["/dev/full", "/no/such/folder"])
def test_a_source_is_read_again_without_a_temporary_folder(steps, sqlite, make_store, monkeypatch, place):
    monkeypatch.setattr(spool, "TemporaryFile", lambda: Path(place).open("r+b"))  # noqa: SIM115
    sqlite.run("CREATE TABLE s (id int); INSERT INTO s VALUES (1), (2)")
    other = make_store("other", "sqlite")

    steps.copy(sqlite, other, table="s")

    assert other.rows("SELECT * FROM t") == [(1,), (2,)]


def test_sources_that_are_never_replayed_give_up_their_files(steps, sqlite):
    sqlite.run("CREATE TABLE s (id int); INSERT INTO s VALUES (1)")
    with closing(SQLite(sqlite.endpoint, steps.job.monitor)) as database:
        readers = [database.read(SourceSpec(connection="lite", table="s"), {}) for _ in range(5)]
        for reader in readers:
            reader.select({"id": None})
        files = [reader._first_pass.file for reader in readers]

        assert sum(map(bool, files)) == first_pass.MAX_WAITING
        assert [batch.data.to_pydict() for batch in readers[0].batches()] == [{"id": ["1"]}]
    assert all(file.file.closed for file in files if file)
