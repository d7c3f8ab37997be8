import pytest
from hypothesis import given
from hypothesis import strategies as st

from apps.engine.connectors import find_connector
from apps.engine.connectors.postgresql.dialect import POSTGRESQL
from apps.engine.connectors.sql.statements import bind, split
from apps.engine.errors import StepError

STATEMENTS = {
    "postgresql": [
        "SELECT E'\\';', '\\', $a$ ; $$ $a$, a$b$",
        "SELECT /* ; /* ' */ ; */ 1",
        "CREATE RULE r AS ON INSERT TO t DO (NOTIFY a; NOTIFY b)",
        'SELECT ";" -- ;\n, 2',
    ],
    "sqlite": [
        "CREATE TEMP TRIGGER r AFTER INSERT ON t BEGIN SELECT CASE 1 WHEN 1 THEN 2 END; DELETE FROM u; END",
        "SELECT [a;'], `b;`, '\\', 'it''s;'",
        "SELECT /* /* ; */ 1",
    ],
}


@pytest.mark.parametrize("system", STATEMENTS)
@given(data=st.data())
def test_joined_statements_are_found_again(system, data):
    statements = data.draw(st.lists(st.sampled_from(STATEMENTS[system])))
    dialect = find_connector(system).dialect
    separator = data.draw(st.sampled_from([";", ";;\n", " -- it's\n;", "; /* ; */"]))

    assert [statement.text for statement in split(separator.join(statements), dialect)] == statements


@pytest.mark.parametrize("sql", ["SELECT 'a", "SELECT (1; COMMIT", "SELECT 1) x (", "SELECT $$a"])
def test_an_unfinished_statement_is_refused(sql):
    with pytest.raises(StepError, match="line 2"):
        split(f"SELECT 1;\n{sql}", POSTGRESQL)


def test_only_known_names_outside_quotes_are_bound():
    sql = "SELECT :a, :ab, x::a, y[1:a], ':a' -- :a"

    assert bind(sql, POSTGRESQL, {"a"}, lambda name: "$1") == "SELECT $1, :ab, x::a, y[1:a], ':a' -- :a"
