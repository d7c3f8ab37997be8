"""The source for other databases, through the dialects whose servers the tests start."""

from dataclasses import replace

import pytest

from apps.engine.connectors import check_connection
from apps.engine.endpoints import Access, parse_url
from apps.engine.errors import StepError, Stopped
from apps.engine.monitor import Monitor
from apps.engine.preview import list_sources, preview
from tests.support.waiting import wait_for

DIALECTS = {"postgresql": "sqlalchemy+postgresql+psycopg", "mysql": "sqlalchemy+mysql+pymysql"}


@pytest.fixture(params=DIALECTS)
def behind(request, make_store):
    store = make_store("behind", request.param)
    make_store("other", url=store.url.replace(request.param, DIALECTS[request.param], 1))
    return store


@pytest.mark.parametrize("reading", [{"table": "S"}, {"query": "SELECT * FROM s ORDER BY id"}], ids=str)
def test_values_arrive_exact(steps, behind, sqlite, reading):
    binary = {"postgresql": ("bytea", "'\\x00ff'"), "mysql": ("blob", "x'00ff'")}[behind.system]
    columns = "id bigint, n decimal(30,10), f double precision, at timestamp, d date, t time, v text, "
    columns += f"b {binary[0]}"
    behind.run(
        f"CREATE TABLE s ({columns}); CREATE TABLE back ({columns}); INSERT INTO s (id) VALUES (1);"
        "INSERT INTO s VALUES (9007199254740993, 12345678901234567890.0000000001, 0.30000000000000004, "
        f"'2024-03-10 02:30:00.000001', '0001-01-01', '23:59:59', '007 ', {binary[1]})"
    )

    steps.copy("other", sqlite, **reading)
    steps.copy(sqlite, behind, table="t", to="back")

    assert behind.rows("SELECT * FROM back ORDER BY id") == behind.rows("SELECT * FROM s ORDER BY id")


@pytest.mark.parametrize("reading", [{"table": "s"}, {"query": "SELECT * FROM s"}], ids=str)
def test_only_new_rows_are_read(follow, behind, sqlite, reading):
    behind.run("CREATE TABLE s (id int, at timestamp); INSERT INTO s VALUES (1, '2024-03-10 02:30:00')")
    feed = follow("other", sqlite, reading=reading)
    feed.run()
    assert not feed.has_work()

    behind.run("INSERT INTO s VALUES (2, '2024-03-10 02:30:00'), (3, '2024-03-11 00:00:00')")

    assert (feed.run().loaded, feed.ids) == (2, [1, 2, 3])


def test_a_query_takes_parameters_and_cannot_write(steps, behind, sqlite):
    behind.run("CREATE TABLE s (v text); INSERT INTO s VALUES ('it''s 5%'), ('b')")
    steps.prepare(parameters={"v": "it's 5%"})

    steps.copy("other", sqlite, query="SELECT v, ' :v 5%' AS w FROM s WHERE v = :v")
    for query in ("DELETE FROM s", "SELECT 1 AS v DELETE FROM s", "SELECT * INTO u FROM s"):
        with pytest.raises(StepError, match="one SELECT"):
            steps.copy("other", sqlite, query=query)

    assert sqlite.rows("SELECT * FROM t") == [("it's 5%", " :v 5%")]


def test_tables_can_be_browsed(steps, behind):
    behind.run("CREATE TABLE wanted (id int); INSERT INTO wanted VALUES (7)")
    endpoint = steps.endpoints["other"]

    [name] = list_sources(endpoint, Monitor(), "wanted")["names"]

    assert preview(endpoint, Monitor(), {"table": name})["rows"] == [["7"]]
    assert "through" in check_connection(endpoint)


@pytest.mark.parametrize("behind", ["postgresql"], indirect=True)
def test_stop_ends_a_query_where_the_driver_can(steps, behind, sqlite, background):
    running = background(steps.copy, "other", sqlite, query="SELECT pg_sleep(30)::text AS v")
    wait_for(lambda: behind.rows("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'"))

    steps.job.monitor.stop()

    assert isinstance(running.exception(timeout=10), Stopped)


@pytest.mark.parametrize("behind", ["postgresql"], indirect=True)
def test_a_url_leads_only_to_the_server_that_a_site_admin_named(steps, behind):
    endpoint = steps.endpoints["other"]
    for option in ("odbc_connect=x", "unix_socket=x", "read_default_file=x", "driver=./own.so"):
        with pytest.raises(StepError, match="URL"):
            parse_url("other", f"{endpoint.display_url}?{option}")
    for change, cause in [
        ({"access": Access(networks=("127.0.0.0/8",))}, "site admin"),
        ({"database": "a;Server=b"}, "plain name"),
        ({"scheme": "sqlalchemy+sqlite"}, "not a file"),
        ({"scheme": "sqlalchemy+absent"}, "not installed"),
    ]:
        with pytest.raises(StepError, match=cause):
            check_connection(replace(endpoint, **change))


@pytest.mark.parametrize("reading", [{"table": "s"}, {"query": "SELECT * FROM s ORDER BY id DESC"}], ids=str)
def test_values_that_the_driver_or_the_servers_defaults_would_round(steps, behind, sqlite, reading):
    span = "interval" if behind.system == "postgresql" else "text"
    behind.run(f"CREATE TABLE s (id int, f float4, span {span})")
    behind.run("INSERT INTO s VALUES (1, 0.1, NULL), (2, 1234567, '1 mon')")
    if behind.system == "postgresql":
        behind.run(f"ALTER DATABASE {behind.endpoint.database} SET extra_float_digits = 0")

    steps.copy("other", sqlite, **reading)

    assert sqlite.rows("SELECT * FROM t")[:: -1 if "query" in reading else 1] == [
        (1, 0.1, None),
        (2, 1234567, "1 mon"),
    ]


@pytest.mark.parametrize("behind", ["postgresql"], indirect=True)
def test_a_roles_timeouts_are_lifted(steps, behind, sqlite):
    names = ("statement_timeout", "idle_in_transaction_session_timeout")
    for name in names:
        behind.run(f"ALTER DATABASE {behind.endpoint.database} SET {name} = '50s'")

    steps.copy("other", sqlite, query=f"SELECT setting FROM pg_settings WHERE name IN {names}")

    assert sqlite.rows("SELECT * FROM t") == [("0",), ("0",)]


def test_a_query_is_filtered_with_its_parameters_in_place(follow, behind, sqlite):
    behind.run("CREATE TABLE s (id int); INSERT INTO s VALUES (1), (2)")
    query = "WITH w AS (SELECT id, '5%' AS v FROM s WHERE id > :n) SELECT * FROM w WHERE id <> :n + 2"
    feed = follow("other", sqlite, reading={"query": query}, column="id")
    feed.run(parameters={"n": 1})

    behind.run("INSERT INTO s VALUES (3), (4)")
    feed.run(parameters={"n": 1})

    assert sqlite.rows("SELECT * FROM t") == [(2, "5%"), (4, "5%")]


def test_a_roles_interval_style_changes_no_value(steps, postgres, guest, sqlite, make_store):
    postgres.run(f"ALTER ROLE {guest.role} SET IntervalStyle = 'sql_standard'")
    make_store("other", url=guest.url.replace("postgresql:", "sqlalchemy+postgresql+psycopg:"))

    steps.copy("other", sqlite, query="SELECT interval '-1 day -2 hours' AS v")

    assert sqlite.rows("SELECT v FROM t") == [("-1 days -02:00:00",)]
