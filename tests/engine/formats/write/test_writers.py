import json
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from apps.engine import ledger
from apps.engine.connectors import connect
from apps.engine.definition.copy import TargetSpec
from apps.engine.errors import StepError
from apps.engine.formats.write.target import empty_file
from tests.engine.formats.read.loader import load

NAMES = ["a.csv", "a.tsv.gz", "a.jsonl", "a.jsonl.gz", "a.parquet"]
SPECTRUM = Path(__file__).parents[5] / "shared/data/csv-spectrum"


def read(path, into=None):
    return load({path.name: path.read_bytes()}, into).rows


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=10, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(texts=st.lists(st.none() | st.text() | st.text('", \n\r\t;\\'), max_size=8))
def test_any_text_is_written_exactly(export, outbox, name, texts):
    rows = [[str(n), text] for n, text in enumerate(["=1+1", "", None, *texts])]
    export("\n".join(json.dumps({"n": int(n), "t": t}) for n, t in rows), name, "replace", name="in.jsonl")
    assert read(outbox / name, "text") == rows


@pytest.mark.parametrize("name", NAMES)
def test_appending_matches_columns_by_name(export, outbox, name):
    export("id,price,note\n9007199254740993,0.01233,x\n", name)
    export("PRICE,id\n2.1234567,2\n", name)
    rows = [(int(key), Decimal(price), note) for key, price, note in read(outbox / name)]
    assert rows == [(9007199254740993, Decimal("0.01233"), "x"), (2, Decimal("2.1234567"), None)]


def test_appending_follows_the_format_of_the_file(export, outbox):
    (outbox / "a.csv").write_bytes(b"\xef\xbb\xbfB;a\r\n1;2")
    export("a,b\n3,4\n", "a.csv")
    assert (outbox / "a.csv").read_bytes() == b"\xef\xbb\xbfB;a\r\n1;2\r\n4;3\r\n"


@pytest.mark.parametrize(
    ("old", "message"), [("a,c\n1,2\n", "no column named b"), ('a,b\n1,"2\n', "never closed")]
)
def test_a_file_that_cannot_take_the_rows_is_left_alone(export, outbox, old, message):
    (outbox / "a.csv").write_text(old)
    with pytest.raises(StepError, match=message):
        export("a,b\n3,4\n", "a.csv")
    assert (outbox / "a.csv").read_text() == old
    assert not list(outbox.glob(".towpath/drafts/*"))


def test_parquet_rejects_what_its_types_cannot_hold(export, outbox, steps):
    pq.write_table(pa.table({"n": pa.array([1], pa.uint8())}), outbox / "a.parquet")
    export("n\n2\n300\n1.5\n", "a.parquet", max_error_percent=90)
    assert pq.read_table(outbox / "a.parquet")["n"].to_pylist() == [1, 2]
    assert sorted(reject.line for reject in steps.rejects) == [3, 4]


@pytest.mark.parametrize("name", NAMES)
def test_an_empty_source_keeps_a_replaced_file(export, outbox, name):
    export("a,b\n1,2\n", name)
    with pytest.raises(StepError, match="allow_empty"):
        export("a,b\n", name, "replace")
    assert read(outbox / name) == [["1", "2"]]
    export("a,b\n", name, "replace", allow_empty=True)
    export("a,b\n", name, "replace")


@pytest.mark.parametrize("name", NAMES)
def test_an_emptied_file_takes_rows_again(export, outbox, steps, name):
    export("a,b\n1,2\n", name)
    with connect(steps.endpoints["outbox"]) as store, ledger.writing(store, steps.prepare()):
        empty_file(store, TargetSpec(connection="outbox", path=name))
    export("a,b\n3,4\n", name)
    assert read(outbox / name) == [["3", "4"]]


@pytest.mark.parametrize("name", NAMES)
def test_awkward_values_go_through_a_file_and_back(export, steps, make_store, name):
    shop = make_store("shop", "postgresql")
    shop.run(
        "CREATE TABLE s (a bigint, b numeric(38, 10), c numeric, d jsonb, e bytea, f text, g timestamptz, "
        "h boolean, i float8, j uuid, k time, l date); CREATE TABLE t (LIKE s); INSERT INTO s VALUES "
        '(9007199254740993, 1234567890123456789012345678.0123456789, 0.01233, \'{"a": [1.10, "é"]}\', '
        "'\\x00ff', '01569', '2024-03-10 02:30:00.000001+05', true, 1e-300, gen_random_uuid(), '02:30', "
        "'0001-01-01'); INSERT INTO s (a, i) VALUES (1, '-Infinity')"
    )
    for _ in range(2):
        export({"connection": "shop", "table": "s"}, name)
    steps.copy("outbox", shop, path=name)
    assert shop.rows("SELECT * FROM t ORDER BY a") == shop.rows("TABLE s UNION ALL TABLE s ORDER BY a")


@pytest.mark.parametrize("mode", ["append", "replace"])
def test_a_wildcard_does_not_feed_the_target_back_in(export, outbox, mode):
    (outbox / "a.csv").write_text("n\n1\n")
    source = {"connection": "outbox", "path": "*.csv"}
    export(source, "all.csv", mode)
    with pytest.raises(StepError, match="would double"):
        export(source, "all.csv", mode)
    assert read(outbox / "all.csv") == [["1"]]


def test_a_write_is_recorded_and_keeps_a_private_file_private(export, outbox, steps):
    (outbox / "a.csv").touch(0o600)
    assert export("a,b\n1,2\n", "a.csv", "replace").files == 2
    event = steps.job.monitor.file_events[-1]
    assert (event.operation, event.path, event.bytes, event.rows) == ("written", "a.csv", 8, 1)
    assert (outbox / "a.csv").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("path", "mode"),
    [("a.csv", "merge"), ("*.csv", "append"), ("a.xlsx", "replace"), ("a.parquet.gz", "append")],
)
def test_unsafe_targets_are_refused_when_defined(export, path, mode):
    with pytest.raises(ValidationError):
        export("a\n1\n", path, mode)


@pytest.mark.parametrize("path", ["../a.csv", ".towpath/a.csv"])
def test_a_target_stays_in_the_folder_and_out_of_the_ledger(export, path):
    with pytest.raises(StepError) as raised:
        export("a\n1\n", path)
    assert raised.value.code == "path_refused"


def test_a_lock_names_the_real_file(outbox, steps):
    (outbox / "link.csv").symlink_to("a.csv")
    with connect(steps.endpoints["outbox"]) as store:
        assert store.identify("link.csv").key == store.identify("./a.csv").key != store.identify("b.csv").key


@pytest.mark.parametrize("path", sorted(SPECTRUM.glob("csvs/*.csv")), ids=lambda path: path.stem)
def test_csv_spectrum_loads_exactly(steps, sqlite, path):
    expected = json.loads((SPECTRUM / f"json/{path.stem}.json").read_text())
    (steps.inbox / path.name).write_bytes(path.read_bytes())
    sqlite.run("CREATE TABLE t ({})".format(", ".join(f'"{name}" TEXT' for name in expected[0])))
    steps.copy("inbox", sqlite, path=path.name)
    assert sqlite.rows("SELECT * FROM t") == [tuple(row.values()) for row in expected]
