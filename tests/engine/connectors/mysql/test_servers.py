"""MySQL servers as they are set up for ordinary users. MariaDB stands in for MySQL 8 where it can."""

import struct
from dataclasses import replace

import pyarrow as pa
import pymysql
import pytest

from apps.engine.connectors import busy, check_connection, connect_database
from apps.engine.connectors.mysql import catalog, literals, types
from apps.engine.errors import StepError
from tests.support.waiting import wait_for

GRANTS = "SELECT, INSERT, UPDATE, DELETE, CREATE, DROP, ALTER, CREATE TEMPORARY TABLES, LOCK TABLES"


@pytest.fixture
def log_in(steps, maria, mysql_server):
    """Make the connection's user an ordinary one, with some limits."""
    user = maria.endpoint.database

    def log_in(limits=""):
        mysql_server.run(f"GRANT {GRANTS} ON {user}.* TO {user} IDENTIFIED BY 'own-secret' {limits}")
        steps.endpoints["maria"] = replace(maria.endpoint, username=user, secrets={"password": "own-secret"})
        return steps.endpoints["maria"]

    return log_in


@pytest.fixture
def set_global(mysql_server):
    names = []

    def set_global(name, value):
        names.append(name)
        mysql_server.run(f"SET GLOBAL {name} = {value}")

    yield set_global
    for name in names:
        mysql_server.run(f"SET GLOBAL {name} = DEFAULT")


@pytest.fixture
def restricted(monkeypatch):
    """As MySQL 8 does, the server keeps max_error_count for administrators."""
    query = pymysql.Connection.query

    def refuse(connection, sql, **options):
        if str(sql).strip().startswith("SET SESSION") and "max_error_count" in str(sql):
            raise pymysql.OperationalError(1227, "Access denied; you need SESSION_VARIABLES_ADMIN")
        return query(connection, sql, **options)

    monkeypatch.setattr(pymysql.Connection, "query", refuse)


def test_an_ordinary_user_loads_where_every_table_needs_a_key(
    steps, follow, maria, sqlite, log_in, restricted, set_global
):
    sqlite.run("CREATE TABLE s (id int, at int); CREATE TABLE gone (id int, at int)")
    feed = follow(sqlite, maria, "merge", column="at", deletions={"table": "gone", "column": "at"})
    log_in()
    set_global("innodb_force_primary_key", 1)

    feed.add((1, 1), (1, 2), (2, 1))
    feed.run()
    sqlite.run("DELETE FROM s WHERE id = 2; INSERT INTO gone VALUES (2, 3)")
    feed.run()
    for _ in range(2):
        steps.load("v\n1\n", maria, to="keyless")
    with connect_database(steps.endpoints["maria"]) as database:
        table = database.inspect(database.locate("keyless"))
        database.retype(table, table.columns[0], types.read_type("v", "int"))

    assert maria.rows("SELECT * FROM t") == [(1, 2)]
    assert maria.rows("SELECT * FROM keyless") == [(1,), (1,)]
    assert ([column.name for column in table.columns], table.key) == (["v"], [])


def test_a_server_that_hides_its_warnings_is_not_trusted(steps, maria, restricted, set_global):
    maria.run("CREATE TABLE t (v tinytext)")
    set_global("max_error_count", 0)

    with pytest.raises(StepError, match="max_error_count"):
        steps.load(f'v\n"a{" " * 300}"\n', maria)

    assert maria.rows("SELECT * FROM t") == []


def test_a_merge_ignores_a_key_that_the_server_generated(steps, maria, sqlite):
    maria.run("CREATE TABLE t (my_row_id bigint AUTO_INCREMENT INVISIBLE PRIMARY KEY, id int, v text)")
    sqlite.run("CREATE TABLE s (id int PRIMARY KEY, v text); INSERT INTO s VALUES (7, 'a')")

    for _ in range(2):
        steps.copy(sqlite, maria, table="s", mode="merge")

    assert maria.rows("SELECT * FROM t") == [(7, "a")]


def test_a_table_with_a_zero_date_as_a_default_is_loaded(steps, maria):
    zero = "datetime NOT NULL DEFAULT '0000-00-00 00:00:00'"
    maria.run(f"CREATE TABLE t (id int PRIMARY KEY, made {zero}, sent {zero})")

    counts = steps.load("id,made\n1,2024-03-10\n2,0000-00-00\n", maria, mode="merge", tolerate=50)

    assert (counts.loaded, counts.failed) == (1, 1)
    with pytest.raises(StepError, match="cannot hold"):
        steps.sql(maria, "UPDATE t SET made = '0000-00-00'")


def test_a_copy_has_no_timeouts_and_sql_keeps_its_users_limit(steps, maria, sqlite, log_in, set_global):
    log_in("WITH MAX_STATEMENT_TIME 50")
    idle = [f"idle_{kind}transaction_timeout" for kind in ("", "readonly_", "write_")]
    for name in idle:
        set_global(name, 50)
    query = "SELECT " + ", ".join(f"@@{name} AS {name}" for name in ("max_statement_time", *idle))

    steps.copy(maria, sqlite, query=query)
    steps.sql(maria, query)

    assert sqlite.rows("SELECT * FROM t") == [(0, 0, 0, 0)]
    assert [float(steps.result.outputs[name]) for name in ("max_statement_time", *idle)] == [50, 0, 0, 0]


def test_too_many_connections_is_named_and_waited_for(steps, maria, sqlite, log_in, background, monkeypatch):
    with connect_database(log_in("WITH MAX_USER_CONNECTIONS 1")) as other:
        other.describe()
        with monkeypatch.context() as patched, pytest.raises(StepError, match="too many connections"):
            patched.setattr(busy, "WAIT_SECONDS", 0)
            steps.copy(maria, sqlite, query="SELECT 1 AS v")
        steps.prepare()
        running = background(steps.copy, maria, sqlite, query="SELECT 1 AS v")
        wait_for(lambda: "free connection" in steps.log)

    assert running.result().loaded == 1


def test_a_vector_is_a_json_array(steps, maria, sqlite, monkeypatch):
    # MariaDB 10 has no such type, so bytes stand in for it.
    maria.run("CREATE TABLE t (id int PRIMARY KEY, v varbinary(12))")
    monkeypatch.setattr(catalog, "_text", lambda native: native.replace("varbinary(12)", "vector(3)"))
    good, bad = (
        "[0.1, -1234567, 1e-30]",
        ["[]", "[1, 2, 3, 4]", "[1e60]", '[""NaN""]', "[null]", "null", "{}"],
    )
    text = "id,v\n0,\n" + "".join(f'{number},"{v}"\n' for number, v in enumerate([good, *bad], 1))

    counts = steps.load(text, maria, mode="merge", tolerate=100)
    steps.copy(maria, sqlite, table="t")

    assert counts.failed == len(bad)
    assert maria.rows("SELECT v FROM t ORDER BY id") == [(None,), (struct.pack("<3f", 0.1, -1234567, 1e-30),)]
    assert sqlite.rows("SELECT v FROM t ORDER BY id") == [(None,), (good,)]


def test_mysqls_own_json_would_drop_a_repeated_key():
    values = pa.array(['{"a": {"b": 1, "b": 2}}', '{"a": {"a": 1}}'])

    assert list(literals.find_altered(values, types.read_type("v", "json"), mariadb=False)) == [0]


def test_a_driver_that_might_skip_tls_is_not_used(maria, monkeypatch):
    class Changed(pymysql.Connection):
        def __init__(self, **options):
            super().__init__(**options)
            del self._ssl_required

    monkeypatch.setattr(pymysql, "Connection", Changed)

    with pytest.raises(StepError, match="PyMySQL"):
        check_connection(replace(maria.endpoint, options={"sslmode": "require"}))


def test_a_read_through_sqlalchemy_is_whole_and_names_a_full_server(
    steps, maria, sqlite, log_in, set_global, monkeypatch
):
    maria.run("CREATE TABLE s (id int); INSERT INTO s VALUES (1), (2)")
    set_global("sql_select_limit", 1)
    other = replace(log_in("WITH MAX_USER_CONNECTIONS 1"), scheme="sqlalchemy+mysql+pymysql")
    steps.endpoints["other"] = other

    assert steps.copy("other", sqlite, query="SELECT * FROM s").loaded == 2
    with connect_database(steps.endpoints["maria"]) as first:
        first.describe()
        monkeypatch.setattr(busy, "WAIT_SECONDS", 0)
        with pytest.raises(StepError, match="too many connections"):
            check_connection(other)
