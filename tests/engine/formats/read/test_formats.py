"""A valid file that cannot be read is never called damaged."""

import bz2
import gzip
import io
import lzma
from zipfile import ZipFile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.engine.formats.read.loader import load, refusal
from tests.engine.formats.read.workbooks import save

CSV = b"a,b\n1,x\n"
WORKBOOK = save([["a", "b"], [1, "x"]])["a.xlsx"]


def make_parquet():
    stream = io.BytesIO()
    pq.write_table(pa.table({"a": [1], "b": ["x"]}), stream)
    return stream.getvalue()


def make_zip(name):
    stream = io.BytesIO()
    with ZipFile(stream, "w") as archive:
        archive.writestr(name, CSV)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv.gz", CSV, "not compressed with gzip"),
        ("a.csv", gzip.compress(CSV), "compressed with gzip"),
        ("a.json.gz", gzip.compress(gzip.compress(b"[]")), "one .gz"),
        ("a.csv", bz2.compress(CSV), "compressed in another way"),
        ("a.jsonl", lzma.compress(CSV), "compressed in another way"),
        ("a.csv", make_zip("a.csv"), "zip archive"),
        ("a.xlsx", make_zip("xl/workbook.bin"), ".xlsb"),
        ("a.xlsx", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(600), "password"),
        ("a.xlsx", b"<html><table><tr><td>1</td></tr></table></html>", "web page"),
        ("a.xlsx", WORKBOOK.replace(b"\x14\0\0\0\x08\0", b"\x14\0\0\0\x09\0"), "compression method"),
        ("a.parquet", b"PARE" + make_parquet()[4:-4] + b"PARE", "encrypted"),
        ("a.parquet", b"ARROW1\0\0" + bytes(100), "unsupported format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_message_says_what_the_file_is(name, content, cause):
    message = refusal({name: content})

    assert cause in message
    assert "copied whole" not in message


@pytest.mark.parametrize(
    ("format", "content"), [("parquet", make_parquet()), ("xlsx", WORKBOOK)], ids=["", ""]
)
@pytest.mark.parametrize("name", ["a.csv", "a.json"])
def test_a_misnamed_file_loads_with_the_format_that_is_advised(name, format, content):
    assert f"`format: {format}`" in refusal({name: content})
    assert load({name: content}, format=format).rows == [["1", "x"]]


def test_a_truncated_workbook_is_damaged():
    assert "copied whole" in refusal({"a.xlsx": WORKBOOK[:-200]})
