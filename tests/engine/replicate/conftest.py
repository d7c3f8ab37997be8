import pytest

from tests.support.replicas import staying_connected
from tests.support.schemas import Migrated


@pytest.fixture(params=["sqlite", "postgresql", "mysql", "duckdb"])
def warehouse(request, make_store):
    return request.getfixturevalue("duck") if request.param == "duckdb" else make_store("dw", request.param)


@pytest.fixture
def t(steps, sqlite, warehouse):
    """A table of SQLite that is replicated to each kind of target."""
    with staying_connected(warehouse):
        yield Migrated(steps, sqlite, warehouse)


@pytest.fixture(params=["sqlite-duckdb", "duckdb-postgresql", "postgresql-mysql", "mysql-sqlite"])
def route(request, make_store, duck):
    """A source and a target. Each system is one of them once."""
    source, target = (
        duck if name == "duckdb" else make_store(name, name) for name in request.param.split("-")
    )
    with staying_connected(source), staying_connected(target):
        yield source, target
