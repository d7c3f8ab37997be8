"""SQL Server and Oracle as sources, on fake drivers."""

from datetime import UTC, date, datetime

import pytest

from apps.engine.connectors import connect
from apps.engine.connectors.alchemy.dialects import Oracle
from apps.engine.connectors.alchemy.mssql import SQLServer
from apps.engine.definition.copy import SourceSpec
from apps.engine.errors import StepError
from tests.support import mssql_oracle

READINGS = [
    {"table": "s"},
    {"query": "WITH wanted AS (SELECT * FROM s WHERE id > :least) SELECT * FROM wanted"},
    {"query": "SELECT * FROM s ORDER BY id"},
]


@pytest.fixture
def serve(make_store, monkeypatch):
    def serve(system, script):
        behind = make_store("behind")
        behind.run(mssql_oracle.CATALOGS + script)
        server = mssql_oracle.Server(behind.endpoint.path)
        server.run = behind.run
        monkeypatch.setattr(mssql_oracle.StandIn, "server", server)
        make_store("other", url=f"sqlalchemy+{system}+standin://etl@127.0.0.1:1/shop")
        return server

    return serve


def copy(steps, target, **reading):
    steps.prepare(parameters={"least": 0})
    return steps.copy("other", target, **reading)


@pytest.mark.parametrize("reading", READINGS, ids=["table", "with", "ordered"])
def test_oracles_zoned_times_are_the_same_instants(steps, serve, postgres, reading):
    moment = "'2024-03-10 02:30:00.000001000+05:30'"
    serve(
        "oracle",
        "CREATE TABLE s (id INT, zoned ZONED, here LOCAL, fine NANOS); INSERT INTO s (id) VALUES (2);"
        f"INSERT INTO s VALUES (1, {moment}, {moment}, '2024-03-10 02:30:00.000000001')",
    )

    copy(steps, postgres, **reading)

    same = datetime(2024, 3, 9, 21, 0, 0, 1, UTC)
    assert postgres.rows("SELECT * FROM t ORDER BY id") == [
        (1, same, same, "2024-03-10 02:30:00.000000001"),
        (2, None, None, None),
    ]


@pytest.mark.parametrize("reading", READINGS, ids=["table", "with", "ordered"])
def test_a_seventh_digit_is_kept_or_rejected(steps, serve, sqlite, postgres, reading):
    serve(
        "mssql",
        "CREATE TABLE s (id INT, at DATETIME2, zoned DATETIMEOFFSET);"
        "INSERT INTO s VALUES (1, '2024-03-10 02:30:00.1234567', '2024-03-10 02:30:00.0000001 +01:00')",
    )
    postgres.run("CREATE TABLE t (id int, at timestamp, zoned timestamptz)")

    copy(steps, sqlite, **reading)
    with pytest.raises(StepError, match="rejected"):
        copy(steps, postgres, **reading)

    assert sqlite.rows("SELECT * FROM t") == [
        (1, "2024-03-10 02:30:00.1234567", "2024-03-10 01:30:00.0000001+00:00")
    ]


@pytest.mark.parametrize("reading", READINGS[:2], ids=["table", "with"])
def test_times_without_a_seventh_digit_get_a_timestamp_column(steps, serve, postgres, reading):
    serve(
        "mssql",
        "CREATE TABLE s (id INT, at DATETIME2); INSERT INTO s VALUES (1, '2024-03-10 02:30:00.1234560')",
    )

    copy(steps, postgres, **reading)

    assert postgres.rows("SELECT at FROM t") == [(datetime(2024, 3, 10, 2, 30, 0, 123456),)]


def test_a_querys_times_keep_the_text_that_rows_are_recognised_by(steps, serve):
    times = ["2024-03-10 02:30:00.0000000 +01:00", "2024-03-10 02:30:00.1000000 +01:00"]
    serve("mssql", f"CREATE TABLE s (at DATETIMEOFFSET); INSERT INTO s VALUES ('{times[0]}'), ('{times[1]}')")

    with connect(steps.endpoints["other"]) as source:
        [rows] = source.read(SourceSpec(connection="other", query="SELECT at FROM s"), {}).scan()

    assert rows["at"].to_pylist() == [str(mssql_oracle.read_moment(text.encode())) for text in times]


@pytest.mark.parametrize("reading", [{"table": "s"}, {"query": "SELECT * FROM s"}], ids=["table", "query"])
def test_a_row_version_waits_for_open_transactions_and_filters_the_read(follow, serve, sqlite, reading):
    server = serve("mssql", "CREATE TABLE s (id INT, version ROWVERSION)")
    feed = follow("other", sqlite, reading=reading, column="version", lookback="0")

    def commit(*versions):
        server.run("INSERT INTO s VALUES " + ", ".join(f"({one}, x'{one:016x}')" for one in versions))

    commit(*range(1, 50), 5000)
    server.active_version = 50
    feed.run()
    commit(50)
    server.active_version = 5001

    assert (feed.run().loaded, server.fetched) == (1, 3)
    assert (feed.run().loaded, server.fetched) == (0, 1)


def test_dates_are_sent_in_a_form_that_every_language_reads_alike(follow, serve, sqlite):
    server = serve("mssql", "CREATE TABLE s (id INT, at DATETIME2); INSERT INTO s VALUES (1, '2024-03-05')")
    feed = follow("other", sqlite, reading={"query": "SELECT * FROM s WHERE at >= :day"})

    for number in (2, 3):
        server.run(f"INSERT INTO s VALUES ({number}, '2024-03-1{number} 00:00:00.0000000')")
        feed.run(parameters={"day": date(2024, 3, 10)})

    assert feed.ids == [2, 3]


def test_a_replicas_row_versions_are_not_trusted(steps, serve):
    serve("mssql", "CREATE TABLE s (id INT, version ROWVERSION)").updateability = "READ_ONLY"

    with connect(steps.endpoints["other"]) as source:
        reader = source.read(SourceSpec(connection="other", table="s"), {})
        assert reader.watch_writers("version", steps.job.claim) is None


def test_a_date_is_text_only_where_a_date_would_be_misread():
    """Given a date, Oracle's TO_DATE parses its DD-MON-RR text, and finds the year 10."""
    given = {"day": date(2024, 3, 10)}
    oracle = Oracle().parse_query("SELECT TO_DATE(:day, 'YYYY-MM-DD') FROM s WHERE at > :day", given)
    mssql = SQLServer().parse_query("SELECT 'day ' + :day, :day + N'!' FROM s WHERE at > :day", given)

    assert (
        str(oracle.render_whole()) == "SELECT TO_DATE(('2024-03-10'), 'YYYY-MM-DD') FROM s WHERE at > :day "
    )
    assert mssql.text == (
        "SELECT 'day ' + ('2024-03-10'), ('2024-03-10') + N'!' FROM s WHERE at > CAST('2024-03-10' AS date)"
    )


POLICIES = {
    "mssql": """
        INSERT INTO security_policies VALUES (1, 1), (2, 0);
        INSERT INTO security_predicates VALUES
            (1, 'dbo.s', 0), (1, 'dbo.listed', 0), (1, 'dbo.unread', 0),
            (2, 'dbo.free', 0), (1, 'dbo.free', 1)
    """,
    "oracle": """
        INSERT INTO all_policies VALUES ('DBO', 'S', 'YES', 'YES'), ('DBO', 'LISTED', 'YES', 'YES'),
            ('DBO', 'UNREAD', 'YES', 'YES'), ('DBO', 'FREE', 'NO', 'YES'), ('DBO', 'FREE', 'YES', 'NO');
        INSERT INTO all_dependencies VALUES
            ('DBO', 'SHOWN', 'VIEW', 'DBO', 'ALIAS'), ('DBO', 'ALIAS', 'SYNONYM', 'DBO', 'S')
    """,
}


@pytest.mark.parametrize("system", POLICIES)
def test_a_read_names_the_tables_that_have_a_filter_policy(steps, serve, system):
    def find_filtered(**reading):
        with connect(steps.endpoints["other"]) as source:
            source.read(SourceSpec(connection="other", **reading), {})
            return [name.lower() for name in source.filtered_tables]

    tables = "".join(f"CREATE TABLE {name} (id INT);" for name in ("s", "listed", "free"))
    server = serve(system, f"{tables} CREATE VIEW shown AS SELECT * FROM s")
    assert find_filtered(table="s") == []
    server.run(POLICIES[system])

    assert find_filtered(table="s") == find_filtered(table="shown") == ["dbo.s"]
    query = "SELECT id FROM shown WHERE id IN (SELECT id FROM listed UNION SELECT id FROM free)"
    assert find_filtered(query=query) == ["dbo.listed", "dbo.s"]
    # sqlglot gives up on so many joins without ON.
    assert find_filtered(query=query + f" AND EXISTS (SELECT 1 FROM free{' JOIN free' * 20})") == [
        "dbo.listed",
        "dbo.s",
    ]
