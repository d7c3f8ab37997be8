import logging
import subprocess
import sys
from dataclasses import replace

import pytest

from apps.engine.connectors import connect_database
from apps.engine.connectors.alchemy.dialects import Oracle
from apps.engine.connectors.alchemy.mssql import SQLServer
from apps.engine.connectors.duckdb.database import DuckDB
from apps.engine.connectors.mysql.dialect import MYSQL
from apps.engine.connectors.postgresql.dialect import POSTGRESQL
from apps.engine.connectors.sql.sql_lineage import (
    MAX_CHARACTERS,
    find_read_tables,
    list_possible_tables,
    parse_tables,
)
from apps.engine.connectors.sqlite.database import SQLite
from apps.engine.endpoints import Access, parse_url


@pytest.fixture
def find(tmp_path):
    """A function that returns which of the tables a, b and c some SQL reads."""
    endpoint = replace(parse_url("db", f"sqlite:///{tmp_path}/db"), access=Access(trusted=True))
    with connect_database(endpoint) as database:
        for name in "abc":
            database.execute(f"CREATE TABLE {name} (id)")
        yield lambda sql: "".join(table.identity[-1] for table in find_read_tables(database, sql))


@pytest.mark.parametrize(
    ("dialect", "sql", "names"),
    [
        (POSTGRESQL, 'select a, b from ONLY s.t x, "Odd" join u on f(a, :b) order by a, b', "s.t Odd u"),
        (POSTGRESQL, "SELECT 'from x' -- from y\nFROM (SELECT a, b FROM t) q, (u JOIN v ON true)", "t u v"),
        (POSTGRESQL, "DELETE FROM t USING u WHERE a IS DISTINCT FROM b", "u"),
        (POSTGRESQL, "INSERT INTO t (a, b) SELECT a, (SELECT max(b) FROM v), c FROM u, u", "v u"),
        (POSTGRESQL, "MERGE INTO t USING u ON t.a = u.a WHEN MATCHED THEN DELETE", "u"),
        (POSTGRESQL, "SELECT extract(year FROM born) INTO t FROM u", "u"),
        (POSTGRESQL, "WITH t AS (TABLE t), a AS (TABLE u), u AS (TABLE a) INSERT INTO v TABLE a", "t u"),
        (POSTGRESQL, "WITH RECURSIVE r AS (TABLE t UNION SELECT * FROM r) SELECT * FROM r", "t"),
        (POSTGRESQL, "SELECT a[1:n]::text FROM t WHERE d BETWEEN :from AND :to LIMIT :limit", "t"),
        (DuckDB.dialect, "SELECT :day, a FROM t", "t"),
        (MYSQL, "SELECT * FROM `my db`.`t` # from x", "my db.t"),
        (SQLite.dialect, "UPDATE t SET a = 1, b = 2 FROM [my table] RETURNING a, b", "my table"),
        (SQLServer.lexer, "SELECT TOP 1 * FROM Shop.dbo.t WITH (NOLOCK), shop..u, other.dbo.v", "dbo.t u"),
    ],
)
def test_the_tables_that_a_statement_reads_are_found(dialect, sql, names):
    assert " ".join(map(str, parse_tables(sql, dialect, "shop"))) == names


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT secret secret secret FROM a",
        "SHOW secret FROM a",
        f"SELECT {'struct(' * 60}secret ! !{')' * 60} FROM a",
        f"SELECT {'(' * 2000}1{')' * 2000} FROM a",
        f"SELECT '{'x' * MAX_CHARACTERS}' FROM a",
    ],
    ids=["bad syntax", "unknown statement", "exponential", "deep", "long"],
)
def test_a_statement_that_cannot_be_parsed_is_skipped_and_not_logged(find, caplog, sql):
    caplog.set_level(logging.DEBUG)

    assert find(f"SELECT * FROM b; {sql}; SELECT * FROM c, missing") == "bc"
    assert not caplog.records


def test_the_query_of_an_unknown_statement_is_parsed_without_logging(find, caplog):
    assert find("REPLACE INTO a SELECT * FROM b") == "b"
    assert not caplog.records


def test_a_safety_check_gets_every_name_of_a_query_that_cannot_be_parsed():
    names = list_possible_tables("SELECT ! ! FROM shop.dbo.[a b], shop..u", SQLServer.lexer)

    assert {"dbo.a b", "u"} <= set(map(str, names))


@pytest.mark.parametrize(
    "source", ["ONLY (hr.pay) p", "hr.pay MATCH_RECOGNIZE (PATTERN (x) DEFINE x AS 1 = 1)"]
)
def test_a_safety_check_sees_a_table_in_oracles_own_syntax(source):
    assert "hr.pay" in map(str, list_possible_tables(f"SELECT * FROM {source}", Oracle.lexer))


def test_a_step_that_names_no_table_does_not_import_the_parser(tmp_path):
    program = f"""
import sys
from apps.engine.connectors import connect_database
from apps.engine.connectors.sql.sql_lineage import find_read_tables
from apps.engine.endpoints import parse_url
find_read_tables(connect_database(parse_url("db", "sqlite:///{tmp_path}/db")), "SELECT 1")
sys.exit("sqlglot" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
