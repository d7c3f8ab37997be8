"""Every database connector is a parameter of `target` and `source`, and so must pass the same tests."""

import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from uuid import uuid4

import psycopg
import pytest

from apps.engine.connectors.duckdb import sandbox
from apps.engine.definition.copy import CopySpec
from apps.engine.definition.reset import ResetSpec, WatermarkSpec
from apps.engine.definition.sql import SqlSpec
from apps.engine.endpoints import Access, parse_url
from apps.engine.job import Job
from apps.engine.steps import copy, reset, sql, watermark
from tests.support import mysql
from tests.support.clickhouse import run_clickhouse

SYSTEMS = ["sqlite", "postgresql", "mysql", "pgbouncer"]
# The part of the suite that also runs through a pooler, as a role with odd defaults.
FOR_PGBOUNCER = ("test_copy_modes.py", "test_round_trips.py", "test_sql.py", "test_stop_and_recovery.py")
ODD_DEFAULTS = {
    "extra_float_digits": "0",
    "DateStyle": "SQL, DMY",
    "IntervalStyle": "sql_standard",
    "TimeZone": "Asia/Kathmandu",
    "bytea_output": "escape",
    "standard_conforming_strings": "off",
    "array_nulls": "off",
    "default_transaction_isolation": "serializable",
}
# Tests and files that ask what MySQL does not do, or in SQL that it lacks. connectors/mysql has its own.
NOT_FOR_MYSQL = (
    "test_test_run.py",
    "test_a_deferred_constraint_fails_the_step_for_certain",
    "test_common_types_come_back_exact",
    "test_a_last_select_gives_outputs_and_a_copy_its_counts",
    "test_statements_run_with_bound_parameters_and_are_counted",
    "test_a_failing_statement_rolls_back_the_others",
    "test_sql_can_run_outside_a_transaction",
)


def pytest_collection_modifyitems(items):
    def is_left_out(item):
        given = getattr(getattr(item, "callspec", None), "params", {})
        systems = [given[name] for name in ("source", "target", "store") if name in given]
        # Every connector meets SQLite, which keeps the number of pairs small.
        is_unpaired = len(systems) > 1 and "sqlite" not in systems
        if "pgbouncer" in systems and (is_unpaired or item.path.name not in FOR_PGBOUNCER):
            return True
        if "mysql" not in systems:
            return False
        return is_unpaired or item.path.name in NOT_FOR_MYSQL or item.originalname in NOT_FOR_MYSQL

    items[:] = [item for item in items if not is_left_out(item)]


def trust(name, url):
    return replace(parse_url(name, url), access=Access(trusted=True))


class Store:
    """A database as another program sees it."""

    def __init__(self, name, url):
        self.name, self.url = name, url
        self.endpoint = trust(name, url)
        self.system = self.endpoint.scheme

    def connect(self):
        if self.system == "sqlite":
            return closing(sqlite3.connect(self.endpoint.path, isolation_level=None))
        return psycopg.connect(self.url, autocommit=True)

    def run(self, script):
        with self.connect() as connection:
            (connection.executescript if self.system == "sqlite" else connection.execute)(script)

    def rows(self, query):
        with self.connect() as connection:
            return connection.execute(query).fetchall()

    def has_table(self, name):
        if self.system == "sqlite":
            return bool(self.rows(f"SELECT 1 FROM sqlite_master WHERE name = '{name}'"))
        return self.rows(f"SELECT to_regclass('{name}') IS NOT NULL")[0][0]


class MySQLStore(Store):
    def connect(self):
        return mysql.Client(self.endpoint)

    def has_table(self, name):
        return bool(self.rows(f"SHOW TABLES LIKE '{name}'"))


class DuckStore(Store):
    @contextmanager
    def connect(self):
        # A process can open a file only once, so this shares the steps' opening.
        opening = sandbox.acquire(Path(self.endpoint.path), read_only=False)
        try:
            with opening.root.cursor() as connection:
                yield connection
        finally:
            sandbox.release(opening)

    def has_table(self, name):
        return bool(self.rows(f"SELECT 1 FROM duckdb_tables() WHERE table_name = '{name}'"))


class Steps:
    """Runs steps against the test's stores and its folder, `inbox`. `job` is the next or latest attempt."""

    def __init__(self, inbox):
        self.inbox = inbox
        self.endpoints = {"inbox": trust("inbox", f"file://{inbox}")}
        self.prepare()

    def prepare(self, **details):
        self.rejects = []
        self.job = Job(self.endpoints, keep_rejects=self.rejects.extend, stream="acme/orders", **details)
        self.used = False
        return self.job

    def _run(self, module, spec):
        if self.used:
            self.prepare()
        self.used = True
        self.result = module.run(spec, self.job)
        return self.job.monitor.counts

    def copy(self, source, target, *, to="t", mode="append", key=(), options=None, **reading):
        origin = {"connection": getattr(source, "name", source), **reading}
        destination = {"connection": target.name, "table": to, "mode": mode, "key": key}
        counts = self._run(
            copy, CopySpec.model_validate({"from": origin, "to": destination, **(options or {})})
        )
        assert counts.received == counts.loaded + counts.skipped + counts.failed
        assert counts.loaded == counts.inserted + counts.updated
        return counts

    def load(self, text, target, *, tolerate=0, **details):
        (self.inbox / "in.csv").write_text(text)
        details.setdefault("options", {"max_error_percent": tolerate})
        return self.copy("inbox", target, path="in.csv", **details)

    def do(self, module, spec, **details):
        self.prepare(**details)
        self._run(module, spec)
        return self.result.outputs

    @property
    def log(self):
        return "\n".join(message.text for message in self.job.monitor.messages)

    def sql(self, target, run, **options):
        return self._run(sql, SqlSpec(connection=target.name, run=run, **options))


@pytest.fixture
def steps(tmp_path):
    (tmp_path / "inbox").mkdir()
    return Steps(tmp_path / "inbox")


@pytest.fixture
def make_store(request, steps, tmp_path):
    def make(name, system=None, url=None):
        if system in ("postgresql", "pgbouncer"):
            url = request.getfixturevalue("make_postgres_database")()
        if system == "mysql":
            url = url or request.getfixturevalue("make_mysql_database")()
        store = (MySQLStore if system == "mysql" else Store)(name, url or f"sqlite:///{tmp_path}/{name}.db")
        if system == "pgbouncer":
            store.endpoint = trust(name, request.getfixturevalue("route_oddly")(url))
        steps.endpoints[name] = store.endpoint
        return store

    return make


@pytest.fixture(scope="session")
def route_oddly(postgres_server, pgbouncer):
    """A function that returns a database's URL through the pooler, for the role with odd defaults."""
    role = f"odd_{uuid4().hex}"
    with psycopg.connect(postgres_server.url("postgres"), autocommit=True) as connection:
        connection.execute(f"CREATE ROLE {role} SUPERUSER LOGIN PASSWORD '{postgres_server.password}'")
        for name, value in ODD_DEFAULTS.items():
            connection.execute(f"ALTER ROLE {role} SET {name} = '{value}'")
    return lambda url: pgbouncer.route(url).replace("//tester:", f"//{role}:")


@pytest.fixture(params=SYSTEMS)
def target(request, make_store):
    return make_store("warehouse", request.param)


@pytest.fixture(params=SYSTEMS)
def source(request, make_store):
    return make_store("shop", request.param)


@pytest.fixture
def postgres(make_store):
    return make_store("pg", "postgresql")


@pytest.fixture
def guest(postgres, make_store):
    """The same database as `postgres`, through a new role that may only create tables. Its name is `role`."""
    role = f"guest_{uuid4().hex}"
    postgres.run(f"CREATE ROLE {role} LOGIN PASSWORD 'guest'; GRANT ALL ON SCHEMA public TO {role}")
    store = make_store("guest", url=f"postgresql://{role}:guest@{postgres.url.partition('@')[2]}")
    store.role = role
    return store


@pytest.fixture
def maria(make_store):
    return make_store("maria", "mysql")


@pytest.fixture
def sqlite(make_store):
    return make_store("lite", "sqlite")


@pytest.fixture(scope="session")
def chdb():
    if not find_spec("chdb"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chdb is not installed")
    with run_clickhouse() as running:
        yield running


@pytest.fixture
def house(chdb, make_store):
    name = f"d{uuid4().hex}"
    chdb.rows("default", f"CREATE DATABASE {name} ENGINE = Atomic")
    store = make_store("house", url=f"clickhouse://default@127.0.0.1:{chdb.port}/{name}")
    store.run = store.rows = lambda sql: chdb.rows(name, sql)
    return store


@pytest.fixture
def duck(steps, tmp_path):
    store = DuckStore("duck", f"duckdb:///{tmp_path}/duck.duckdb")
    steps.endpoints["duck"] = store.endpoint
    return store


@pytest.fixture
def background():
    with ThreadPoolExecutor() as pool:
        yield pool.submit


class Feed:
    """An incremental copy from table `s` to table `t`, and what people can do to it."""

    def __init__(self, steps, source, target, mode="append", reading=None, tolerate=0, **incremental):
        self.steps, self.source, self.target = steps, source, target
        self.spec = CopySpec.model_validate(
            {
                "from": {"connection": getattr(source, "name", source), **(reading or {"table": "s"})},
                "to": {
                    "connection": target.name,
                    "table": "t",
                    "mode": mode,
                    "key": ["id"] * (mode == "merge"),
                },
                "incremental": incremental or {"column": "at"},
                "max_error_percent": tolerate,
            }
        )

    def run(self, **details):
        self.steps.prepare(**details)
        counts = self.steps._run(copy, self.spec)
        assert counts.received == counts.loaded + counts.skipped + counts.failed
        return counts

    def has_work(self):
        return copy.has_work(self.spec, Job(self.steps.endpoints, stream="acme/orders"))

    def reset(self, *truncate, prefix="acme/"):
        self.steps.prepare()
        return self.steps._run(
            reset, ResetSpec(connection=self.target.name, prefix=prefix, truncate=truncate)
        )

    def set_watermark(self, value):
        self.steps._run(watermark, WatermarkSpec(copy=self.spec, stream="acme/orders", value=value))

    def add(self, *rows):
        self.source.run("INSERT INTO s (id, at) VALUES " + ", ".join(map(repr, rows)).replace("None", "NULL"))

    @property
    def ids(self):
        return [row[0] for row in self.target.rows("SELECT id FROM t ORDER BY id")]

    @property
    def watermark(self):
        return self.steps.result.marks[0].after

    @property
    def warnings(self):
        return " ".join(self.steps.job.monitor.warnings)


@pytest.fixture
def follow(steps):
    return partial(Feed, steps)


@pytest.fixture(params=SYSTEMS)
def store(request, make_store):
    """One database that is both source and target, with a table `s` whose cursor is `at`."""
    made = make_store("shop", request.param)
    made.run("CREATE TABLE s (id int, at timestamp, v text)")
    return made
