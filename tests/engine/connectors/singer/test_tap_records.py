"""A tap's schemas and records, and whatever else it prints."""

import json
import random
from contextlib import closing
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pytest

from apps.engine.columns import Column, Kind
from apps.engine.connectors.singer import messages as limits
from apps.engine.connectors.singer.messages import Messages
from apps.engine.connectors.singer.records import RecordSpool
from apps.engine.connectors.singer.types import add_fields, choose_type
from apps.engine.errors import StepError
from apps.engine.monitor import Monitor
from apps.engine.programs.transcript import Transcript
from tests.support.taps import FIELDS, record, schema, state

MOMENT = {"type": "string", "format": "date-time"}
# Each field's schema, its value as the tap writes it, and what must arrive.
VALUES = {
    "id": ({"type": "integer"}, "9223372036854775807", 2**63 - 1),
    "huge": ({"type": ["integer", "null"]}, "18446744073709551616", Decimal(2**64)),
    "price": (
        {"type": "number", "multipleOf": 0.01},
        "12345678901234567.89",
        Decimal("12345678901234567.89"),
    ),
    "ratio": ({"type": "number"}, "1.5e-7", Decimal("0.00000015")),
    "money": ({"type": "string", "format": "singer.decimal"}, '"0.10"', Decimal("0.10")),
    "code": ({"type": "string"}, '"007"', "007"),
    "empty": ({"type": "string"}, '""', ""),
    "mixed": ({"type": ["string", "integer"]}, "12", "12"),
    "is_on": ({"type": "boolean"}, "false", False),
    "seen": (MOMENT, '"2024-03-10T02:30:00.25+05:30"', datetime(2024, 3, 9, 21, 0, 0, 250000, UTC)),
    "never": (MOMENT, '""', None),
    "loose": (
        {"anyOf": [MOMENT, {"type": "string"}]},
        '"2024-03-10T00:00:00Z"',
        datetime(2024, 3, 10, tzinfo=UTC),
    ),
    "looser": ({"anyOf": [MOMENT, {"type": "string"}]}, '"yesterday"', "yesterday"),
    "day": ({"type": "string", "format": "date"}, '"2024-02-29"', date(2024, 2, 29)),
    "opens": ({"type": "string", "format": "time"}, '"09:30:00"', time(9, 30)),
    "tags": ({"type": "array"}, '["é", {"a": null}]', ["é", {"a": None}]),
    "anything": ({}, '"NaN"', "NaN"),
}
EVERY_TYPE = (
    schema({name: one[0] for name, one in VALUES.items()}),
    '{"type": "RECORD", "stream": "users", "record": {%s}}'  # noqa: UP031
    % ", ".join(f'"{name}": {one[1]}' for name, one in VALUES.items()),
)


def test_values_arrive_exact_in_the_types_of_the_schema(tap, postgres):
    tap.target = postgres
    tap.load(*EVERY_TYPE)
    [row] = tap.rows("*")
    assert [(value, type(value)) for value in row] == [(one[2], type(one[2])) for one in VALUES.values()]
    assert "price numeric(38,2)" in tap.steps.log


@pytest.mark.parametrize("store", ["sqlite", "duck", "maria"], ids=str)
def test_a_second_load_reads_values_as_the_first_did(tap, store, request):
    tap.target = request.getfixturevalue(store)
    assert (tap.load(*EVERY_TYPE).inserted, tap.load(*EVERY_TYPE).skipped) == (1, 1)


def test_a_number_that_the_targets_decimal_cannot_hold_makes_a_float(tap, duck):
    tap.target, fields = duck, FIELDS | {"price": {"type": "number"}, "rate": {"type": "number"}}
    tap.load(schema(fields), record(1, price=0.1, rate=1 / 3))
    tap.load(schema(fields), record(2, price=2, rate=1e-30))
    assert tap.rows("price, rate") == [(Decimal("0.1"), 1 / 3), (2, 1e-30)]


@pytest.mark.parametrize(
    ("described", "expected"),
    [
        ({"type": "integer", "maximum": 2**63 - 1, "minimum": -(2.0**63)}, (Kind.INTEGER, None)),
        ({"type": "integer", "maximum": 2**64 - 1}, (Kind.DECIMAL, 0)),
        ({"type": "number", "multipleOf": 1e-38, "maximum": 1e62}, (Kind.DECIMAL, None)),
        ({"type": "number", "multipleOf": 0.25}, (Kind.DECIMAL, 2)),
        ({"type": "string", "format": "x-singer.decimal", "scale": 4}, (Kind.DECIMAL, 4)),
        ({"anyOf": [{"type": "integer"}, {"type": "number"}, {"type": "null"}]}, (Kind.DECIMAL, None)),
        ({"oneOf": [MOMENT, {"type": "string", "format": "date"}]}, (Kind.TIMESTAMPTZ, None)),
        ({"type": ["string", "object"]}, (Kind.JSON, None)),
        ({"type": ["boolean", "integer"]}, (Kind.TEXT, None)),
        ({"$ref": "#/definitions/moment"}, (Kind.TIMESTAMPTZ, None)),
        ({"$ref": "#/properties/x"}, (Kind.JSON, None)),
        ({"type": {"odd": 1}, "multipleOf": "x"}, (Kind.JSON, None)),
        (True, (Kind.JSON, None)),
    ],
)
def test_types(described, expected):
    fields = {}
    root = {"properties": {"x": described}, "definitions": {"moment": MOMENT}}
    add_fields(fields, root, root)
    column = choose_type("x", fields["x"]).column
    assert (column.kind, column.scale) == expected


def test_a_value_that_breaks_its_schema_is_rejected_unless_a_cast_takes_it(tap):
    fields = FIELDS | {
        "price": {"type": "number", "multipleOf": 0.01},
        "at": MOMENT,
        "tags": {"type": "array"},
    }
    sent = (
        schema(fields),
        record(1),
        record(2, price=1.005),
        record(3, at="soon"),
        record(4.5),
        record(5, tags=[float("nan")]),
        record(6, "\ud800"),
        '{"type": "RECORD", "stream": "users", "record": {"id": 7, "id": 8}}',
        '{"type": "RECORD", "stream": "users", "record": {"id": 9, "name": "\udcff"}}',
        "Working..." + json.dumps(record(10)),
        {"type": "RECORD", "stream": "users", "record": [11]},
    )
    assert tap.load(*sent, max_error_percent=100).loaded == 1
    assert sorted((one.line, one.code) for one in tap.steps.rejects) == [
        (2, "lost_digits"),
        (3, "invalid_timestamp"),
        (4, "lost_digits"),
        (5, "invalid_json"),
        (6, "invalid_json"),
        (7, "repeated_key"),
        (8, "invalid_json"),
        (9, "invalid_json"),
        (10, "not_a_record"),
    ]

    tap.load(*sent[:4], cast={"price": "float", "at": "text"}, to={"table": "cast_t"})
    assert tap.target.rows("SELECT price, at FROM cast_t WHERE id > 1") == [(1.005, None), (None, "soon")]


def test_a_second_schema_and_fields_outside_any_schema_become_columns(tap):
    later = schema({"id": {"type": "integer"}, "name": {"type": "object"}, "age": {"type": "integer"}})
    tap.load(schema(), record(1, "a", stray=1.5), later, record(2, {"first": "b"}, age=7), state(1))
    assert tap.rows("*") == [(1, '"a"', None, 1.5), (2, '{"first": "b"}', 7, None)]

    # The stray field is only missing from these records, and the table cannot take the other one.
    tap.load(later, record(3, other="x"))
    assert tap.steps.job.monitor.warnings[0].startswith("Not loaded, since t has no such column: other.")

    with pytest.raises(StepError, match="no longer has such a column"):
        tap.load(schema(), record(4))


def test_a_new_field_is_filled_in_the_rows_that_were_loaded_before(tap):
    tap.load(schema(), record(1), state(1))
    tap.load(schema(FIELDS | {"age": {"type": "integer"}}), record(1, age=7), to={"new_columns": "add"})
    assert ("state" in tap.calls[-2], "state" in tap.calls[-1], tap.rows("age")) == (True, False, [(7,)])


@pytest.mark.parametrize("other", ["0.5", "NaN"])
def test_a_number_with_an_exponent_is_not_taken_for_an_integer(other):
    with closing(RecordSpool("users")) as records:
        line = f'{{"type": "RECORD", "stream": "users", "record": {{"a": 1e2, "b": 7, "c": {other}}}}}\n'
        Messages("tap-crm", {"users"}, records, Transcript(Monitor(), str)).add(line.encode())
        records.flush()
        [batch] = records.read([*map(Column, "abc")])

    assert records.types == {"a": {"number"}, "b": {"integer"}, "c": {"number"}}
    assert batch.data.to_pylist() == [{"a": "100", "b": "7", "c": other}]


def read(*lines, size=10**9):
    monitor, records = Monitor(), RecordSpool("users")
    messages = Messages("tap-crm", {"users"}, records, Transcript(monitor, str))
    output = "\r\n".join(
        one if isinstance(one, str) else json.dumps(one, ensure_ascii=False) for one in lines
    )
    try:
        for start in range(0, len(output.encode()), size):
            messages.add(output.encode()[start : start + size])
        messages.finish()
        records.flush()
        batches = records.read([Column("name", Kind.JSON)])
        names = [text and json.loads(text) for batch in batches for text in batch.data["name"].to_pylist()]
    finally:
        records.close()
    return names, [message.text for message in monitor.messages]


def test_any_value_survives_however_the_output_is_cut_and_stray_lines_are_logged(monkeypatch):
    monkeypatch.setattr("apps.engine.connectors.singer.records.BATCH_ROWS", 3)
    chance = random.Random(3)
    pool = ["", '"', "é\u2028日本", "a\nb", "null", None, 0, -1.5, True, [], {"type": "STATE"}, 10**30]
    strays = ["Fetching page 2", "{'python': 1}", '{"level": "info"}', '{"type": "METRIC"}', "[1]"]
    for size in (1, 7, 64, 4096):
        names = chance.choices(pool, k=30)
        lines = [record(1, name) for name in names] + [record(1, "no", stream="other")]
        for stray in reversed(strays):
            lines.insert(10, stray)
        assert read("\ufeff" + json.dumps(schema()), *lines, "", size=size) == (names, strays)


@pytest.mark.parametrize(
    ("lines", "problem"),
    [
        ([{"type": "BATCH", "stream": "users", "manifest": ["file:///x"]}], "Remove `batch_config`"),
        ([schema(), record(1), schema(key=["name"])], "changed the key"),
        ([{"type": "STATE"}], "STATE without a value"),
        ([{"type": "RECORD", "record": {}}], "RECORD without a stream"),
        ([{"type": "SCHEMA", "stream": "users"}], "SCHEMA without a schema"),
        (['{"stream": "users", "record": {"id": 1', '}, "type": "RECORD"}'], "cannot be read, on line 1"),
        ([state("x" * 300)], "STATE of over 200"),
        ([record(1, "x" * 1000)], "line of over 1,000"),
        ([record(1)] * 200, "printed over 10,000"),
    ],
)
def test_output_that_cannot_be_loaded_safely_is_refused(lines, problem, monkeypatch):
    monkeypatch.setattr(limits, "MAX_STATE_CHARACTERS", 200)
    monkeypatch.setattr(limits, "MAX_LINE_BYTES", 1000)
    monkeypatch.setattr(limits, "MAX_OUTPUT_BYTES", 10_000)
    with pytest.raises(StepError, match=problem):
        read(*lines, size=100)
