"""Other tools copy an embedded site and put it back, or move it. Nobody runs `reconcile`."""

import os
import shutil
import sqlite3
from contextlib import closing
from datetime import timedelta
from importlib import import_module

import pytest
from django.apps import apps
from django.db import connection
from django.utils import timezone

from apps.core.errors import Refused
from apps.execution import scheduler
from apps.execution.agents import Reporter
from apps.execution.models import SiteState
from apps.execution.restores import witnesses
from apps.execution.restores.detection import check_for_restore
from apps.execution.restores.reconcile import accept_move
from apps.execution.tasks import refresh_watermarks
from apps.permissions.models import AuditEvent
from apps.workflows.models import Schedule
from tests.support.cast import apply, reload
from tests.support.orders import APPEND_ALL, list_loaded
from tests.support.processes import Towpath
from tests.support.running import run_now, start, work_off
from tests.support.stack import embedded_only

pytestmark = [embedded_only, pytest.mark.django_db(transaction=True)]
DATABASE = "towpath.sqlite3"


def replace_file(copy, private):
    (private / DATABASE).unlink()
    shutil.copy2(copy / DATABASE, private)


def overwrite_file(copy, private):
    shutil.copy2(copy / DATABASE, private)


def replace_folder(copy, private):
    shutil.rmtree(private)
    shutil.copytree(copy, private)


def overwrite_folder(copy, private):
    shutil.copytree(copy, private, dirs_exist_ok=True)


def replace_each_file(copy, private):
    """Replace the files one by one, as `rsync --delete` does."""
    for path in [path for path in private.rglob("*") if path.is_file()]:
        path.unlink()
    overwrite_folder(copy, private)


class Site:
    def __init__(self, private, copy):
        self.private, self.copy = private, copy

    def take_copy(self):
        connection.close()
        shutil.copytree(self.private, self.copy)

    def put_back(self, restore):
        connection.close()
        restore(self.copy, self.private)


@pytest.fixture
def site(settings, tmp_path):
    return Site(settings.TOWPATH_PRIVATE, tmp_path / "copy")


@pytest.fixture
def appending(acme, shop, warehouse):
    """A workflow that appends, and has run once."""
    run_now(workflow := apply(acme, APPEND_ALL + '    schedule: {cron: "0 2 * * *", enabled: true}\n'))
    warehouse.query("DELETE FROM orders")
    return workflow


def count_reconciles():
    return AuditEvent.objects.filter(action="site.reconcile").count()


@pytest.mark.parametrize(
    "restore", [replace_file, overwrite_file, replace_folder, overwrite_folder, replace_each_file]
)
def test_a_worker_does_not_append_again_however_often_the_copy_is_put_back(
    restore, site, appending, warehouse
):
    queued = start(appending)
    site.take_copy()
    work_off()
    ids = {run_now(appending).pk}

    for _ in range(2):
        site.put_back(restore)
        Reporter("worker").report()
        work_off()
        assert reload(queued).error_code == "restored"
        ids.add(run_now(appending).pk)

    assert len(ids) == 3
    assert list_loaded(warehouse) == [1] * 4 + [2] * 4 + [3] * 4
    assert count_reconciles() == 1


def test_a_scheduler_that_stayed_up_does_not_fire_a_slot_again(site, appending, warehouse):
    Schedule.objects.update(next_slot=timezone.now() - timedelta(days=1))
    site.take_copy()
    scheduler.tick(), work_off()

    with closing(sqlite3.connect(site.copy / DATABASE)) as copy:
        copy.backup(connection.connection)
    scheduler.tick(), work_off()

    assert list_loaded(warehouse) == [1, 2, 3]
    assert appending.runs.latest("pk").status == "skipped"


def test_a_definition_that_has_become_invalid_does_not_block_reconciling(site, appending, orders):
    Schedule.objects.update(next_slot=timezone.now() - timedelta(days=1), rule={"cron": "never"})
    queued = start(appending)
    appending.versions.update(source="name: all\nsteps: 7\n")
    site.take_copy()
    site.put_back(replace_folder)

    assert run_now(orders).error_code == "restored"
    assert reload(queued).error_code == "restored"
    assert run_now(orders).status == "success"


def test_a_witness_from_a_fast_clock_is_overtaken_at_once(appending):
    witnesses.record_position(SiteState.objects.get().pk, 2**52)

    check_for_restore(), check_for_restore()

    assert count_reconciles() == 1


def test_a_command_reconciles_before_it_starts_its_own_run(site, appending, orders, shop, warehouse):
    queued = start(appending)
    site.take_copy()
    work_off()
    site.put_back(replace_folder)

    with Towpath() as towpath:
        told = towpath.run("run", "all", "--tenant", "acme").stderr

    assert "has been reconciled" in told
    assert reload(queued).error_code == "restored"
    assert list_loaded(warehouse) == [1, 1, 2, 2, 3, 3]


def test_a_worker_is_asked_to_read_the_watermarks_again(site, orders, shop):
    run_now(orders)
    site.take_copy()
    shop.sell(4)
    run_now(orders)
    site.put_back(replace_folder)
    shutil.rmtree(site.private / "broker/export.default.queue", ignore_errors=True)

    check_for_restore()

    [message] = (site.private / "broker/export.default.queue").iterdir()
    assert refresh_watermarks.name in message.read_text()
    refresh_watermarks.run("default")
    assert orders.watermarks.get().value == "4"


@pytest.mark.parametrize(("has_run_since", "status"), [(True, "error"), (False, "success")])
def test_a_database_that_kept_no_counter_is_a_copy_if_the_site_has_kept_one(
    has_run_since, status, site, appending
):
    queued = start(appending)
    SiteState.objects.all().delete()
    if not has_run_since:
        forget_witnesses(site.copy, site.private)

    import_module("apps.execution.migrations.0004_mark_upgraded_site").mark_upgraded_site(apps, None)
    work_off()

    assert reload(queued).status == status


def change_permissions(copy, private):
    for path in private.rglob("*"):
        os.chown(path, os.getuid(), -1)
    (copy / "link").hardlink_to(private / DATABASE)


def rename_folder(copy, private):
    private.rename(copy / "away").rename(private)


def forget_witnesses(copy, private):
    shutil.rmtree(private / "position")


def move_and_say_so(copy, private):
    replace_folder(copy, private)
    accept_move()


@pytest.mark.parametrize(
    "change", [change_permissions, rename_folder, forget_witnesses, replace_file, move_and_say_so]
)
def test_a_site_that_lacks_nothing_goes_on(change, site, appending, warehouse):
    queued = start(appending)
    site.take_copy()

    site.put_back(change)
    scheduler.tick(), work_off()

    assert reload(queued).status == "success"
    assert list_loaded(warehouse) == [1, 2, 3]
    assert count_reconciles() == 0


def test_a_copy_that_lacks_work_is_no_move(site, appending):
    site.take_copy()
    run_now(appending)
    site.put_back(replace_file)

    with pytest.raises(Refused, match="has run steps since"):
        accept_move()
