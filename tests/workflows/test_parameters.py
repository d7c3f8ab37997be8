import pytest

from apps.core.errors import Invalid
from apps.engine.definition.parameters import Parameter
from tests.support.cast import apply
from tests.support.running import run_now, start

NOTE = """
    name: note
    parameters:
      day: {type: date}
      text: hello
      times: 2
    steps:
      - id: write
        sql:
          connection: warehouse
          run: "CREATE TABLE n (a, b, c); INSERT INTO n VALUES (:day, :text, :times)"
"""


def test_values_reach_sql_as_values(transactional_db, acme, warehouse):
    run_now(apply(acme, NOTE), parameters={"day": " 2024-03-10", "text": "'); DROP TABLE n; --"})

    assert warehouse.query("SELECT * FROM n") == [("2024-03-10", "'); DROP TABLE n; --", 2)]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({}, "`day` has no default"),
        ({"day": "03/04/2024"}, "`day` must be a date, such as"),
        ({"day": "2024-03-10", "times": 1.5}, "`times` must be a whole number"),
        ({"day": "2024-03-10", "text": ["a"]}, "`text` must be text"),
        ({"day": "2024-03-10", "txet": "a"}, "no parameter `txet`. It has: day, text, times."),
    ],
)
def test_a_bad_value_starts_nothing(acme, warehouse, given, words):
    with pytest.raises(Invalid, match=words):
        start(apply(acme, NOTE), parameters=given)

    assert not acme.runs.exists()


def test_a_decimal_keeps_every_digit():
    assert Parameter(type="decimal").read("x", "9007199254740993.10") == "9007199254740993.10"
