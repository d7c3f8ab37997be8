import pytest

from apps.engine.connectors.sql.sql_lineage import list_names


@pytest.mark.parametrize(
    ("system", "sql", "names"),
    [
        ("postgresql", 'select a, b from ONLY s.t x, "Odd" join u on f(a, b) order by a, b', 's.t "Odd" u'),
        ("postgresql", "SELECT 'from x' -- from y\nFROM (SELECT a, b FROM t) q, (u JOIN v ON true)", "t u v"),
        ("postgresql", "DELETE FROM t USING u WHERE a IS DISTINCT FROM b; SELECT 1, c", "u"),
        ("postgresql", "INSERT INTO t (a, b) SELECT a, (SELECT max(b) FROM v), c FROM u, u", "v u"),
        ("mysql", "SELECT * FROM `my db`.`t` # from x", '"my db"."t"'),
        ("sqlite", "UPDATE t SET a = 1, b = 2 FROM [my table] RETURNING a, b", '"my table"'),
        ("sqlite", ")) FROM", ""),
    ],
)
def test_the_names_that_stand_for_tables_are_found(system, sql, names):
    assert " ".join(list_names(sql, system)) == names
