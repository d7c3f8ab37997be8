"""A PostgreSQL target whose steps wait at a gate until the test opens it."""

import psycopg
import pytest

from tests.support.cast import apply, connect
from tests.support.waiting import wait_for

GATE = "SELECT pg_advisory_xact_lock_shared(7)"


class Depot:
    def __init__(self, tenant, url, database):
        self.tenant, self.url, self.database = tenant, url, database

    def add_writer(self, name, *, then=GATE, connection="depot", table="orders", options=""):
        """A workflow that adds its name to `orders`, and runs `then` before it commits."""
        run = f"INSERT INTO {table} (writer) VALUES ('{name}'); {then}"
        sql = f'{{connection: {connection}, writes: [{table}], run: "{run}"}}'
        return apply(self.tenant, f"name: {name}\nsteps:\n  - id: write\n    sql: {sql}\n    {options}\n")

    def open_gate(self):
        self.database.execute("SELECT pg_advisory_unlock(7)")

    def list_writers(self):
        return [name for (name,) in self.database.execute("SELECT writer FROM orders ORDER BY id")]

    def list_sessions(self, event):
        """The process ids of the sessions that wait for `advisory` (the gate), `PgSleep` or a `relation`."""
        query = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND wait_event = %s"
        return [pid for (pid,) in self.database.execute(query, [event])]

    def wait_for_session(self, event="advisory", *, other_than=()):
        return wait_for(lambda: set(self.list_sessions(event)).difference(other_than), what=event).pop()


@pytest.fixture
def depot(transactional_db, acme, postgres_url):
    connect(acme, "depot", postgres_url)
    with psycopg.connect(postgres_url, autocommit=True) as database:
        database.execute("CREATE TABLE orders (id serial, writer text); SELECT pg_advisory_lock(7)")
        yield Depot(acme, postgres_url, database)
