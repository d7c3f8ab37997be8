import json

import pytest

from apps.engine.worker.traces import format_trace


def parse(text):
    try:
        json.loads(text)
    except ValueError as error:
        raise RuntimeError(text) from error


def test_a_trace_names_each_cause_and_module_but_no_value_or_folder():
    row = "a private value"
    with pytest.raises(RuntimeError) as caught:
        parse(row)

    trace = format_trace(caught.value)

    assert "Caused by json.decoder.JSONDecodeError" in trace
    assert "  json.decoder, line " in trace
    assert row not in trace
    assert "/" not in trace
