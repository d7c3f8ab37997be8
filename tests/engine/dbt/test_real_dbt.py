"""dbt takes seconds to start, so it runs four times here. All else is tested on artifacts."""

from urllib.parse import quote
from uuid import uuid4

import psycopg
import pytest

from apps.alerts.evaluate import evaluate_run
from apps.engine.definition.dbt import DbtSpec
from apps.engine.errors import StepError, Stopped
from apps.engine.steps import dbt
from apps.execution.actions.restart.service import restart_run
from apps.monitoring import lineage
from tests.support.cast import apply, connect, reload
from tests.support.dbt import install_project
from tests.support.running import read_log, run_now, work_off
from tests.support.waiting import wait_for

SALES = """
CREATE TABLE sales (id int, amount text, at timestamptz DEFAULT now() - interval '73 hours');
INSERT INTO sales VALUES (1, '5'), (NULL, '5'), (NULL, 'card 4111'), (NULL, '7');
"""
WORKFLOW = """
name: marts
steps:
  - id: models
    dbt:
      project: shop
      connection: dw
      schema: acme-marts
      exclude: slow
      threads: 1
      vars: {note: "it's --full-refresh: 😀"}
"""
PASSWORD = "p{{ 7*7 }}'\"w: #d"


@pytest.fixture
def project(tmp_path):
    return install_project(tmp_path / "shop")


def test_a_build_shows_its_nodes_and_a_restart_finishes_it(
    transactional_db, settings, acme, tenant_admin, postgres, project, tmp_path
):
    role, secret = f"dbt_{uuid4().hex}", psycopg.sql.Literal(PASSWORD).as_string()
    postgres.run(f"{SALES} CREATE ROLE {role} SUPERUSER LOGIN PASSWORD {secret}")
    connect(acme, "dw", f"postgresql://{role}:{quote(PASSWORD, safe='')}@{postgres.url.partition('@')[2]}")
    settings.TOWPATH_PROGRAMS, files = project, set((tmp_path / "shop").rglob("*"))

    run = run_now(apply(acme, WORKFLOW))

    nodes = {node.name: node for node in run.nodes.exclude(parent=None)}
    assert {name: (node.display_kind, node.status) for name, node in nodes.items()} == {
        "regions": ("seed", "success"),
        "orders": ("model", "success"),
        "amounts": ("model", "failed"),
        "largest": ("model", "skipped"),
        "revenue": ("model", "skipped"),
        "not_null_orders_id": ("test", "failed"),
        "unique_orders_amount": ("test", "warning"),
    }
    assert nodes["not_null_orders_id"].error == "Test not_null_orders_id failed: 3 rows."
    assert nodes["revenue"].skip_reason == "Skipped because test not_null_orders_id failed."
    assert nodes["largest"].skip_reason == "Skipped because model amounts failed."
    orders = nodes["orders"]
    assert (orders.loaded, orders.needs) == (4, ["cleaned"])
    assert run.started_at < orders.started_at < orders.finished_at < run.finished_at
    rest = "1 more failed: test not_null_orders_id. dbt skipped 2."
    assert run.error == f'Model amounts failed: “invalid input syntax for type integer: "card 4111"”. {rest}'
    assert evaluate_run(run).problems["failed"].endswith(f"(dbt_build_failed). Model amounts failed. {rest}")

    postgres.run("UPDATE sales SET id = 2, amount = '5'")
    restart_run(member=tenant_admin, run=run)
    work_off()

    run = reload(run)
    assert (run.status, run.warning) == ("warning", "models: Test unique_orders_amount warned: 1 row.")
    assert evaluate_run(run).problems["check_warning"].endswith("Test unique_orders_amount warned: 1 row.")
    assert postgres.rows('SELECT DISTINCT note FROM "acme-marts".orders') == [("it's --full-refresh: 😀",)]
    tables = list(lineage.find_tables(tenant_admin))
    traced = lineage.trace(tenant_admin, tables)
    found = {one.name: traced[one.identity] for one in tables}
    assert list(found.pop("dw: public.sales").readers) == ["marts"]
    assert {name: (*one.writers, one.last_load.loaded) for name, one in found.items()} == {
        f"dw: acme-marts.{table}": ("marts", rows)
        for table, rows in {"regions": 2, "orders": 4, "amounts": 4, "largest": 1, "revenue": 1}.items()
    }
    for line in ("START sql table model acme-marts.revenue", "OK created sql table model acme-marts.revenue"):
        assert line in read_log(run)
    assert set((tmp_path / "shop").rglob("*")) == files


def test_stop_ends_the_statement_and_keeps_what_had_finished(steps, make_store, project, background):
    # Behind a pooler, the server is not asked to notice that dbt has gone.
    postgres, reports = make_store("pg", "pgbouncer"), []
    job = steps.prepare(programs=project, keep_reports=reports.extend)
    sleeping = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()"
    running = background(dbt.run, DbtSpec(project="shop", connection="pg", select="+slow"), job)
    try:
        wait_for(lambda: running.done() or postgres.rows(sleeping), timeout=120)
    finally:
        job.monitor.stop()

    with pytest.raises(Stopped):
        running.result()
    wait_for(lambda: not postgres.rows(sleeping))
    assert [(one.name, one.status, one.rows) for one in reports] == [
        ("regions", "success", 2),
        ("slow", "cancelled", None),
    ]
    assert not postgres.has_table("slow")


def test_freshness_names_the_stale_source_and_the_one_that_dbt_leaves_out(steps, postgres, project):
    postgres.run(SALES)
    reports, spec = [], DbtSpec(project="shop", connection="pg", command="source freshness")

    with pytest.raises(StepError, match="1 more failed: source raw"):
        steps.do(dbt, spec, programs=project, keep_reports=reports.extend)

    messages = {one.name: one.message for one in reports}
    assert messages["raw.sales"] == "Source raw.sales is stale: its newest row is 3 days old."
    assert messages["raw.gone"].startswith('Source raw.gone failed: “relation "public.gone" does not exist')
