"""Real steps of each kind on a remote agent. Every call crosses as JSON, and is made twice."""

import os
import subprocess
import sys

import psycopg
import pytest
from django.core.files.base import ContentFile

from apps.cdc.models import Subscription
from apps.connections.services import add_site_database, may_keep_databases
from apps.connections.uploads import save_upload
from apps.engine.definition.alter import AlterSpec
from apps.engine.programs.catalog import Command, Programs
from apps.engine.worker import wire
from apps.engine.worker.orders import Order
from apps.execution.actions.alter_table import alter_table
from apps.execution.actions.reload_rejects import reload_rejects
from apps.execution.actions.reset import reset_workflow, set_watermark
from apps.execution.actions.test_run import start_test_run
from apps.execution.actions.undo import undo_run
from apps.execution.actions.verify import start_verify
from apps.execution.worker.dispatch import claim_node
from apps.nodes.rejects import find_parts, read_rejects
from apps.runs.models import Run
from apps.workflows.services import apply_workflow
from tests.support.api import make_client
from tests.support.boundary import add_remote_agent, open_portal, work_off_remotely
from tests.support.cast import Warehouse, apply, connect, reload
from tests.support.dbt import install_stand_in, make_artifacts
from tests.support.running import list_statuses, lose_worker, read_log, start

pytestmark = pytest.mark.django_db(transaction=True)

ORDERS = """
    undo: true
    steps:
      - id: load
        copy:
          from: {connection: shop, table: orders}
          to: {connection: warehouse, table: orders, mode: merge, key: [id]}
          incremental: {column: id}
"""


@pytest.fixture(autouse=True)
def depot(acme, warehouse):
    add_remote_agent("depot", acme)


@pytest.fixture
def shop(acme, tmp_path):
    shop = Warehouse(tmp_path / "shop.db")
    shop.query("CREATE TABLE orders (id integer PRIMARY KEY, total integer)")
    shop.query("INSERT INTO orders VALUES (1, 10), (2, 20)")
    connect(acme, "shop", f"sqlite:///{shop.path}")
    return shop


def write(text):
    return f"    name: flow\n    agent: depot\n    {text.strip()}"


def finish(run):
    work_off_remotely()
    return reload(run)


def test_steps_loops_and_programs(acme, inbox, warehouse, settings):
    settings.TOWPATH_PROGRAMS = Programs(commands={"greet": Command(run=("echo", "hello"))})
    for name in "ab":
        (inbox / f"{name}.csv").write_text(f"name\n{name}\n")
    steps = """
    parameters: {day: {type: date, default: "2024-02-29"}}
    steps:
      - id: load
        for_each: {connection: inbox, path: "*.csv"}
        copy: {from: {connection: inbox, path: "{{ item }}"}, to: {connection: warehouse, table: names}}
      - id: stamp
        for_each: {connection: warehouse, query: SELECT name FROM names}
        sql: {connection: warehouse, run: "INSERT INTO names VALUES (:item_name || :day)"}
      - {id: put_away, file: {operation: move, connection: inbox, path: "*.csv", to: done/}}
      - {id: greet, command: {name: greet}}
      - {id: look, check: {connection: warehouse, query: SELECT * FROM names, severity: warn}}
      - {id: break, sql: {connection: warehouse, run: SELECT * FROM nowhere}}
    """
    run = finish(start(apply(acme, write(steps))))

    assert (run.status, run.error_step, "nowhere" in run.error) == ("failed", "break", True)
    assert sorted(warehouse.query("SELECT * FROM names")) == [
        ("a",),
        ("a2024-02-29",),
        ("b",),
        ("b2024-02-29",),
    ]
    assert (list_statuses(run)["look"], len(list(read_rejects(find_parts(run))))) == ("warning", 4)
    assert (read_log(run).count("hello"), run.file_operations.filter(operation="moved").count()) == (1, 2)


def test_a_probe_and_the_actions_on_a_copy(acme, shop, warehouse, tenant_admin):
    flow = apply(acme, write(ORDERS))
    own = {"member": tenant_admin, "workflow": flow}

    def list_ids():
        return [id for (id,) in warehouse.query("SELECT id FROM orders ORDER BY id")]

    assert [finish(start(flow)).status for _ in range(2)] == ["success", "no_work"]
    shop.query("INSERT INTO orders VALUES (3, 30)")
    assert (finish(start_test_run(**own, source=flow.version.source)).loaded, list_ids()) == (1, [1, 2])
    run = finish(start(flow))
    assert (list_ids(), flow.watermarks.get().value) == ([1, 2, 3], "3")
    assert (finish(undo_run(member=tenant_admin, run=run, foreground=True)).status, list_ids()) == (
        "success",
        [1, 2],
    )

    warehouse.query("UPDATE orders SET total = 11 WHERE id = 1")
    found = finish(start_verify(**own)).verifications.get()
    assert (found.different, found.read_samples()[0]["columns"]) == (1, {"total": ["10", "11"]})

    change = AlterSpec(connection="warehouse", table="orders", operation="add", column="note", type="text")
    assert finish(alter_table(**own, change=change, when_free=True)).status == "success"
    finish(set_watermark(**own, step="load", value="1", foreground=True))
    assert flow.watermarks.get().value == "1"
    finish(reset_workflow(**own, truncate=True, foreground=True))
    assert (warehouse.query("SELECT note FROM orders"), flow.watermarks.count()) == ([], 0)


def test_a_watermark_is_kept_from_a_former_target(acme, shop, tenant_admin, tmp_path):
    finish(start(apply(acme, write(ORDERS))))
    connect(acme, "lake", f"sqlite:///{tmp_path}/lake.db")
    shop.query("INSERT INTO orders VALUES (3, 30)")
    source = write(ORDERS).replace("warehouse", "lake")

    run = finish(start(apply_workflow(member=tenant_admin, source=source, watermarks="keep").workflow))

    assert (run.status, Warehouse(tmp_path / "lake.db").query("SELECT id FROM orders")) == ("success", [(3,)])


def test_stored_files_arrive_and_rejected_rows_are_loaded_again(acme, warehouse, editor, monkeypatch):
    monkeypatch.setattr("apps.engine.worker.rejects.BATCH_CHARACTERS", 1)
    warehouse.query("CREATE TABLE stock (n integer CHECK (n < (1 + 1)))")
    save_upload(member=editor, file=ContentFile(b"n\n1\n2\n3\n", name="stock.csv"))
    steps = """
    listener: true
    steps:
      - id: upload
        copy:
          from: {connection: uploads, path: stock.csv}
          to: {connection: warehouse, table: stock}
          max_error_percent: 90
      - id: body
        copy: {from: {connection: request, path: body.csv}, to: {connection: warehouse, table: stock}}
    """
    apply(acme, write(steps))
    make_client(editor).generic("POST", "/api/v1/workflows/flow/listener/", b"n\n0\n", "text/csv")

    run = finish(Run.objects.get())
    assert (run.loaded, run.failed, find_parts(run).count()) == (2, 2, 2)

    for sql in ("ALTER TABLE stock RENAME TO old", "CREATE TABLE stock AS SELECT * FROM old"):
        warehouse.query(sql)
    assert finish(reload_rejects(member=editor, node=run.nodes.get(step="upload"))).loaded == 2
    assert sorted(warehouse.query("SELECT n FROM stock")) == [(0,), (1,), (2,), (3,)]


def test_a_replica_follows_its_source_s_log(acme, warehouse, make_postgres_database):
    connect(acme, "shop", url := make_postgres_database())
    step = "{from: {connection: shop}, to: {connection: warehouse}, changes: log}"
    flow = apply(acme, write(f"steps: [{{id: shop, replicate: {step}}}]"))
    with psycopg.connect(url, autocommit=True) as shop:
        shop.execute("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (2)")
        assert finish(start(flow)).loaded == 2
        shop.execute("ALTER TABLE t ADD note text; INSERT INTO t VALUES (3, 'new')")
        run = finish(start(flow))
        assert (run.loaded, run.schema_changes.get().column) == (1, "note")
        assert Subscription.objects.get().synced_at >= run.queued_at

        warehouse.query("CREATE TRIGGER closed BEFORE INSERT ON t BEGIN SELECT raise(ABORT, 'closed'); END")
        shop.execute("INSERT INTO t VALUES (4)")
        run = finish(start(flow))
    assert (run.status, run.error_step) == ("failed", "shop[public.t]")


@pytest.mark.parametrize("deletes", ["remove", "keep"])
def test_two_replicas_with_one_copy_are_found_out_without_each_other_s_secrets(
    acme, shop, warehouse, tmp_path, deletes
):
    other = Warehouse(tmp_path / "other.db")
    other.query("CREATE TABLE orders (id integer PRIMARY KEY, total integer)")
    connect(acme, "other", f"sqlite:///{other.path}")
    step = "{id: %s, replicate: {from: {connection: %s}, to: {connection: warehouse}, deletes: %s}}"
    steps = ", ".join(step % (*names, deletes) for names in [("a", "shop"), ("b", "other")])

    run = finish(start(apply(acme, write(f"steps: [{steps}]"))))

    assert (run.error_step, run.error_code) == ("b[orders]", "table_refused")
    assert warehouse.query("SELECT count(*) FROM orders") == [(2,)]


def test_dbt_s_models_become_nodes(acme, settings, postgres_url, tmp_path):
    connect(acme, "dw", postgres_url)
    files = make_artifacts(("model.a", "success"), database=postgres_url.rpartition("/")[2])
    settings.TOWPATH_PROGRAMS = install_stand_in(tmp_path, files)
    run = start(apply(acme, write("steps: [{id: models, dbt: {project: shop, connection: dw}}]")))

    assert work_off_remotely() >= {"claim_models", "keep_reports", "find_shared_tables"}
    assert list(run.nodes.values_list("step", "status")) == [("models", "success"), ("a", "success")]


def test_the_next_holder_settles_a_lost_claim_and_reports_only_on_its_own_agent_s(
    acme, make_postgres_database
):
    connect(acme, "dw", make_postgres_database())
    steps = "steps: [{id: a, sql: {connection: dw, writes: [t], run: CREATE TABLE IF NOT EXISTS t ()}}]"
    _, lost = lose_worker(apply(acme, f"name: local\n{steps}"), after_commit=True, unanswered=True)
    flow = apply(acme, write(steps))

    assert (finish(start(flow)).status, reload(lost).error_code) == ("success", "outcome_unknown")
    lost.run.nodes.update(agent="depot")
    assert (finish(start(flow)).status, reload(lost).status) == ("success", "success")


def test_an_order_has_no_secret_of_another_step_or_of_the_site(acme, settings):
    settings.TOWPATH_PORTAL_URLS = ["postgresql://portal:portal-secret@db.example.com/towpath"]
    for name in ("east", "west"):
        connect(acme, name, f"postgresql://user:{name}-secret@127.0.0.1:1/shop")
    step = "{id: %s, replicate: {from: {connection: %s}, to: {connection: warehouse}}}"
    start(apply(acme, write(f"steps: [{step % ('a', 'east')}, {step % ('b', 'west')}]")))

    sent = wire.encode(Order, open_portal(claim_node("depot")).make_order()).decode()

    assert "east-secret" in sent
    assert not [text for text in ("west", "portal-secret", os.fspath(settings.TOWPATH_HOME)) if text in sent]


def test_the_site_s_own_database_fails_with_the_reason(acme, tenant_admin):
    if not may_keep_databases():
        pytest.skip("this site keeps no databases")
    name = add_site_database(member=tenant_admin).name

    run = finish(start(apply(acme, write(f"steps: [{{id: a, sql: {{connection: {name}, run: SELECT 1}}}}]"))))

    assert (run.error_code, "the remote agent depot cannot reach" in run.error) == ("not_on_agent", True)


def test_the_engine_s_side_needs_no_django_and_loads_arrow_only_to_run_a_step():
    script = """
import importlib, pkgutil, sys
import apps.engine.worker.run
assert "pyarrow" not in sys.modules
for module in pkgutil.iter_modules(apps.engine.worker.__path__, "apps.engine.worker."):
    importlib.import_module(module.name)
import apps.engine.connectors.uploads
assert not {"django", "celery"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
