"""Two tenants whose dbt steps reach one database."""

import pytest

from apps.alerts.evaluate import evaluate_run
from apps.connections.models import Connection
from apps.workflows.archive import archive_workflow, restore_workflow
from tests.support.cast import apply, command_line_member, connect
from tests.support.dbt import install_stand_in, make_artifacts, write_files
from tests.support.running import run_now

pytestmark = pytest.mark.django_db(transaction=True)


def define(tenant, options=""):
    step = f"{{id: models, dbt: {{project: shop, connection: dw, {options}}}}}"
    return apply(tenant, f"name: marts\nsteps: [{step}]")


@pytest.fixture(autouse=True)
def builds(acme, globex, settings, postgres_url, tmp_path):
    """Sets which model the stand-in builds. Whatever the step's schema, that is in the schema s."""
    settings.TOWPATH_PROGRAMS = install_stand_in(tmp_path, {})
    for tenant in (acme, globex):
        connect(tenant, "dw", postgres_url)

    def choose(model):
        files = make_artifacts((f"model.{model}", "success"), database=postgres_url.rpartition("/")[2])
        write_files(tmp_path / "left", files | {"target/sources.json": files["target/run_results.json"]})

    choose("orders")
    return choose


def test_the_second_tenant_is_refused_before_dbt_starts(acme, globex, tmp_path):
    first = define(acme)
    assert run_now(first).status == "success"
    (tmp_path / "seen.json").unlink()
    first = define(acme, "threads: 2")  # An edit that moves nothing frees nothing.

    run = run_now(define(globex))

    assert (run.status, run.error_code) == ("failed", "shared_table")
    assert "its own `schema`" in run.error
    assert "acme" not in run.error
    assert not (tmp_path / "seen.json").exists()
    assert run_now(first).status == "success"


@pytest.mark.parametrize("command", ["test", "source freshness"])
def test_checks_claim_nothing_and_are_not_refused(acme, globex, tmp_path, builds, command):
    def check():
        files = make_artifacts(("test.t", "pass"))
        write_files(tmp_path / "left", files | {"target/sources.json": files["target/run_results.json"]})
        return run_now(define(globex, f"command: {command}")).status

    assert check() == "success"
    builds("orders")
    assert run_now(define(acme)).status == "success"
    assert check() == "success"


def test_an_archived_workflow_gives_way_and_does_not_come_back_first(acme, globex):
    first, second, member = define(acme), define(globex), command_line_member(acme)
    run_now(first)

    archive_workflow(member=member, workflow=first)
    assert run_now(second).status == "success"
    restore_workflow(member=member, workflow=first)

    assert run_now(first).error_code == "shared_table"
    assert run_now(second).error_code == ""


def test_a_step_that_is_given_another_schema_gives_way_at_once(acme, globex):
    run_now(define(acme))
    define(acme, "schema: acme")

    assert run_now(define(globex)).status == "success"


def test_a_connection_that_leads_elsewhere_gives_way_with_its_next_run(acme, globex, postgres_url, builds):
    first = define(acme)
    run_now(first)
    Connection.objects.filter(tenant=acme).delete()
    connect(acme, "dw", f"{postgres_url.rpartition('/')[0]}/postgres")
    builds("other")
    run_now(first)
    builds("third")

    assert run_now(define(globex)).status == "success"


def test_a_table_that_both_build_warns_both_until_one_gives_it_up(acme, globex, builds):
    first, second = (define(tenant, "schema: $(tenant)") for tenant in (acme, globex))
    assert run_now(first).status == "success"

    for workflow in (second, second, first):
        run = run_now(workflow)
        assert run.status == "warning"
        assert "Another tenant also writes dw: s.orders" in evaluate_run(run).problems["check_warning"]

    builds("other")
    assert run_now(second).status == "success"
    builds("orders")
    assert run_now(first).status == "success"
