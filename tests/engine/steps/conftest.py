"""Every database connector is a parameter of `target` and `source`, and so must pass the same tests."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import psycopg
import pytest

from apps.engine.definition.copy import CopySpec
from apps.engine.definition.sql import SqlSpec
from apps.engine.endpoints import Access, parse_url
from apps.engine.job import Job
from apps.engine.steps import copy, sql

SYSTEMS = ["sqlite", "postgresql"]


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

    def sql(self, target, run, **options):
        return self._run(sql, SqlSpec(connection=target.name, run=run, **options))


@pytest.fixture
def steps(tmp_path):
    (tmp_path / "inbox").mkdir()
    return Steps(tmp_path / "inbox")


@pytest.fixture
def make_store(request, steps, tmp_path):
    def make(name, system=None, url=None):
        if system == "postgresql":
            url = request.getfixturevalue("make_postgres_database")()
        store = Store(name, url or f"sqlite:///{tmp_path}/{name}.db")
        steps.endpoints[name] = store.endpoint
        return store

    return make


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
def sqlite(make_store):
    return make_store("lite", "sqlite")


@pytest.fixture
def background():
    with ThreadPoolExecutor() as pool:
        yield pool.submit
