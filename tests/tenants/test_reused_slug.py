"""A tenant that takes a deleted one's slug neither skips nor doubles rows."""

import pytest

from apps.ops.tenants.deletion import delete_tenant
from apps.permissions.provision import create_tenant
from tests.support.api import make_client
from tests.support.cast import Warehouse, apply, connect, join
from tests.support.running import run_now

pytestmark = pytest.mark.django_db(transaction=True)
LOAD = """
    name: load
    steps:
      - id: load
        copy:
          from: {connection: warehouse, table: source}
          to: {%s}
          incremental: {column: id}
"""


@pytest.fixture
def target(tmp_path):
    found = Warehouse(tmp_path / "warehouse.db")
    found.query("CREATE TABLE source AS SELECT 1 AS id UNION SELECT 2")
    return found


def onboard(slug, target, to, source=LOAD):
    tenant = create_tenant(slug=slug)
    connect(tenant, "warehouse", f"sqlite:///{target.path}")
    connect(tenant, "out", f"file://{target.path.parent}")
    return apply(tenant, source % to)


def load_and_delete(workflow):
    assert run_now(workflow).loaded == 2
    assert delete_tenant(tenant=workflow.tenant, slug=workflow.tenant.slug, seconds=60)


@pytest.mark.parametrize("scope", ["", ", scope: {customer: $(tenant)}"])
def test_a_table_with_the_deleted_tenants_rows_is_refused_until_they_are_gone(target, scope):
    to, others = f"connection: warehouse, table: sales{scope}", 2 * bool(scope)
    if scope:
        run_now(onboard("globex", target, to))
    old = onboard("acme", target, to)
    token = make_client(join(old.tenant, "ada", "admin"))
    load_and_delete(old)

    for _ in range(2):  # The slug is taken a second time, and then a third.
        new = onboard("acme", target, to)
        refused = run_now(new)
        assert (refused.error_code, refused.loaded) == ("deleted_tenants_rows", 0)
        assert ("Delete the rows where customer is acme" if scope else "Empty it") in refused.error
        assert token.get("/api/v1/workflows/").status_code == 401

        target.query("DELETE FROM sales" + " WHERE customer = 'acme'" * bool(scope))
        assert (run_now(new).loaded, run_now(new).status) == (2, "no_work")
        assert target.query("SELECT count(*) FROM sales") == [(2 + others,)]
        delete_tenant(tenant=new.tenant, slug="acme", seconds=60)


def test_another_scope_in_the_same_table_is_free(target):
    to = "connection: warehouse, table: sales, scope: {customer: %s}"
    load_and_delete(onboard("acme", target, to % "old"))

    assert run_now(onboard("acme", target, to % "new")).loaded == 2


def test_a_file_that_is_loaded_whole_is_not_doubled_either(target):
    to, source = "connection: out, path: sales.csv", LOAD.replace("incremental: {column: id}", "")
    load_and_delete(onboard("acme", target, to, source))

    assert run_now(onboard("acme", target, to, source)).error_code == "deleted_tenants_rows"


def test_a_file_with_the_deleted_tenants_rows_is_refused_until_it_is_gone(target):
    to, file = "connection: out, path: sales.csv", target.path.parent / "sales.csv"
    load_and_delete(onboard("acme", target, to))
    new = onboard("acme", target, to)

    assert run_now(new).error_code == "deleted_tenants_rows"
    file.unlink()
    assert run_now(new).loaded == 2
    target.query("INSERT INTO source VALUES (3)")
    assert (run_now(new).loaded, file.read_text().split()) == (1, ["id", "1", "2", "3"])
