import errno
import gzip
import io
import json
import random
from dataclasses import replace
from types import SimpleNamespace

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from apps.engine.columns import Column, Kind
from apps.engine.definition.files import FileOptions
from apps.engine.formats.read import json_records, json_stream, jsondocument, jsonlines, open_files, spool
from apps.engine.monitor import Monitor
from apps.engine.values.casts import cast
from apps.engine.values.json_text import JsonObject, decode, dump
from tests.engine.formats.read.loader import load, refusal, source_file


def as_lines(*records):
    return {"a.jsonl": "\n".join(records)}


def as_array(*records):
    return {"a.json": "[" + ",\n".join(records) + "]"}


both = pytest.mark.parametrize("save", [as_lines, as_array])


@both
def test_numbers_keep_every_digit(save):
    digits = "1234567890123456789012345678.0123456789"
    loaded = load(save(f'{{"id": 9007199254740993, "x": {digits}}}', '{"id": 2, "x": 0.01233}'))
    assert loaded.kinds == ["integer", "decimal"]
    assert loaded.rows == [["9007199254740993", digits], ["2", "0.01233"]]


@both
def test_keys_may_come_late_or_in_another_case(save):
    loaded = load(save('{"id": 1}', '{"ID ": 2, "ok": true}', '{"id": 3, "id": 4}', "7"))
    assert (loaded.names, loaded.rows) == (["id", "ok"], [["1", None], ["2", "t"]])
    assert sorted(loaded.rejects) == [(3, "repeated_key"), (4, "not_a_record")]


@both
def test_keys_that_records_have_in_two_cases_are_two_columns(save):
    loaded = load({"0.jsonl": '{"T": 1}\n{"t": "x"}'} | save('{"t": "sale", "T": 2}'))
    assert (loaded.names, loaded.rows) == (["T", "t"], [["1", None], [None, "x"], ["2", "sale"]])


@both
def test_one_record_with_a_key_in_two_cases_makes_two_columns(save):
    loaded = load(save(*['{"t": "sale"}'] * 5, '{"t": "refund", "T": 2}', '{"T": 3}'))
    assert (loaded.names, loaded.rejects) == (["t", "T"], [])
    assert loaded.rows == [["sale", None]] * 5 + [["refund", "2"], [None, "3"]]


@both
def test_text_stays_text_and_nested_values_stay_json(save):
    loaded = load(save('{"zip": "123", "on": "2024-03-01", "tags": {"a": [1.10, null]}, "note": ""}'))
    assert loaded.kinds == ["text", "date", "json", "text"]
    assert loaded.rows == [["123", "2024-03-01", '{"a": [1.10, null]}', ""]]


@both
def test_a_number_is_not_parsed_in_the_format_of_the_text_beside_it(save):
    loaded = load(save('{"x": 1.234}', '{"x": "2,5"}', '{"x": "1.000"}'), "decimal")
    assert loaded.rows == [["1.234"], ["2.5"], ["1000"]]


@both
def test_text_with_a_point_is_ambiguous_beside_numbers_or_decimal_commas(save):
    assert "decimal_mark" in refusal(save('{"x": "1.200"}', '{"x": 950}'), "decimal")
    assert "decimal_mark" in refusal(save('{"x": "1.234", "y": "0,75"}'), "decimal")
    assert load(save('{"x": "1.234"}'), "decimal").rows == [["1.234"]]


def test_a_bad_line_is_rejected_with_its_number():
    loaded = load(as_lines('{"a": 1}', "", '{"a": ', '{"a": "\\ud800"}', "[" * 5000, '{"a": 2}'))
    assert loaded.rows == [["1"], ["2"]]
    assert loaded.rejects == [(3, "invalid_json"), (4, "invalid_json"), (5, "too_deep")]


def test_records_under_a_key_are_found_or_asked_for():
    assert load({"a.json": '{"result": {"items": [{"a": 1, "b": [{"c": 1}]}]}}'}).names == ["a", "b"]
    paged = {"a.json": '{"page": 1, "data": [{"a": 1}, {"a": 2}]}'}
    assert "Set `records` to `data`" in refusal(paged)
    assert load(paged, records="data").rows == [["1"], ["2"]]
    assert load(paged, records=".").names == ["page", "data"]
    assert "no array at `rows`" in refusal(paged, records="rows")


def test_a_word_for_null_among_numbers_is_null():
    assert load(as_lines('{"a": 1}', '{"a": "n/a"}')).rows == [["1"], [None]]


def test_either_layout_may_have_the_other_extension():
    assert load({"a.jsonl": '[\n{"a": 1},\n{"a": 2}]'}).rows == [["1"], ["2"]]
    assert load({"a.json": '{"a": 1}\n{"a": 2}\n'}).rows == [["1"], ["2"]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"a": 1},\n{"a": 2}', "not valid JSON at line 2"),
        ('[{"a": "\\ud800"}]', "not valid JSON at line 1"),
        ("[" + '{"a": 1},\n' * 5000 + '{"a":\n NaN}]', "not valid JSON at line 5002"),
        ('[{"a": 1},\n]', "not valid JSON at line 2"),
        ('{"skipped": [1,\n2 3], "data": [{"a": 1}]}', "not valid JSON at line 2"),
        ('[{"a": 1}]\n{"a": 2}', "Line 2 of a.json is outside the array"),
        ("[" * 5000, "nested deeper"),
        ('[{"a": "' + "x" * 9_000_000 + '"}]', "longer than the limit"),
        (json.dumps([{f"k{n}": 1} for n in range(2001)]), "2,000 columns"),
        (b'[\n{"a": "\xe9"}]', "line 2. Set `encoding`"),
        ("[{}]", "holds no records"),
    ],
    ids=range(11),
)
def test_a_bad_document_is_refused(text, message):
    assert message in refusal({"a.json": text})


def test_files_of_several_formats_make_one_table():
    files = {"a.jsonl.gz": gzip.compress(b'{"a": 1}'), "b.json": '[{"A": 2.5, "b": true}]', "c.json": "[]"}
    assert load(files).rows == [["1", None], ["2.5", "t"]]


@both
@settings(max_examples=40, derandomize=True, deadline=None)
@given(texts=st.lists(st.none() | st.text(), min_size=1), escaped=st.booleans())
def test_any_text_arrives_as_it_was(save, texts, escaped):
    records = [json.dumps({"a": text}, ensure_ascii=escaped) for text in texts]
    assert load(save(*records), "text").rows == [[text] for text in texts]


SCALARS = [
    *("0", "-0", "-0.0", "1.10", "1e2", "-1.5E-7", "1e60", "9" * 30, f"0.{1:045}", "true", "false", "null"),
    *('""', '"x"', '"é日本"', '"{[,:]}"', '",1e5"'),
    *(r'"a\\"', r'"\\\""', r'"\u00e9\n\/"', r'"\ud83d\ude00"', r'"\u001F\b"', r'"\\u0041"'),
]
KEYS = ['"a"', r'"\u0061"', '"b"', '"c"', '"é"', r'"x\"y"', '"k:,{"', '"d"', '"e"']


def make_value(chance, spaces, depth=0):
    """Return awkward JSON, which is an object at the top."""
    if depth > 2 or (depth and chance.random() < 0.6):
        return chance.choice(SCALARS)
    is_object = not depth or chance.random() < 0.6
    items = [
        chance.choice(spaces).join(["", *[key, ":"] * is_object, make_value(chance, spaces, depth + 1), ""])
        for key in chance.sample(KEYS, chance.randrange(4))
    ]
    return ("{%s}" if is_object else "[%s]") % (",".join(items) or chance.choice(spaces))


def has_repeat(value):
    if isinstance(value, JsonObject):
        return len(dict(value)) < len(value) or any(has_repeat(item) for _, item in value)
    return isinstance(value, list) and any(map(has_repeat, value))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
@pytest.mark.parametrize("size", [50, 5000])
def test_records_arrive_as_python_reads_them_however_the_file_is_cut(monkeypatch, name, size):
    for module in (jsonlines, json_stream, jsondocument):
        monkeypatch.setattr(module, "BLOCK_BYTES", size)
    monkeypatch.setattr(json_stream, "FIRST_WINDOW_BYTES", 5)
    monkeypatch.setattr(json_records, "BATCH_SPARSE_CELLS", 50)
    chance, is_lines = random.Random(size), name == "a.jsonl"
    spaces = ["", " ", " \t"] if is_lines else ["", " ", "\n  "]
    texts = [make_value(chance, spaces) for _ in range(100)]
    content = "\n".join(texts) if is_lines else '{"all": {"rows": [%s]}}' % ",\n".join(texts)  # noqa: UP031

    loaded = load({name: content}, "text")

    line, rows, rejects = 1, {}, []
    for text in texts:
        members = decode(text)
        if len(record := dict(members)) < len(members):
            rejects.append((line, "repeated_key"))
        else:
            rows[line] = [None if (one := record.get(key)) is None else dump(one) for key in loaded.names]
        line += text.count("\n") + 1
    assert set(loaded.kinds) == {"json"}
    assert (dict(zip(loaded.lines, loaded.rows, strict=True)), sorted(loaded.rejects)) == (rows, rejects)


def test_jsonb_takes_no_value_with_a_repeated_key_at_any_depth():
    chance = random.Random(1)
    texts = [make_value(chance, ["", " ", "\n"]) for _ in range(500)]
    jsonb = Column("", Kind.JSON, system="postgresql", native_type="jsonb")

    made = cast(pa.array(texts), Column(""), jsonb)

    assert made.problems
    assert made.values.to_pylist() == [None if has_repeat(decode(text)) else text for text in texts]


def test_what_python_writes_for_a_missing_number_is_read_in_json_lines():
    loaded = load(as_lines('{"a": NaN, "b": [ NaN,1e1]}', '{"a": 1.5}', '{"a": NaN, "b": "\\udc00"}'), "text")
    assert (loaded.rows, loaded.rejects) == ([["NaN", "[NaN, 10]"], ["1.5", None]], [(3, "invalid_json")])


@both
def test_a_number_too_large_for_python_stays_as_it_is(save):
    numbers = ["9" * 5000, "1e" + "9" * 30]
    assert load(save(*(f'{{"a": {one}}}' for one in numbers)), "text").rows == [[one] for one in numbers]


def test_short_arrays_under_a_key_keep_their_lines_and_are_checked():
    rows = ",\n".join(f'{{"a": {n}, "b": "]}}"}} ' for n in range(2, 15))
    text = '{"x": {"y": [{}]}, "p": [{"r": [{"a": 1}]},\n{"r": [%s]}, {"r": []}]}' % rows  # noqa: UP031
    loaded = load({"a.json": text}, records="p.[].r")
    assert [int(a) for a, _ in loaded.rows] == loaded.lines == list(range(1, 15))
    assert "not valid JSON at line 1" in refusal({"a.json": text.replace("[{}]", "[{},]")}, records="p.[].r")
    deep = text.replace("[{}]", "[" * 99 + "]" * 99)
    assert "nested deeper" in refusal({"a.json": deep}, records="p.[].r")


class SmallDisk(io.BytesIO):
    def write(self, data):
        if self.tell() + len(data) > 5_000:
            raise OSError(errno.ENOSPC, "No space left on device")
        return super().write(data)


@pytest.mark.parametrize(("extension", "text"), [("jsonl", '{"a": %d}'), ("csv", "a\n%d\n")])
def test_files_are_read_whole_when_the_temporary_folder_fills_up(monkeypatch, extension, text):
    disk = SmallDisk()
    monkeypatch.setattr(spool, "TemporaryFile", lambda: io.BufferedRandom(disk))
    files = [source_file(f"{n}.{extension}", text % n) for n in range(20)]

    with open_files(files, FileOptions(), Monitor(), connection="inbox") as reader:
        reader.select({"a": None})
        values = [value for batch in reader.batches() for value in batch.data["a"].to_pylist()]
        assert disk.closed

    assert values == [str(n) for n in range(20)]


@pytest.mark.parametrize(("room", "free", "reads"), [(10_000, 10_000, 0), (10, 10_000, 2), (10_000, 10, 2)])
def test_a_file_is_parsed_again_only_if_there_is_no_room_to_keep_it(monkeypatch, room, free, reads):
    monkeypatch.setattr(spool, "MAX_KEPT_BYTES", room)
    monkeypatch.setattr(spool, "disk_usage", lambda _: SimpleNamespace(free=free))
    file, opened = source_file("a.jsonl", '{"a": 1}\n{"b": 2.5}'), []
    counted = replace(file, open=lambda: opened.append(1) or file.open())

    with open_files([counted], FileOptions(), Monitor(), connection="inbox") as reader:
        opened.clear()
        reader.select(dict.fromkeys(reader.names))
        rows = [row for batch in reader.batches() for row in batch.data.to_pylist()]

    assert (rows, len(opened)) == ([{"a": "1", "b": None}, {"a": None, "b": "2.5"}], reads)
