"""Deleting a tenant leaves nothing of it, and takes nothing of another."""

import gzip
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
from axes.models import AccessAttempt, AccessLog
from django.apps import apps
from django.conf import settings
from django.contrib.auth.models import User
from django.core.files.base import ContentFile
from django.core.files.storage import default_storage
from django.db import IntegrityError, connection, transaction
from django.db.models.signals import pre_delete
from django.http import QueryDict
from django.utils import timezone

from apps.alerts.ended_runs import evaluate_ended_runs
from apps.alerts.models import Channel
from apps.connections.endpoints import locate_site_database
from apps.connections.mask_keys import ensure_mask_key
from apps.connections.services import add_allowance, add_site_database, may_keep_databases
from apps.connections.uploads import save_upload
from apps.core.errors import Refused
from apps.execution.backfills.service import Options, start_backfill
from apps.execution.models import RpcRequest
from apps.execution.restores.ids import set_last_id
from apps.execution.worker.dispatch import claim_node
from apps.execution.worker.execute import work_on
from apps.exports.models import Export
from apps.exports.services import start_export
from apps.exports.worker import work_on_exports
from apps.monitoring.rollups import update_rollups
from apps.nodes.models import LogLine
from apps.ops.tenants import rows
from apps.ops.tenants.deletion import advance_deletion, delete_tenant, work_on_deletions
from apps.ops.tenants.summary import describe_deletion
from apps.ops.tenants.suspension import resume_tenant
from apps.permissions import append_only
from apps.permissions.invitations import invite
from apps.permissions.members import command_line_member, set_member
from apps.permissions.models import AuditEvent
from apps.permissions.provision import create_tenant
from apps.portal.web.layouts import add_page
from apps.runs.models import Run
from apps.runs.web.exports import RunSource
from apps.storage.services import holding_files
from apps.tenants.models import Tenant
from apps.workflows.agents import save_agent
from tests.support.api import make_client, make_site_client
from tests.support.backfills import finish, march
from tests.support.cast import Warehouse, apply, connect, join, reload
from tests.support.openlineage import make_event, send
from tests.support.pages import add_log, add_node, add_run, client_for
from tests.support.running import Died, lose_worker, run_now, start
from tests.support.slots import sweep_alerts
from tests.support.waiting import wait_for

LOAD = """
    name: NAME-load
    schedule: {every: 1h, enabled: true}
    expect: {max_age: 1d}
    undo: 2
    steps:
      - id: NAME
        copy:
          from: {connection: uploads, path: NAME.csv}
          to: {connection: NAME-dw, table: NAME_sales, mode: merge, key: [id]}
          cast: {id: integer}
          max_error_percent: 60
"""
PUSH = """
    name: NAME-push
    listener: true
    steps:
      - id: load
        copy:
          from: {connection: request, path: body.csv}
          to: {connection: %s, table: pushed}
      - id: fail
        sql: {connection: NAME-dw, run: SELECT * FROM NAME_missing}
"""
SHARED = """
    name: shared
    steps:
      - id: load
        copy:
          from: {connection: warehouse, table: prices}
          to: {connection: warehouse, table: everyone, mode: replace, scope: {customer: $(tenant)}}
"""
AFTER = """
    name: NAME-after
    after: {workflows: [NAME-load, NAME-push]}
    steps: [{id: tidy, sql: {connection: NAME-dw, run: "SELECT :run_date"}}]
"""


def populate(name, folder, site_admin):
    """Return a tenant that has used every feature that stores something, with its name in all of it."""
    tenant = create_tenant(slug=name)
    admin, trusted = join(tenant, f"{name}-admin", "admin"), command_line_member(tenant)
    connect(tenant, f"{name}-dw", f"sqlite:///{folder}/{name}.db")
    hosted = add_site_database(member=admin).name if may_keep_databases() else f"{name}-dw"
    save_upload(member=admin, file=ContentFile(f"id,note\n1,{name}\nbad,{name}\n".encode(), f"{name}.csv"))
    add_allowance(member=trusted, kind="folder", value=f"/srv/{name}")
    add_page(member=admin, title=name)
    invite(member=admin, email=f"{name}@example.com", role="viewer")
    ensure_mask_key(tenant.pk)
    Channel.objects.create(tenant=tenant, name=name, medium="email").rules.create()
    RpcRequest.objects.create(tenant_id=tenant.pk, unsaved={"name": name}, arguments={})
    AccessLog.objects.create(username=admin.user.username)
    load, _, dated = (apply(tenant, source.replace("NAME", name)) for source in (LOAD, PUSH % hosted, AFTER))
    run = run_now(load)
    assert (run.error, run.loaded, run.failed) == ("", 1, 1)
    make_client(admin).post(
        f"/api/v1/workflows/{name}-push/listener/", f"n\n{name}\n", content_type="text/csv"
    )
    start_backfill(member=admin, workflow=dated, options=Options(march(1), march(2), every_day=True))
    finish()
    send(admin, make_event(f"{name}-job"))
    evaluate_ended_runs()
    sweep_alerts()
    update_rollups()
    for source in RunSource(admin.user, admin), RunSource(site_admin, None):
        start_export(source=source, format="xlsx", query=QueryDict())
    work_on_exports()
    return tenant


def dump_tables():
    with connection.cursor() as cursor:
        for table in connection.introspection.table_names():
            cursor.execute(f"SELECT * FROM {connection.ops.quote_name(table)}")
            yield from ((table, repr(row)) for row in cursor.fetchall())


def list_files():
    """Return the files of the data folder. The portal's database is read through its tables."""
    paths = (path for path in Path(settings.TOWPATH_HOME).rglob("*") if path.is_file())
    return {path for path in paths if not path.name.startswith("towpath.sqlite3")}


def list_stored(paths):
    """Return the top folder of each path in the file storage."""
    root = Path(default_storage.location)
    return [path.relative_to(root).parts[0] for path in paths if path.is_relative_to(root)]


def test_nothing_of_the_tenant_is_left_and_nothing_else_goes(transactional_db, tmp_path, site_admin, command):
    earlier = list_files()  # Tests share the data folder.
    site = Channel.objects.create(name="site", medium="email")
    site.rules.create()
    kept = populate("keeper", tmp_path, site_admin)
    both = join(kept, "both", "viewer").user
    save_agent(name="edge", tenants=[kept])
    site_client = make_site_client(site_admin)
    tables, files = Counter(table for table, _ in dump_tables()), list_files()
    gone = populate("zebulon", tmp_path, site_admin)
    for user in both, site_admin:
        set_member(member=command_line_member(gone), user=user, role="admin")
    save_agent(name="edge", tenants=[kept, gone])
    assert {"exports", "payloads", "rejects", "uploads"} <= set(list_stored(list_files() - files))
    assert "zebulon" in repr(site.deliveries.get().events)

    output = command("tenant delete zebulon --yes")

    assert "belong to no other tenant: zebulon-admin." in output
    assert "it has written (" in output and "zebulon-dw: " in output
    [(table, entry)] = [(table, row) for table, row in dump_tables() if "zebulon" in row.lower()]
    assert (table, "tenant.delete" in entry, "Command line" in entry) == (
        AuditEvent._meta.db_table,
        True,
        True,
    )
    # Rows that hold no name are found by counting.
    after = Counter(table for table, _ in dump_tables())
    for counts in tables, after:
        for table in "portal_callcount", "permissions_auditevent":
            del counts[table]
    assert (after - tables, tables - after) == ({}, {"exports_export": 1})
    left = list_files()
    assert not locate_site_database(gone.pk).parent.exists()
    for path in left:
        is_packed = path.suffix == ".gz" and path not in earlier  # Another test's may be damaged on purpose.
        assert b"zebulon" not in (gzip.decompress(path.read_bytes()) if is_packed else path.read_bytes())
    assert list_stored(left - files) == []
    assert list_stored(files - earlier - left) == ["exports"]
    assert "keeper" in site.deliveries.get().subject
    assert sorted(User.objects.values_list("username", flat=True)) == ["both", "keeper-admin", "site-admin"]
    assert Warehouse(tmp_path / "zebulon.db").query("SELECT * FROM zebulon_sales") == [(1, "zebulon")]
    assert site_client.get("/api/v1/site/tenants/keeper/").status_code == 200
    command("tenant delete keeper --yes")


def test_every_model_is_reached_from_a_tenant_or_is_known_to_be_the_sites():
    reached, todo = set(), [Tenant, User]
    while todo:
        if (model := todo.pop()) not in reached:
            reached.add(model)
            todo += [dependents.model for dependents in rows._list_dependents(model, [])]
    own = (model for model in apps.get_models() if model.__module__.startswith("apps."))
    assert {model._meta.label for model in own if model not in reached} == {
        # Deletion handles these by name.
        *("cdc.Subscription", "execution.RunChange"),
        # These hold nothing of a tenant but ids and hashes, which expire.
        *("portal.CallCount", "signin.CacheEntry", "storage.Orphan"),
        # These are the site's.
        *("alerts.Round", "execution.ProcessHeartbeat", "execution.SiteState", "permissions.WorkflowType"),
        *("agents.AgentToken", "storage.Hold", "workflows.Agent"),
    }


def test_the_command_asks_for_the_slug_and_refuses_without_a_terminal(acme, command, monkeypatch):
    assert "add --yes" in command("tenant delete acme", input="acme\n", expect=1)
    monkeypatch.setattr("click.testing._NamedTextIOWrapper.isatty", lambda self: True, raising=False)
    assert "Nothing was deleted" in command("tenant delete acme", input="y\n", expect=1)
    assert reload(acme).state == "active"

    assert "What stays:" in command("tenant delete acme", input="acme\n")
    assert "no tenant named acme" in command("tenant delete acme --yes", expect=1)


def test_the_console_says_what_goes_and_stays_and_needs_the_slug(
    transactional_db, acme, globex, prices, warehouse, inbox, viewer, site_admin, unhurried
):
    connect(globex, "warehouse", f"sqlite:///{warehouse.path}")
    for workflow in prices, apply(acme, SHARED), apply(globex, SHARED):
        assert run_now(workflow).status == "success"
    console, url = client_for(site_admin), f"/admin/tenants/{acme.pk}/delete/"

    summary = describe_deletion(tenant=acme)
    assert summary.tables == ["warehouse: everyone", "warehouse: prices"]
    assert summary.shared_tables == ["warehouse: everyone"]
    page = console.post(url, {"slug": "Acme"}).text
    for text in "2 workflows, 2 runs, 2 connections, 0 uploads, 1 member,", "Nothing was deleted", "Backups":
        assert text in page
    assert reload(acme).state == "active"

    assert console.post(url, {"slug": "acme"}).status_code == 302
    work_on_deletions()
    assert list(Tenant.objects.all()) == [globex]
    assert AuditEvent.objects.get(action="tenant.delete").actor == "site-admin"
    assert warehouse.query("SELECT count(*) FROM everyone") == [(6,)]


@pytest.mark.parametrize("is_link", [False, True])
def test_only_the_database_goes_from_the_folder_that_the_site_keeps(acme, tmp_path, settings, is_link):
    settings.TOWPATH_HOME = tmp_path / "home"
    folder = locate_site_database(acme.pk).parent
    folder.parent.mkdir(parents=True)
    real = tmp_path / "other-disk" if is_link else folder
    real.mkdir()
    if is_link:
        folder.symlink_to(real)
    connect(acme, "drop", f"file://{folder}")
    for name in "warehouse.db", "warehouse.db-wal", "orders.csv":
        (real / name).write_text("id")

    assert delete_tenant(tenant=acme, slug="acme", seconds=60)

    assert [path.name for path in real.iterdir()] == ["orders.csv"]


def test_the_lockout_of_another_account_with_the_same_address_stays(acme, globex):
    for tenant, name in (acme, "ada"), (globex, "ada2"):
        User.objects.filter(pk=join(tenant, name, "viewer").user_id).update(email="ada@example.com")
    for name in "ada", "Ada", "ada2", "ada@example.com":
        AccessAttempt.objects.create(username=name, failures_since_start=5)

    delete_tenant(tenant=acme, slug="acme", seconds=60)

    assert sorted(AccessAttempt.objects.values_list("username", flat=True)) == ["ada2", "ada@example.com"]


def test_only_a_deleted_tenants_trail_can_be_erased(globex):
    delete_tenant(tenant=create_tenant(slug="newest"), slug="newest", seconds=60)
    if connection.vendor == "sqlite":  # A migration that rebuilds the table forgets its deleted ids.
        set_last_id(Tenant, globex.pk)
        append_only.install("default")

    later = create_tenant(slug="later")
    for entries in globex.audit_events, later.audit_events, AuditEvent.objects.filter(tenant=None):
        with pytest.raises(IntegrityError, match="append-only"), transaction.atomic():
            entries.all().delete()


def test_a_deletion_that_dies_is_closed_to_all_and_goes_on_in_small_batches(
    acme, prices, tenant_admin, site_admin, command, monkeypatch
):
    monkeypatch.setattr(rows, "BATCH_ROWS", 3)
    token, sizes = make_client(tenant_admin), Counter()
    for run in [add_run(prices) for _ in range(7)]:
        parent = add_node(run, "loop")
        for at in range(4):
            add_log(run, *"abcde", node=add_node(run, f"loop/{at}", parent=parent))

    def die_at_second_run(sender, origin, **details):
        sizes[origin] += 1
        if sender is Run and Run.objects.count() < 7 and not is_retry:
            raise Died

    pre_delete.connect(die_at_second_run)
    try:
        is_retry = False
        with suppress(Died):
            delete_tenant(tenant=acme, slug="acme", seconds=60)

        assert (Run.objects.count(), reload(acme).state) == (4, "deleting")
        assert [client_for(who).get("/t/acme/").status_code for who in (tenant_admin, site_admin)] == [
            404,
            404,
        ]
        assert token.get("/api/v1/runs/").status_code == 401
        assert "Being deleted" in client_for(site_admin).get("/admin/tenants/").text
        assert "Its tenant is being deleted." in command("status")
        assert "/t/acme/" not in client_for(site_admin).get("/admin/", follow=True).text
        assert "being deleted" in command("run prices --tenant acme", expect=1)
        for attempt in lambda: resume_tenant(tenant=acme), lambda: create_tenant(slug="acme"):
            with pytest.raises(Refused, match="being deleted"):
                attempt()

        is_retry = True
        assert advance_deletion(acme.pk, seconds=60)
    finally:
        pre_delete.disconnect(die_at_second_run)
    assert (LogLine.objects.count(), max(sizes.values())) == (0, 3)


def test_a_deletion_waits_for_running_steps_and_for_a_backup(transactional_db, acme, prices, site_admin):
    start(prices)
    node = claim_node("default")

    assert not delete_tenant(tenant=acme, slug="acme")
    assert "Waiting for its runs to stop." in client_for(site_admin).get("/admin/tenants/").text
    start_export(source=RunSource(site_admin, None), format="xlsx", query=QueryDict())
    work_on(node)
    with holding_files():
        assert not advance_deletion(acme.pk, seconds=60)
    assert reload(acme).deletion_note == "Waiting for a backup to end."
    assert advance_deletion(acme.pk, seconds=60)
    assert not Export.objects.exists()


def test_a_claim_of_unknown_outcome_is_fenced_before_its_record_goes(
    transactional_db, acme, prices, warehouse
):
    run_now(prices)
    _, node = lose_worker(prices, after_commit=False)
    type(node).objects.filter(pk=node.pk).update(lease_until=None)
    Run.objects.update(status="error", finished_at=timezone.now())
    node.locks.update(state="unsettled")

    assert not delete_tenant(tenant=acme, slug="acme")
    assert advance_deletion(acme.pk, seconds=60)
    assert "fenced" in repr(warehouse.query("SELECT * FROM towpath_ledger"))


def test_a_worker_finishes_a_deletion(acme, prices, start_worker, start_scheduler):
    start(prices)
    Tenant.objects.update(suspended_at=timezone.now())
    delete_tenant(tenant=acme, slug="acme", seconds=0)
    assert Tenant.objects.exists()

    start_worker("--concurrency", 1)
    start_scheduler()
    wait_for(lambda: not Tenant.objects.exists(), timeout=120)
