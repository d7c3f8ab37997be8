import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.formats.read.loader import load, refusal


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
        ("[" * 5000, "nested deeper"),
        ('[{"a": "' + "x" * 9_000_000 + '"}]', "longer than the limit"),
        (json.dumps([{f"k{n}": 1} for n in range(2001)]), "2,000 columns"),
        (b'[\n{"a": "\xe9"}]', "line 2. Set `encoding`"),
        ("[{}]", "holds no records"),
    ],
    ids=range(7),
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
