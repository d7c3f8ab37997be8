import gzip
import json
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from apps.engine.columns import Column
from apps.engine.definition.files import FileOptions
from apps.engine.errors import StepError, Stopped
from apps.engine.formats.read import delimited, open_files, source
from apps.engine.monitor import Monitor
from tests.engine.formats.read.loader import load, refusal, source_file

quick = settings(max_examples=150, deadline=None, derandomize=True)


def test_csv_spectrum_reads_exactly(shared_data):
    paths = list((shared_data / "csv-spectrum" / "csvs").glob("*.csv"))
    assert paths
    for path in paths:
        expected = json.loads((path.parent.parent / "json" / f"{path.stem}.json").read_bytes())
        loaded = load(path.read_bytes(), "text")
        assert [dict(zip(loaded.names, row, strict=True)) for row in loaded.rows] == expected, path.name


def write_field(value):
    if value is None:
        return ""
    bare = value and not value.startswith('"') and not set(value) & set(",\r\n")
    return value if bare else '"' + value.replace('"', '""') + '"'


FIELDS = st.none() | st.text('x,"\r\n é\0\ufeff', max_size=5)


@quick
@given(
    st.lists(st.tuples(FIELDS, st.just("k"), FIELDS) | st.none(), max_size=12),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.integers(20, 80),
)
def test_written_rows_come_back_with_their_lines_wherever_blocks_end(rows, ending, block):
    content, lines = "a,b,c" + ending, []
    for row in rows:
        if row:
            lines.append(len(content.encode().splitlines()) + 1)
        content += ",".join(map(write_field, row or [])) + ending

    with patch.object(delimited, "BLOCK_CHARACTERS", block):
        loaded = load(content, "text", separator=",", header_line=1, skip_rows=0)

    assert (loaded.rows, loaded.lines, loaded.rejects) == ([list(row) for row in rows if row], lines, [])


@quick
@given(st.lists(st.sampled_from(["x", ",", '"', '""', "\n", "\r", " ", "x,x\n", "\0"]), max_size=14))
def test_arrow_and_the_strict_reader_agree_on_any_text(pieces):
    def outcome():
        try:
            loaded = load("a,b\n" + "".join(pieces), "text")
        except StepError as error:
            return error.message
        return loaded.rows, loaded.lines, loaded.rejects, loaded.skipped

    with patch.object(delimited, "split_block", return_value=None):
        strict = outcome()

    assert outcome() == strict


def test_ragged_rows_are_rejected_with_their_lines():
    loaded = load('a,b\n1,"x\ny"\n2\n3,z\n4,z,z\n5,z\n')

    assert (loaded.lines, loaded.rejects) == ([2, 5, 7], [(4, "ragged_row"), (6, "ragged_row")])


@pytest.mark.parametrize("after", ["", "2,y\n" * 2000, '2,"y"\n'], ids=["end", "rows", "quoted"])
def test_an_unclosed_quote_names_its_line(after, small_blocks):
    assert "line 3002 of data.csv" in refusal("a,b\n" + "1,x\n" * 3000 + '1,"x\n' + after)


def test_an_unclosed_quote_in_the_header_does_not_swallow_the_file():
    assert "line 1 of data.csv" in refusal('a,"b\n1,2\n3,4\n')


def test_quotes_can_be_ordinary_text():
    content = 'a\tb\n"Big" Joe\t"\n'

    assert "`quoting: false`" in refusal(content)
    assert load(content, quoting=False).rows == [['"Big" Joe', '"']]


def test_an_undecodable_file_names_the_line_and_the_option():
    content = ("a,b\n" + "1,x\n" * 5000 + "2,café\n").encode("cp1252")

    assert "line 5002. Set `encoding`" in refusal(content)
    assert load(content, encoding="cp1252").rows[-1] == ["2", "café"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_utf_16_needs_the_option(encoding):
    content = "a,b\n1,x\n".encode(encoding)

    assert "`encoding`" in refusal(content)
    assert load(content, encoding=encoding).rows == [["1", "x"]]


@pytest.mark.parametrize("field", ["x" * 200_000, "x,\n" * 70_000], ids=["one line", "many lines"])
def test_a_200_kb_field_loads(field):
    assert load(f'a,b,c\n1,"{field}",2\n').rows == [["1", field, "2"]]


def test_limits_are_refused_by_name(monkeypatch):
    monkeypatch.setattr(source, "MAX_DECOMPRESSED_BYTES", 1_000_000)

    assert "8,000,000 characters" in refusal("a,b\n1," + "x" * 8_000_001)
    assert "2,000 columns" in refusal(",".join(f"c{index}" for index in range(2001)))
    assert "expands past the limit" in refusal({"a.csv.gz": gzip.compress(b"a,b\n" + b"x,y\n" * 2_000_000)})


def test_a_gzip_file_loads_only_if_it_is_complete():
    packed = gzip.compress(b"a,b\n1,x\n")

    assert load({"A.CSV.GZ": packed}).rows == [["1", "x"]]
    assert "not a complete gzip file" in refusal({"a.csv.gz": packed[:-4]})


def test_files_match_columns_by_name_and_are_counted():
    loaded = load({"a.csv": "id,name\n1,Ann\n", "b.csv": " Name ;ID\nBob;2,5\n"})

    assert (loaded.kinds, loaded.rows) == (["decimal", "text"], [["1", "Ann"], ["2.5", "Bob"]])
    assert (loaded.monitor.counts.files, loaded.monitor.counts.bytes) == (2, 32)
    assert [(event.path, event.rows) for event in loaded.monitor.file_events] == [("a.csv", 1), ("b.csv", 1)]


def test_a_file_that_lacks_a_column_or_is_empty_is_named():
    assert "`name` is missing from b.csv" in refusal({"a.csv": "id,name\n1,Ann\n", "b.csv": "id\n2\n"})
    assert "b.csv is empty" in refusal({"a.csv": "id\n1\n", "b.csv": ""})


def test_a_file_named_as_another_format_is_not_read_as_text_unless_told():
    assert "`format`" in refusal({"a.json": "a,b\n1,x\n"})
    assert load({"a.json": "a,b\n1,x\n"}, format="csv").rows == [["1", "x"]]


def test_stop_is_noticed_between_batches(small_blocks):
    monitor = Monitor()
    files = [source_file("a.csv", "a,b\n" + "1,2\n" * 5000)]
    with open_files(files, FileOptions(), monitor, connection="inbox") as reader:
        reader.select({"a": Column("a")})
        batches = reader.batches()
        next(batches)
        monitor.stop()

        with pytest.raises(Stopped):
            next(batches)


@pytest.mark.parametrize("options", [{"encoding": "klingon"}, {"encoding": "zlib"}, {"separator": ";;"}])
def test_impossible_options_are_refused(options):
    with pytest.raises(ValidationError):
        FileOptions(**options)
