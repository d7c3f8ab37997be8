"""A small file that expands enormously is refused before its rows are decoded."""

import errno
import gzip
import io
import random
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from apps.engine.columns import Column
from apps.engine.definition.files import FileOptions
from apps.engine.errors import StepError
from apps.engine.formats.read import open_files, parquet_decoder, source, spool, text
from apps.engine.monitor import Monitor
from tests.engine.formats.read.loader import load, refusal, source_file
from tests.engine.formats.read.workbooks import rewrite, save

LONG = "x" * 1_000_000
# A pool must outlive whatever it allocated.
POOLS = []
ROWS = [["name", "n"], ["Ann", 1], ["Bo", 2]]


def repeat(count, value=LONG):
    return pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int32()), count), [value])


def in_one_row(values):
    return pa.ListArray.from_arrays([0, len(values)], values)


def write(columns, **options):
    stream = io.BytesIO()
    pq.write_table(pa.table(columns), stream, compression="zstd", store_schema=False, **options)
    return {"a.parquet": stream.getvalue()}


def read_first_batch(files):
    with open_files([source_file(*files.popitem())], FileOptions(), Monitor(), connection="") as reader:
        reader.select({name: Column(name) for name in reader.names})
        return next(reader.batches())


def as_delta(path):
    return {"use_dictionary": False, "column_encoding": {path: "DELTA_BYTE_ARRAY"}}


BOMBS = {
    "dictionary": lambda: write({"a": repeat(300)}),
    "bytes": lambda: write({"a": repeat(300, LONG.encode())}),
    "lists": lambda: write({"a": pa.ListArray.from_arrays(range(301), repeat(300))}),
    "one list": lambda: write({"a": in_one_row(repeat(300))}),
    "struct": lambda: write({"a": pa.StructArray.from_arrays([repeat(300)], ["s"])}),
    "map": lambda: write({"a": pa.MapArray.from_arrays([0, 300], range(300), repeat(300))}),
    "many columns": lambda: write(
        {f"c{n}": repeat(2000, "x" * 1000) for n in range(100)}, write_statistics=False
    ),
    "run of numbers": lambda: write({"a": in_one_row(pa.repeat(0, 2_000_000))}),
    "prefixes": lambda: write({"a": [LONG] * 110}, **as_delta("a")),
    "prefixes in a list": lambda: write({"a": [[LONG] * 110]}, **as_delta("a.list.element")),
    "json": lambda: write({"a": pa.array([LONG] * 110, pa.json_())}),
}


def measure_refusal(files):
    usual = pa.default_memory_pool()
    pa.set_memory_pool(pool := pa.proxy_memory_pool(usual))
    POOLS.append(pool)
    try:
        with pytest.raises(StepError, match="the limit of"):
            read_first_batch(files)
    finally:
        pa.set_memory_pool(usual)
    return pool.max_memory()


@pytest.mark.parametrize("name", BOMBS)
def test_parquet_is_refused_before_it_is_decoded_whole(name):
    assert measure_refusal(BOMBS[name]()) < 80_000_000


def test_a_long_value_in_a_dictionary_is_refused_without_decoding_its_rows():
    assert measure_refusal(write({"a": [LONG * 20, *"abcdefgh"]})) < 90_000_000


def test_a_table_that_repeats_a_long_note_in_every_row_loads(monkeypatch):
    monkeypatch.setattr(source, "MAX_DECOMPRESSED_BYTES", 1_000_000)
    monkeypatch.setattr(parquet_decoder, "BATCH_BYTES", 100_000)

    loaded = load(write({"id": range(2000), "note": repeat(2000, "x" * 2000)}))

    assert loaded.rows == [[str(n), "x" * 2000] for n in range(2000)]


@pytest.mark.parametrize(("name", "line"), [("a.csv.gz", b"a,1\n"), ("a.jsonl.gz", b'{"a": 1}\n')])
def test_gzip_is_refused_long_before_its_rows_reach_the_limit(name, line, monkeypatch):
    read = []
    monkeypatch.setattr(source, "MAX_DECOMPRESSED_BYTES", 20_000_000)
    monkeypatch.setattr(text, "count_breaks", lambda some: read.append(len(some)) or some.count("\n"))
    member = gzip.compress(line.replace(b"a", b"a" * 40) * 20_000)

    assert "expands past the limit" in refusal({name: member * 25}, header_line=0)
    assert 0 < sum(read) < 3_000_000


@pytest.mark.parametrize(
    ("end", "filler"),
    [(b"</sst>", b"<si/>"), (b"</cellXfs>", b"<xf/>"), (b"</sheetData>", b"<row/>")],
)
def test_a_workbook_of_empty_tags_is_refused(end, filler):
    assert "XML tags" in refusal(rewrite(save(ROWS), end, filler * 2_000_000 + end))


@pytest.mark.parametrize("entry", [rb"<sheet [^>]*>", rb'<Relationship [^>]*/worksheet"[^>]*>'])
def test_a_workbook_of_countless_sheets_is_refused(entry):
    files = rewrite(save(ROWS), entry, lambda found: found[0] * 10_001)

    assert "limit of 10,000 sheets" in refusal(files)


def test_a_workbook_with_one_endless_row_is_refused():
    files = rewrite(save(ROWS), b"</sheetData>", b"<row>" + b"<c/>" * 300_000 + b"</row></sheetData>")

    assert "past the limit" in refusal(files)


def test_a_workbook_that_declares_entities_is_refused():
    files = rewrite(save(ROWS), b"<worksheet ", b'<!DOCTYPE a [<!ENTITY e "x">]><worksheet ')

    assert "not supported" in refusal(files)


def test_a_far_cell_costs_no_memory():
    rows = ROWS + [["Cy", n] for n in range(300)]
    files = save(rows, finish=lambda _, sheet: sheet.write("XFD900000", "x"))
    load(save(rows))

    tracemalloc.start()
    try:
        loaded = load(files)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert (len(loaded.rows), loaded.rejects) == (302, [(900_000, "ragged_row")])
    assert peak < 20_000_000


def test_a_json_record_of_countless_brackets_is_refused(monkeypatch):
    monkeypatch.setattr("apps.engine.formats.read.json_stream.MAX_RECORD_TOKENS", 50_000)
    record = '{"a": [%s{}]}'

    assert "JSON tokens" in refusal({"a.json": f"[{record % ('{},' * 100_000)}]"})
    assert len(load({"a.json": f"[{','.join([record % ('{},' * 1000)] * 100)}]"}).rows) == 100


def test_gzip_that_compresses_well_in_places_loads():
    noise = random.Random(1).randbytes(20_000).hex()
    content = f"a,b\n1,{noise}\n" + f"2,{'x' * 1000}\n" * 3000

    assert len(load({"a.csv.gz": gzip.compress(content.encode())}).rows) == 3001


def test_small_files_are_fetched_once_as_far_as_there_is_room(monkeypatch):
    monkeypatch.setattr(source, "KEPT_BYTES", 8)
    opened = []
    files = [
        source.SourceFile(name, 4, lambda n=name: opened.append(n) or io.BytesIO(b"n\n1\n")) for name in "abc"
    ]

    assert {file.open().read() for file in source.keep_small(files) * 2} == {b"n\n1\n"}
    assert opened == list("abcc")


def test_a_file_is_parsed_again_if_the_disk_has_no_room_for_its_rows(monkeypatch):
    def put(self, batch):
        raise spool.explain_spool_failure(OSError(errno.ENOSPC, "No space left on device"))

    monkeypatch.setattr(spool.BatchFile, "put", put)

    assert load("n,x\n1,2.5\n").rows == [["1", "2.5"]]
