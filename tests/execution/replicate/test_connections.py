"""A worker copies one PostgreSQL table after another on the same connections, and with few statements."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from apps.connections.models import Connection
from apps.engine.connection_pool import ConnectionPool
from apps.execution.actions.stop import stop_run
from apps.execution.tasks import look_for_work
from apps.execution.worker.dispatch import claim_node
from apps.execution.worker.execute import work_on
from apps.permissions.members import command_line_member
from tests.support.cast import apply, connect
from tests.support.running import reload, run_now, start
from tests.support.waiting import wait_for

pytestmark = pytest.mark.django_db(transaction=True)
MIRROR = """
    name: mirror
    steps:
      - id: shop
        replicate:
          from: {connection: shop, tables: shop.*}
          to: {connection: warehouse, schema: copy}
          parallel: 1
"""
SESSIONS = """
    SELECT pid FROM pg_stat_activity
    WHERE datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()
"""


@pytest.fixture
def database(acme, postgres_url):
    """Holds the tables a, b and c in the schema `shop`. Both of acme's connections lead to it."""
    for name in ("shop", "warehouse"):
        connect(acme, name, postgres_url)
    with psycopg.connect(postgres_url, autocommit=True) as database:
        database.execute("CREATE SCHEMA shop; CREATE SCHEMA copy")
        for table in "abc":
            database.execute(f"CREATE TABLE shop.{table} (id int PRIMARY KEY, name text, price numeric(8,2))")
            database.execute(f"INSERT INTO shop.{table} VALUES (1, 'pen', 2.5)")
        yield database


@pytest.fixture
def mirror(acme, database):
    return apply(acme, MIRROR)


@pytest.fixture
def pool():
    with closing(ConnectionPool()) as pool:
        yield pool


def work(pool, nodes=1):
    for _ in range(nodes):
        work_on(claim_node("default"), pool=pool)


def expect_sessions(database, count):
    wait_for(lambda: len(database.execute(SESSIONS).fetchall()) == count)
    return set(database.execute(SESSIONS))


def add_trigger(database, table, body):
    database.execute(
        f"CREATE TABLE copy.{table} (LIKE shop.{table} INCLUDING ALL); "
        f"CREATE FUNCTION on_{table}() RETURNS trigger LANGUAGE plpgsql "
        f"AS $$ BEGIN {body}; RETURN NULL; END $$; "
        f"CREATE TRIGGER t AFTER INSERT ON copy.{table} EXECUTE FUNCTION on_{table}()"
    )


def test_a_worker_writes_all_tables_in_one_session_and_then_disconnects(mirror, database):
    database.execute("CREATE TABLE writers (pid int)")
    for table in "abc":
        add_trigger(database, table, "INSERT INTO writers VALUES (pg_backend_pid())")
    run = start(mirror)

    while reload(run).is_active:
        look_for_work("default")

    assert database.execute("SELECT count(*), count(DISTINCT pid) FROM writers").fetchone() == (3, 1)
    expect_sessions(database, 0)


def test_the_next_run_has_connections_of_its_own(mirror, database, pool):
    start(mirror)
    work(pool, 2)
    first = expect_sessions(database, 2)
    work(pool, 2)
    assert expect_sessions(database, 2) == first

    start(mirror)
    work(pool)

    expect_sessions(database, 0)


def test_what_a_trigger_leaves_in_the_session_does_not_reach_the_next_table(mirror, database):
    litter = "CREATE TEMP TABLE litter (); PERFORM pg_advisory_lock(1); SET search_path = copy"
    add_trigger(database, "a", f"{litter}; SET default_transaction_read_only = on")
    is_clean = (
        "to_regclass('litter') IS NULL AND current_schema() = 'public' "
        "AND NOT EXISTS (SELECT FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid())"
    )
    add_trigger(database, "b", f"ASSERT {is_clean}")

    run = run_now(mirror)

    assert (run.status, run.loaded) == ("success", 3)


def test_a_failed_table_leaves_no_connection(mirror, database, pool):
    add_trigger(database, "b", "PERFORM missing()")
    run = start(mirror)

    work(pool, 3)
    expect_sessions(database, 0)
    work(pool)

    assert (reload(run).status, reload(run).loaded) == ("failed", 2)


def test_stop_ends_the_statement_of_a_reused_session_and_leaves_no_connection(acme, mirror, database, pool):
    add_trigger(database, "b", "PERFORM pg_sleep(600)")
    run = start(mirror)
    work(pool, 2)

    def stop():
        with closing(connection):
            wait_for(lambda: database.execute(f"{SESSIONS} AND wait_event = 'PgSleep'").fetchall())
            stop_run(member=command_line_member(acme), run=run)

    with ThreadPoolExecutor(1) as thread:
        stopping = thread.submit(stop)
        work(pool)
        stopping.result()

    assert (reload(run).status, database.execute("TABLE copy.b").fetchall()) == ("cancelled", [])
    expect_sessions(database, 0)


def test_a_session_that_the_server_has_ended_is_replaced(mirror, database, pool):
    run = start(mirror)
    work(pool, 2)
    database.execute(SESSIONS.replace("pid FROM", "pg_terminate_backend(pid) FROM"))
    expect_sessions(database, 0)

    work(pool, 2)

    assert (reload(run).status, reload(run).loaded) == ("success", 3)


def test_a_changed_connection_applies_to_the_next_table(mirror, database, pool):
    run = start(mirror)
    work(pool, 2)
    Connection.objects.filter(name="shop").update(is_trusted=False)

    work(pool, 2)

    assert (reload(run).status, reload(run).loaded) == ("failed", 1)


def test_nothing_is_kept_behind_a_pooler(acme, mirror, pgbouncer, postgres_url, pool):
    Connection.objects.all().delete()
    for name in ("shop", "warehouse"):
        connect(acme, name, pgbouncer.route(postgres_url))
    run = start(mirror)

    work(pool, 4)

    assert (reload(run).status, reload(run).loaded, len(pool)) == ("success", 3, 0)


@pytest.mark.parametrize(("is_first", "budget"), [(True, 45), (False, 30)])
def test_a_table_makes_few_statements(mirror, pool, monkeypatch, is_first, budget):
    """From its claim to the creation of the next table's node. A later run finds no change.

    COPY is not counted, nor is PREPARE, which a session does once.
    """
    if not is_first:
        run_now(mirror)
    run = start(mirror)
    work(pool, 2)
    sent, execute = [], psycopg.RawCursor.execute

    def record(cursor, sql, *arguments, **options):
        if not sql.startswith(b"PREPARE"):
            sent.append(sql)
        return execute(cursor, sql, *arguments, **options)

    monkeypatch.setattr(psycopg.RawCursor, "execute", record)
    with CaptureQueriesContext(connection) as captured:
        work(pool)

    in_portal = [one["sql"] for one in captured if one["sql"].split()[0] not in ("BEGIN", "COMMIT")]
    assert reload(run).received == 2
    assert 0 < len(sent) <= budget, "\n".join(" ".join(one.decode().split())[:100] for one in sent)
    assert len(in_portal) <= 38, "\n".join(one[:100] for one in in_portal)
