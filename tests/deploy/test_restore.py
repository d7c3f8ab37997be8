"""The site goes on after a backup, is lost, and is restored. The targets are never touched."""

import io
from datetime import timedelta
from zipfile import ZipFile

import pytest
from cryptography.fernet import Fernet
from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import connection
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.recorder import MigrationRecorder
from django.utils import timezone

from apps.connections.endpoints import load_endpoints, locate_site_database
from apps.connections.services import add_site_database
from apps.core.errors import Refused
from apps.execution.actions.reset import reset_workflow
from apps.execution.actions.restart.service import restart_run
from apps.execution.actions.undo import undo_run
from apps.execution.agents import Reporter
from apps.execution.backfills.service import retry_backfill
from apps.execution.restores.watermarks import refresh_watermarks
from apps.execution.triggers.schedule import fire_schedules
from apps.execution.worker.queue import FOREGROUND
from apps.locks.models import Lock
from apps.ops.backup.archive import MANIFEST, Manifest
from apps.ops.backup.create import back_up
from apps.ops.backup.restore import restore
from apps.permissions.members import command_line_member
from apps.permissions.provision import create_tenant
from apps.runs.models import Run
from apps.tenants.models import Tenant
from apps.workflows.models import Schedule
from apps.workflows.services import apply_workflow
from tests.support.backfills import Daily, finish, read_status
from tests.support.cast import Warehouse, apply, connect, reload
from tests.support.orders import APPEND_ALL, LOAD_ORDERS, list_loaded
from tests.support.running import lose_worker, run_now, start, work_off
from tests.support.stack import embedded_only

pytestmark = [embedded_only, pytest.mark.django_db(transaction=True)]

NIGHTLY = '    schedule: {cron: "0 2 * * *", enabled: true}\n'


def take_backup():
    back_up(backup := io.BytesIO())
    return backup


def lose_site():
    call_command("flush", interactive=False, verbosity=0, inhibit_post_migrate=True)


def go_back_to(backup, **options):
    lose_site()
    return [*restore(backup, **options), *refresh_watermarks()]


def change_manifest(backup, change):
    changed = io.BytesIO()
    with ZipFile(backup) as old, ZipFile(changed, "w") as new:
        manifest = Manifest.model_validate_json(old.read(MANIFEST))
        change(manifest)
        for name in old.namelist():
            new.writestr(name, manifest.model_dump_json() if name == MANIFEST else old.read(name))
    return changed


def test_loads_go_on_from_the_ledgers_even_for_a_workflow_that_the_backup_lacks(
    orders, shop, warehouse, inbox, acme
):
    files = LOAD_ORDERS.replace("name: orders", "name: files").replace("{column: id}", "{files: true}")
    files = files.replace("shop, table: orders", "inbox, path: '*.csv'")
    run_now(orders)
    backup = take_backup()
    shop.sell(4)
    (inbox / "a.csv").write_text("id,item\n10,rope\n")
    run_now(orders), run_now(apply(acme, files))

    go_back_to(backup)

    assert orders.watermarks.get().value == "4"
    assert run_now(orders).status == "no_work"
    shop.sell(5)
    (inbox / "b.csv").write_text("id,item\n11,oar\n")
    run_now(orders), run_now(apply(acme, files))
    assert list_loaded(warehouse) == [1, 2, 3, 4, 5, 10, 11]


def test_unfinished_runs_that_had_since_finished_do_not_run_again_unasked(acme, shop, warehouse):
    workflow, member = apply(acme, APPEND_ALL), command_line_member(acme)
    shop.query("ALTER TABLE orders RENAME TO hidden")
    failed = run_now(workflow)
    shop.query("ALTER TABLE hidden RENAME TO orders")
    running, _ = lose_worker(workflow, after_commit=False)
    queued = start(workflow)
    backup = take_backup()
    warehouse.query("CREATE TABLE orders AS SELECT 1 AS id, 'loaded meanwhile' AS item")

    notes = go_back_to(backup)
    work_off()

    assert [reload(run).error_code for run in (running, queued)] == ["restored", "restored"]
    assert sum("was active in the backup" in note for note in notes) == 2
    assert not Lock.objects.exclude(state="unsettled").exists()
    for run in (failed, running, queued):
        with pytest.raises(Refused, match="restored from a backup"):
            restart_run(member=member, run=run)
    assert list_loaded(warehouse) == [1]
    restart_run(member=member, run=queued, node=queued.nodes.get())
    work_off()
    assert list_loaded(warehouse) == [1, 1, 2, 3]
    assert not Lock.objects.exists()


def test_a_backfill_that_went_on_after_the_backup_loads_no_day_again(acme, inbox, warehouse):
    daily = Daily(acme, inbox, warehouse)
    daily.fill(1, 1)
    backfill = daily.start(2, 3)
    backup = take_backup()
    finish()

    go_back_to(backup)
    finish()

    assert (read_status(backfill), reload(backfill).is_unresolved) == ("failed", True)
    with pytest.raises(Refused, match="restored from a backup"):
        retry_backfill(member=daily.member, backfill=backfill, resume=True)
    assert daily.list_statuses(daily.fill(1, 4)) == ["skipped", "failed", "failed", "loaded"]
    assert daily.loaded == [1, 2, 3, 4]


def test_a_run_that_was_queued_behind_a_reset_has_a_step_to_restart_from(acme, shop, warehouse):
    workflow, member = apply(acme, APPEND_ALL), command_line_member(acme)
    reset_workflow(member=member, workflow=workflow)
    queued = start(workflow)

    go_back_to(take_backup())

    with pytest.raises(Refused, match="choose the step"):
        restart_run(member=member, run=queued)
    restart_run(member=member, run=queued, node=queued.nodes.get())
    work_off()
    assert list_loaded(warehouse) == [1, 2, 3]


def test_a_run_that_cannot_duplicate_rows_is_simply_restarted(acme, shop, warehouse):
    workflow = apply(
        acme,
        """
        name: nested
        steps:
          - id: both
            steps:
              - id: load
                copy:
                  from: {connection: shop, table: orders}
                  to: {connection: warehouse, table: orders}
                  incremental: {column: id}
        """,
    )
    run = start(workflow)
    backup = take_backup()
    work_off()
    shop.sell(4)

    go_back_to(backup)
    restart_run(member=command_line_member(acme), run=run)
    work_off()

    assert reload(run).status == "success"
    assert list_loaded(warehouse) == [1, 2, 3, 4]


@pytest.mark.parametrize(("idempotent", "status", "total"), [("true", "success", 4), ("false", "no_work", 3)])
def test_a_later_step_catches_up_with_a_lost_load_where_that_duplicates_nothing(
    idempotent, status, total, acme, shop, warehouse
):
    count = f"""      - id: count
        idempotent: {idempotent}
        sql: {{connection: warehouse, run: "UPDATE total SET n = (SELECT count(*) FROM orders)"}}
    """
    workflow = apply(acme, LOAD_ORDERS + count)
    warehouse.query("CREATE TABLE total AS SELECT 0 AS n")
    run_now(workflow)
    backup = take_backup()
    shop.sell(4)
    run_now(workflow, first_step="load")

    go_back_to(backup)

    assert [run_now(workflow).status for _ in range(2)] == [status, "no_work"]
    assert warehouse.query("SELECT n FROM total") == [(total,)]


def test_a_slot_fires_again_only_where_that_duplicates_nothing(acme, shop, warehouse):
    appending = apply(acme, APPEND_ALL.rstrip(" ") + NIGHTLY)
    incremental = apply(acme, LOAD_ORDERS + NIGHTLY)
    Schedule.objects.update(next_slot=timezone.now() - timedelta(days=3))
    backup = take_backup()
    fire_schedules(), work_off()
    loaded = list_loaded(warehouse)

    go_back_to(backup)
    fire_schedules(), work_off()

    assert list_loaded(warehouse) == loaded == [1, 1, 2, 2, 3, 3]
    assert (appending.runs.get().status, incremental.runs.get().status) == ("skipped", "success")
    assert Schedule.objects.get(workflow=appending).next_slot > timezone.now()


def test_no_id_is_given_out_again_so_undo_removes_only_its_own_rows(acme, shop, warehouse):
    workflow, member = apply(acme, LOAD_ORDERS + "    undo: 5\n"), command_line_member(acme)
    kept = run_now(workflow)
    backup, runs, tenants = take_backup(), set(), set()
    for sale in (4, 5, 6):
        if runs:
            go_back_to(backup)
        shop.sell(sale)
        runs.add(run_now(workflow).pk)
        tenants.add(create_tenant(slug="newcomer").pk)

    assert len(runs) == len(tenants) == 3
    undo_run(member=member, run=Run.objects.get(pk=max(runs)), foreground=True)
    work_off(FOREGROUND)
    assert list_loaded(warehouse) == [1, 2, 3, 4, 5]
    refused = undo_run(member=member, run=kept, foreground=True)
    work_off(FOREGROUND)
    assert reload(refused).error_code == "later_load"


def test_a_change_of_target_that_is_applied_again_keeps_the_new_targets_watermark(
    orders, shop, warehouse, acme
):
    def move():
        source = LOAD_ORDERS.replace("warehouse, table: orders", "warehouse, table: moved")
        apply_workflow(member=command_line_member(acme), source=source, watermarks="keep")

    run_now(orders)
    backup = take_backup()
    move(), shop.sell(4), run_now(orders)

    go_back_to(backup)
    move(), shop.sell(5), run_now(orders)

    assert warehouse.query("SELECT id FROM moved ORDER BY id") == [(4,), (5,)]


def test_a_tenants_database_comes_back_unless_a_newer_one_is_there(tenant_admin, acme, settings, tmp_path):
    settings.TOWPATH_HOME = tmp_path / "old"
    kept = add_site_database(member=tenant_admin)
    old = Warehouse(kept.path)
    old.query("CREATE TABLE orders AS SELECT 1 AS id")
    backup = take_backup()
    old.query("INSERT INTO orders VALUES (2)")

    go_back_to(backup)
    assert list_loaded(old) == [1, 2]

    settings.TOWPATH_HOME = tmp_path / "new"
    go_back_to(backup)
    assert reload(kept).path == str(locate_site_database(acme.pk))
    assert list_loaded(Warehouse(reload(kept).path)) == [1]


def test_a_backup_whose_key_is_missing_is_refused_whole(acme, settings):
    settings.TOWPATH_ENCRYPTION_KEYS = [key := Fernet.generate_key().decode()]
    connect(acme, "crm", "postgresql://etl:hunter2@127.0.0.1:1/crm")
    backup = take_backup()
    assert key.encode() not in ZipFile(backup).read(MANIFEST)
    settings.TOWPATH_ENCRYPTION_KEYS = [Fernet.generate_key().decode()]

    with pytest.raises(Refused, match="No key opens 1 "):
        go_back_to(backup)

    assert not Tenant.objects.exists()
    settings.TOWPATH_ENCRYPTION_KEYS.append(key)
    restore(backup)
    settings.TOWPATH_ENCRYPTION_KEYS.pop()
    assert load_endpoints(acme.pk, ["crm"])["crm"].secrets["password"] == "hunter2"


def test_a_backup_from_before_a_migration_is_brought_up_to_date(viewer):
    last = ("auth", "0012_alter_user_first_name_max_length")

    def age(manifest):
        later = MigrationExecutor(connection).loader.graph.backwards_plan(last)
        manifest.migrations -= set(later)
        apps_kept = MigrationExecutor(connection).loader.project_state(list(manifest.migrations)).models
        manifest.tables = {
            label: table
            for label, table in manifest.tables.items()
            if tuple(label.lower().split(".")) in apps_kept
        }

    go_back_to(change_manifest(take_backup(), age))

    assert User.objects.get().username == "viewer"
    assert last in MigrationRecorder(connection).applied_migrations()
    assert not Run.objects.exists()


def test_what_cannot_be_restored_is_refused_with_the_reason(acme):
    Reporter("clock").report()
    backup = take_backup()
    newer = change_manifest(backup, lambda manifest: manifest.migrations.add(("runs", "9999_later")))

    for file, options, reason in [
        (backup, {}, "not empty"),
        (backup, {"moving": True}, "was running"),
        (newer, {}, "newer Towpath"),
        (io.BytesIO(backup.getvalue()[:-500]), {}, "not a whole"),
    ]:
        with pytest.raises(Refused, match=reason):
            restore(file, **options)
    assert Tenant.objects.get() == acme
