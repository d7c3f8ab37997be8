"""A site with something on every page: real runs of every kind, with long names and long errors."""

import os
from dataclasses import dataclass
from datetime import timedelta
from uuid import uuid4

import pytest
from django.utils import timezone

from apps.alerts.periodic import watch_for_alerts
from apps.connections.services import add_connection
from apps.execution.actions.undo import undo_run
from apps.execution.actions.verify import start_verify
from apps.execution.models import ProcessHeartbeat
from apps.execution.restores.ids import read_last_id, set_last_id
from apps.execution.worker.dispatch import claim_node
from apps.monitoring.rollups import update_rollups
from apps.permissions.members import command_line_member, set_member
from apps.permissions.provision import create_tenant
from apps.portal.demo.dbt_run import report_dbt_run
from apps.runs.models import Run
from apps.workflows.archive import archive_workflow
from tests.support.backfills import Daily
from tests.support.cast import Warehouse, apply, connect, join, reload
from tests.support.running import run_now, start, work_off

INVOICES = """
    name: supplier-invoices-from-the-rotterdam-depot
    description: Loads the invoices that the depot's accounting system writes each night, and sums them.
    schedule: {cron: "30 2 * * 1-5", enabled: true}
    expect: {max_age: 26h}
    undo: 3
    steps:
      - id: load-invoice-lines
        copy:
          from: {connection: inbox, path: supplier_invoice_lines_rotterdam_*.csv}
          to: {connection: warehouse, table: supplier_invoice_lines_by_cost_centre}
          incremental: {files: true}
          max_error_percent: 10
      - id: count-by-supplier
        copy:
          from: {connection: warehouse, query: SELECT count(*) n FROM supplier_invoice_lines_by_cost_centre}
          to: {connection: warehouse, table: invoice_counts, mode: replace}
"""
ORDERS = """
    name: orders
    undo: 3
    steps:
      - id: orders
        copy:
          from: {connection: customer-relations, table: orders}
          to: {connection: warehouse, table: orders, mode: merge}
          incremental: {column: id}
"""
MIRROR = """
    name: customer-relations-mirror
    steps:
      - id: crm
        replicate: {from: {connection: customer-relations}, to: {connection: warehouse, prefix: crm_}}
"""
REPORT = """
    name: regional-report
    parameters: {region: {type: text, default: north, description: The region as the sales system names it.}}
    steps:
      - id: export
        copy:
          from: {connection: warehouse, table: orders}
          to: {connection: inbox, path: "orders-{{ params.region }}.csv", mode: replace}
"""
NIGHTLY = """
    name: nightly
    after: {workflows: [orders]}
    steps:
      - id: regions
        for_each: {items: [north, south-holland-and-zeeland], as: region}
        workflow: {name: regional-report, parameters: {region: "{{ region }}"}}
      - id: returns
        sql: {connection: warehouse, run: SELECT refund_amount_including_tax FROM returns_by_customer}
        on_error: [{id: note, sql: {connection: warehouse, run: SELECT 1}}]
"""
CRM = """
    CREATE TABLE orders (id INTEGER PRIMARY KEY, customer TEXT, total_including_value_added_tax INTEGER)
    INSERT INTO orders VALUES (1, 'Heron Quay', 1250), (2, 'Millpond Moorings', 980)
    CREATE TABLE customer_delivery_address_history (id INTEGER PRIMARY KEY, address TEXT)
    INSERT INTO customer_delivery_address_history VALUES (1, 'Unit 14, Kingfisher Basin Industrial Estate')
"""
OTHER_TENANT = "Kingfisher Basin Marina and Boatyard Cooperative"


@dataclass
class FullSite:
    """`runs` holds acme's, by what became of them. `tenant_admin` also belongs to the tenant `kingfisher`."""

    runs: dict[str, Run]
    backfill: object


def send_invoices(inbox, day, bad):
    rows = [
        f"{day}{row:03},Van der Meer Scheepsbenodigdheden B.V.,{'to be confirmed' if row < bad else row}"
        for row in reversed(range(20))
    ]
    text = "\n".join(["invoice_number,supplier,amount_excluding_tax", *rows, ""])
    (inbox / f"supplier_invoice_lines_rotterdam_2024-03-0{day}.csv").write_text(text)


def load_invoices(tenant, inbox):
    workflow, runs = apply(tenant, INVOICES), {}
    for day, (name, bad) in enumerate({"success": 0, "warning": 1, "failed": 5}.items(), start=1):
        send_invoices(inbox, day, bad)
        runs[name] = run_now(workflow)
    return runs


def replicate(member, crm, warehouse):
    mirror = apply(member.tenant, MIRROR)
    run_now(mirror)
    crm.query("ALTER TABLE customer_delivery_address_history ADD COLUMN valid_from_date TEXT")
    crm.query("INSERT INTO orders VALUES (3, 'Otter Lock', 40)")
    replicated = run_now(mirror)
    warehouse.query("UPDATE crm_orders SET customer = 'Changed by hand in the warehouse' WHERE id = 1")
    verified = start_verify(member=member, workflow=mirror)
    work_off()
    return {"replicated": replicated, "verified": verified}


def load_and_undo(member, crm):
    orders = apply(member.tenant, ORDERS)
    undoable = run_now(orders)
    crm.query("INSERT INTO orders VALUES (4, 'Swan Reach', 310)")
    undone = run_now(orders)
    undo_run(member=member, run=undone)
    work_off()
    return {"undoable": undoable, "undone": undone}


def add_other_tenant(user, folder):
    tenant = create_tenant(slug="kingfisher", name=OTHER_TENANT, time_zone="America/Argentina/Buenos_Aires")
    set_member(member=command_line_member(tenant), user=user, role="admin")
    folder.mkdir()
    connect(tenant, "inbox", f"file://{folder}")
    connect(tenant, "warehouse", f"sqlite:///{folder}/warehouse.db")
    run_now(apply(tenant, INVOICES))  # It finds no file.
    run_now(apply(tenant, REPORT))  # It finds no table.


def add_worker():
    now = timezone.now()
    host = {"host": "towpath-worker-7c9d8b5f64-x2lqp", "pid": os.getpid(), "concurrency": 4}
    # It stays alive for as long as any test takes.
    seen = {"started_at": now, "seen_at": now + timedelta(hours=1)}
    ProcessHeartbeat.objects.create(id=uuid4(), kind="worker", agent="default", **host, **seen)


@pytest.fixture
def full_site(request, transactional_db, acme, inbox, warehouse, tenant_admin, site_admin, tmp_path):
    """Nothing works on it afterwards, so the running run stays running until the test calls `work_off`."""
    last_id = read_last_id(Run)
    request.addfinalizer(lambda: set_last_id(Run, last_id or 1))
    set_last_id(Run, 1_234_000)  # Long numbers need room, and earlier tests must not decide how much.
    crm = Warehouse(tmp_path / "customer_relations_production.db")
    for statement in CRM.strip().splitlines():
        crm.query(statement)
    member = command_line_member(acme)
    add_connection(member=member, name="customer-relations", url=f"sqlite:///{crm.path}")
    join(acme, "night-shift-operator@rotterdam-depot.example.com", "operator")

    runs = (
        load_invoices(acme, inbox)
        | replicate(tenant_admin, crm, warehouse)
        | load_and_undo(tenant_admin, crm)
    )
    report = apply(acme, REPORT)
    runs["nested"] = run_now(apply(acme, NIGHTLY))
    report_dbt_run(acme)
    runs["external"] = Run.objects.latest("pk")
    daily = Daily(acme, inbox, warehouse)
    daily.remove(2)
    backfill = daily.fill(1, 2)
    archive_workflow(member=member, workflow=apply(acme, REPORT.replace("regional", "discontinued-regional")))
    add_other_tenant(tenant_admin.user, tmp_path / "kingfisher")

    runs["running"] = start(report)
    claim_node("default")
    runs["queued"] = start(daily.workflow)
    add_worker()
    update_rollups()
    watch_for_alerts()
    return FullSite({name: reload(run) for name, run in runs.items()}, backfill)
