import pytest

from tests.support.schemas import Migrated


@pytest.fixture(params=["sqlite", "postgresql", "mysql", "duckdb"])
def warehouse(request, make_store):
    return request.getfixturevalue("duck") if request.param == "duckdb" else make_store("dw", request.param)


@pytest.fixture
def t(steps, sqlite, warehouse):
    """A table of SQLite that is replicated to each kind of target."""
    return Migrated(steps, sqlite, warehouse)
