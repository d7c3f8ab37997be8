"""Columns that are held in folder names."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.engine.conftest import Feed


@pytest.fixture
def drop(steps):
    def write(path, text="id\n1\n"):
        (steps.inbox / path).parent.mkdir(parents=True, exist_ok=True)
        if path.endswith(".parquet"):
            pq.write_table(pa.table({"id": [1]}), steps.inbox / path)
        else:
            (steps.inbox / path).write_text('{"id": 1}' if path.endswith(".jsonl") else text)

    return write


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_folder_names_give_typed_columns(steps, sqlite, drop, name):
    for folder in "year=2024/city=S%C3%A3o%20Paulo", "year=2025/city=__HIVE_DEFAULT_PARTITION__", "z":
        drop(f"{folder}/{name}")

    steps.copy("inbox", sqlite, path=f"**/{name}")

    assert sqlite.rows("SELECT id, year, city FROM t") == [
        (1, 2024, "São Paulo"),
        (1, 2025, None),
        (1, None, None),
    ]


def test_a_files_own_column_wins(steps, sqlite, drop):
    drop("day=2024/a.csv", "id,Day\n1,2024-03-10\n")

    steps.copy("inbox", sqlite, path="*/a.csv")

    assert sqlite.rows("SELECT * FROM t") == [(1, "2024-03-10")]


@pytest.mark.parametrize(("path", "warns"), [("region=north/*.csv", False), ("region=*/a.csv", True)])
def test_a_target_without_the_column_loads_as_it_is(steps, sqlite, export, outbox, drop, path, warns):
    drop("region=north/a.csv")
    sqlite.run("CREATE TABLE t (id int)")
    (outbox / "out.csv").write_text("id\n0\n")

    steps.copy("inbox", sqlite, path=path)
    assert ("region" in " ".join(steps.job.monitor.warnings)) is warns
    export({"connection": "inbox", "path": path}, "out.csv")
    assert ("region" in " ".join(steps.job.monitor.warnings)) is warns

    assert (sqlite.rows("SELECT * FROM t"), (outbox / "out.csv").read_text()) == ([(1,)], "id\n0\n1\n")


def test_a_folder_that_the_path_names_fills_its_column(steps, sqlite, drop):
    drop("region=north/a.csv")
    sqlite.run("CREATE TABLE t (id int, region text)")

    steps.copy("inbox", sqlite, path="region=north/a.csv")

    assert sqlite.rows("SELECT * FROM t") == [(1, "north")]


def test_the_same_content_in_another_partition_is_no_resend(steps, sqlite, drop):
    feed = Feed(steps, "inbox", sqlite, reading={"path": "**/*.csv"}, files=True)
    drop("region=north/a.csv")
    feed.run()
    drop("region=north/again.csv")
    drop("region=south/a.csv")

    feed.run()

    assert sqlite.rows("SELECT * FROM t") == [(1, "north"), (1, "south")]


def test_a_row_with_a_bad_cell_that_is_left_out_loads_once_by_its_cursor(steps, sqlite):
    (steps.inbox / "a.jsonl").write_text('{"id": 1, "x": 1}\n{"id": 2, "x": 1, "x": 2}')
    feed = Feed(steps, "inbox", sqlite, reading={"path": "a.jsonl"}, column="id")
    feed.spec = feed.spec.model_copy(update={"exclude": ("x",)})

    feed.run()
    feed.run()

    assert feed.ids == [1, 2]


def test_a_resend_in_another_folder_is_skipped_where_the_column_is_not_loaded(steps, sqlite, drop):
    sqlite.run("CREATE TABLE t (id int)")
    feed = Feed(steps, "inbox", sqlite, reading={"path": "**/*.csv"}, files=True)
    for day in 1, 2:
        drop(f"day={day}/a.csv")
        feed.run()

    assert feed.ids == [1]
