"""Dates are bound as dates, and still serve where SQL uses them as text."""

from datetime import date, datetime

import pytest

from apps.engine.errors import StepError

PARAMETERS = {"day": date(2024, 2, 29), "at": datetime(2024, 2, 29, 2, 30)}
NEXT_DAY = {"maria": ":day + INTERVAL 1 DAY", "sqlite": "date(:day, '+1 day')"}


@pytest.mark.parametrize("name", ["postgres", "duck", "house", "maria", "sqlite"])
def test_a_date_works_as_a_date_and_as_text(request, steps, make_store, name):
    store, kept = request.getfixturevalue(name), make_store("kept", "sqlite")
    store.run(f"CREATE TABLE s (v text) {'ENGINE = Memory' * (name == 'house')}")
    as_text = "SELECT replace(:day, '-', '') AS x FROM s WHERE v = :day AND v IN (:at, :day)"

    def run(sql):
        steps.prepare(parameters=PARAMETERS)
        steps.sql(store, sql, transaction=name != "house")
        return steps.result.outputs

    def copy(query, to):
        steps.prepare(parameters=PARAMETERS)
        steps.copy(store, kept, query=query, to=to)
        return kept.rows(f"SELECT * FROM {to}")

    store.run("INSERT INTO s VALUES ('2024-02-29'), ('none')")
    assert run(as_text)["x"] == "20240229"
    assert copy(as_text, "texts") == [("20240229",)]
    query = f"SELECT {NEXT_DAY.get(name, ':day + 1')} AS v, :at AS w"
    assert run(query)["v"] == "2024-03-01"
    assert [(day, at[:19]) for day, at in copy(query, "days")] == [("2024-03-01", "2024-02-29 02:30:00")]
    assert name == "sqlite" or "(v date" in steps.log.lower()
    assert run(f"SELECT v FROM ({query}) q WHERE v > :day AND w BETWEEN :day AND :at")["v"] == "2024-03-01"


def test_a_date_reaches_a_postgresql_procedure_that_takes_text(steps, postgres):
    postgres.run("CREATE TABLE t (v text, d date)")
    postgres.run("CREATE PROCEDURE note(v text) AS 'INSERT INTO t VALUES (v)' LANGUAGE sql")
    steps.prepare(parameters=PARAMETERS)

    steps.sql(postgres, "CALL note(:day); INSERT INTO t VALUES (:day, date_trunc('month', :day))")

    assert postgres.rows("TABLE t") == [("2024-02-29", None), ("2024-02-29", date(2024, 2, 1))]


def test_a_date_works_as_a_date_and_as_text_in_expressions(steps, sqlite):
    steps.prepare(parameters=PARAMETERS)
    compute = {"next": ":day + 1", "same": "v = :day", "named": "replace(v, 'some', :day) || '/' || :at"}

    steps.load("id,v\n1,2024-02-29\n2,some\n", sqlite, options={"compute": compute})

    named = "2024-02-29/2024-02-29 02:30:00"
    assert sqlite.rows("SELECT next, same, named FROM t") == [
        ("2024-03-01", 1, named),
        ("2024-03-01", 0, named),
    ]


@pytest.mark.parametrize("name", ["postgres", "duck", "house"])
def test_a_date_takes_the_type_that_its_place_needs(request, steps, make_store, name):
    store, kept = request.getfixturevalue(name), make_store("kept", "sqlite")
    store.run(f"CREATE TABLE s (v text, d date) {'ENGINE = Memory' * (name == 'house')}")
    store.run("INSERT INTO s VALUES ('2024-02-29', '2024-02-29'), ('none', '2024-02-29')")
    steps.prepare(parameters={**PARAMETERS, "since": None})
    query = """
        SELECT rtrim(:day, '9') AS cut, coalesce(:since, :day) + 1 AS later FROM s
        WHERE CASE v WHEN :day THEN true ELSE false END AND v IS NOT DISTINCT FROM :day AND d IN (SELECT :day)
    """

    steps.copy(store, kept, query=query)

    assert kept.rows("SELECT * FROM t") == [("2024-02-2", "2024-03-01")]


@pytest.mark.parametrize("name", ["maria", "sqlite"])
@pytest.mark.parametrize("sum_", [":day + 1", "1 + :day"])
def test_a_sum_that_would_give_a_number_is_refused(request, steps, name, sum_):
    store = request.getfixturevalue(name)
    steps.prepare(parameters=PARAMETERS)
    with pytest.raises(StepError, match="not a date") as caught:
        steps.sql(store, f"SELECT {sum_} AS v")

    steps.prepare(parameters=PARAMETERS)
    steps.sql(store, f"SELECT {caught.value.message.rpartition('as in ')[2].rstrip('.')} AS v")

    assert steps.result.outputs["v"] == "2024-03-01"
