"""Tables are found and described alike by a new session, and by a reused one with its prepared queries."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

from apps.engine.columns import Column, Kind
from apps.engine.connection_pool import ConnectionPool
from apps.engine.connectors import connect, connect_database
from apps.engine.connectors.tables import TableName
from apps.engine.endpoints import Access, parse_url
from apps.engine.monitor import Monitor
from tests.support.waiting import wait_for

ODD = "it's \\ :name $1 %s é"
TABLES = f"""
    CREATE SCHEMA "Sales"; CREATE TABLE "Sales"."Orders" (); CREATE TABLE "Sales".orders ();
    CREATE TABLE "People" (); CREATE DOMAIN code AS varchar(3) NOT NULL;
    CREATE TABLE "{ODD}" (
        a code, "b ""x" int GENERATED ALWAYS AS IDENTITY, c int GENERATED ALWAYS AS (1) STORED UNIQUE,
        parent int REFERENCES "{ODD}" (c), PRIMARY KEY ("b ""x", a)
    );
    CREATE TABLE child (c int REFERENCES "{ODD}" (c) ON DELETE CASCADE)
"""


@pytest.fixture(params=["new", "reused"])
def database(request, postgres_url):
    endpoint, monitor = replace(parse_url("db", postgres_url), access=Access(trusted=True)), Monitor()
    with closing(ConnectionPool()) as pool:
        monitor.pool = pool if request.param == "reused" else None
        with connect_database(endpoint, monitor) as first:
            first.execute(TABLES)
        with connect_database(endpoint, monitor) as database:
            yield database
            assert bool(database.query("TABLE pg_prepared_statements")) == (request.param == "reused")


def test_an_exact_name_wins_and_otherwise_letter_case_is_ignored(database):
    expected = {
        "Sales.Orders": "Sales.Orders",
        "sales.Orders": "Sales.Orders",
        "SALES.ORDERS": "Sales.orders",
        "people": "public.People",
        ODD: f"public.{ODD}",
        "orders": "public.orders",
        "sales.New": "Sales.New",
        "Other.New": "Other.New",
    }

    assert {name: str(database.locate(name)) for name in expected} == expected


def test_a_table_is_described_with_its_key_and_the_tables_that_refer_to_it(database):
    table = database.inspect(TableName("public", ODD))

    assert [(one.name, one.native_type, one.nullable) for one in table.columns] == [
        ("a", "character varying(3)", False),
        ('b "x', "integer", False),
        ("c", "integer", True),
        ("parent", "integer", True),
    ]
    assert (table.key, table.computed, table.insert_only) == (['b "x', "a"], {"c"}, {'b "x'})
    assert (table.refers_to_itself, table.cascades_to) == (True, ["child"])
    assert database.inspect(TableName("public", "People")).columns == []
    assert database.inspect(TableName("public", "people")) is None


def test_a_table_is_created_in_a_schema_that_another_step_has_just_made(postgres):
    columns = [Column("id", Kind.INTEGER)]
    with connect(postgres.endpoint) as target, postgres.connect() as other, ThreadPoolExecutor() as pool:
        # The second time, the session's caches are warm, so nothing else makes it read the news.
        for schema in ("first", "second"):
            target.begin()
            other.execute(f"BEGIN; CREATE SCHEMA {schema}")
            creating = pool.submit(target.create_table, TableName(schema, "t"), columns, [])
            wait_for(lambda: postgres.rows("SELECT 1 FROM pg_locks WHERE NOT granted"))
            other.execute("COMMIT")
            creating.result()
            target.commit()

    assert postgres.rows("SELECT count(*) FROM second.t") == [(0,)]
