"""A row with no values is data in a file that Towpath wrote, and is counted in any other."""

import csv

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

CELLS = st.sampled_from([None, None, "", " ", "x", "a,b", "\n"])


@settings(max_examples=25, suppress_health_check=list(HealthCheck))
@given(
    names=st.sampled_from([["v"], ["first name"], ["a", "b"], ["x,y", "größe", "id"]]),
    cells=st.lists(st.tuples(CELLS, CELLS, CELLS), min_size=1, max_size=5),
    cut=st.integers(0, 4),
)
def test_a_written_file_reads_back_whole(export, outbox, steps, sqlite, names, cells, cut):
    rows = [list(row[: len(names)]) for row in cells]
    (outbox / "out.csv").unlink(missing_ok=True)
    for part in filter(None, (rows[:cut], rows[cut:])):
        sqlite.run(f"""DROP TABLE IF EXISTS s; CREATE TABLE s ({", ".join(f'"{n}" text' for n in names)})""")
        with sqlite.connect() as connection:
            connection.executemany(f"INSERT INTO s VALUES ({', '.join('?' * len(names))})", part)
        export({"connection": "lite", "table": "s"}, "out.csv")

    sqlite.run("DELETE FROM s")
    steps.copy("outbox", sqlite, to="s", path="out.csv", separator=",", header_line=1, skip_rows=0)

    assert sqlite.rows("SELECT * FROM s") == list(map(tuple, rows))
    with (outbox / "out.csv").open(newline="") as text:
        assert next(csv.reader(text)) == names


def test_a_row_of_nulls_makes_the_round_trip_with_no_options(export, outbox, steps, sqlite):
    sqlite.run("CREATE TABLE s (id int, v text); INSERT INTO s VALUES (NULL, NULL), (1, 'a'), (NULL, NULL)")
    export({"connection": "lite", "table": "s"}, "out.csv")

    steps.copy("outbox", sqlite, path="out.csv")

    assert (outbox / "out.csv").read_text() == "id,v\n,\n1,a\n,\n"
    assert sqlite.rows("SELECT * FROM t") == [(None, None), (1, "a"), (None, None)]


@pytest.mark.parametrize(
    "text",
    [
        '"id",v\n1,a\n,\n2,b\n',
        "id,v\n1,a\n,\n\n2,b\n",
        '"id","v"\n"1","a"\n"",""\n"2","b"\n',
        "id\n1\n\n2\n",
        '"id"\n"1"\n\n"2"\n',
    ],
)
def test_empty_rows_of_other_files_are_skipped_and_counted_unless_they_are_asked_for(steps, sqlite, text):
    skipping = steps.load(text, sqlite)
    assert "skipped 1 empty row. If such rows are data, set `empty_rows: load`" in steps.log
    loading = steps.load(text, sqlite, to="u", empty_rows="load")

    assert (skipping.received, skipping.loaded, skipping.skipped) == (3, 2, 1)
    assert (loading.loaded, sqlite.rows("SELECT id FROM u")) == (3, [(1,), (None,), (2,)])


@pytest.mark.parametrize("header", ["id,v", '"id",v'])
def test_appending_never_turns_a_files_own_empty_rows_into_data(export, outbox, steps, sqlite, header):
    (outbox / "out.csv").write_text(f"{header}\n1,a\n,\n")
    sqlite.run("CREATE TABLE s (id int, v text); INSERT INTO s VALUES (NULL, NULL)")

    export({"connection": "lite", "table": "s"}, "out.csv")

    assert (outbox / "out.csv").read_text() == f"{header}\n1,a\n,\n,\n"
    assert steps.copy("outbox", sqlite, path="out.csv").skipped == 2
