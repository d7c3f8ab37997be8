from datetime import timedelta

import pytest
from django.utils import timezone

from apps.core.errors import Refused
from apps.engine.job import Table
from apps.execution.actions.delete import delete_run
from apps.execution.actions.restart.service import restart_run
from apps.execution.actions.undo import undo_run
from apps.execution.actions.verify import repair_differences, start_verify
from apps.execution.models import TableLoad
from apps.execution.worker.dispatch import claim_node
from apps.execution.worker.execute import work_on
from apps.execution.worker.recovery import sweep_leases
from apps.execution.worker.table_locks import take_locks
from apps.locks.models import Lock
from apps.nodes.models import Node
from apps.permissions.members import command_line_member
from apps.runs.models import Run
from apps.verification.models import Verification
from tests.execution.replicate.conftest import ORDERS
from tests.support.cast import apply, reload
from tests.support.running import list_statuses, run_now, work_off
from tests.support.verification import verify

MIXED = """
    name: mixed
    steps:
      - {id: note, sql: {connection: warehouse, run: "CREATE TABLE notes (id integer)"}}
      - {id: log, copy: {from: {connection: shop, table: orders}, to: {connection: warehouse, table: log}}}
      - id: each
        for_each: {items: [customers, orders]}
        copy:
          from: {connection: shop, table: "{{ item }}"}
          to: {connection: warehouse, table: "own_{{ item }}", mode: replace}
      - {id: nest, workflow: mirror}
"""


def list_found(run):
    return list(run.verifications.values_list("table", "missing", "extra", "different"))


def test_verify_finds_tampering_and_a_repair_and_its_undo_are_verified(mirror, warehouse, operator, answered):
    run_now(mirror)
    warehouse.query("UPDATE orders SET total = 0 WHERE id = 1")
    warehouse.query("UPDATE orders SET id = 9 WHERE id = 2")
    tampered = warehouse.query("SELECT * FROM orders ORDER BY id")

    found = verify(mirror)

    assert (found.status, found.warning) == ("warning", "Tables that differ from their source: 1 of 2.")
    assert list_found(found) == [("orders", 1, 1, 1), ("customers", 0, 0, 0)]
    assert warehouse.query("SELECT * FROM orders ORDER BY id") == tampered

    repair = repair_differences(member=operator, run=found)
    work_off()

    after = Run.objects.get(caused_by=repair)
    assert (after.status, list_found(after)) == ("success", [("orders", 0, 0, 0)])
    with pytest.raises(Refused, match="verified again since"):
        repair_differences(member=operator, run=found)

    undo = undo_run(member=command_line_member(mirror.tenant), run=reload(repair))
    work_off()

    assert warehouse.query("SELECT * FROM orders ORDER BY id") == tampered
    assert list_found(Run.objects.get(caused_by=undo)) == [("orders", 1, 1, 1)]


def test_only_copies_that_can_be_verified_run_in_loops_and_nested_workflows_too(acme, mirror):
    mixed = apply(acme, MIXED)
    assert run_now(mixed).status == "success"

    run = verify(mixed)

    assert run.status == "success"
    assert [step for step, status in list_statuses(run).items() if status == "skipped"] == ["note", "log"]
    assert [one[0] for one in list_found(run)] == ["customers", "orders", "own_customers", "own_orders"]
    chosen = verify(mixed, first_step="each", tables=["OWN_orders", "own_custmers"])
    assert [one[0] for one in list_found(chosen)] == ["own_orders"]
    assert chosen.warning.startswith("Chosen tables that were not verified: 1 of 2.")
    assert verify(mixed, first_step="each", tables=["nothing"]).warning.startswith("No table was verified.")
    with pytest.raises(Refused, match="The step log cannot be verified"):
        verify(mixed, first_step="log")


def test_a_verify_run_is_no_load_and_leaves_out_a_constant_that_differs_by_run(
    acme, shop, warehouse, tenant_admin
):
    constants = '{batch: "run {{ run.id }}", owner: "{{ run.tenant }}"}'
    mirror = apply(acme, f"{ORDERS}          tables: {{orders: {{constants: {constants}}}}}\n")
    loaded = run_now(mirror)
    warehouse.query("UPDATE orders SET owner = 'x' WHERE id = 1")

    found = verify(mirror)

    assert list(found.verifications.values_list("different", "columns")) == [(1, {"owner": 1})]
    assert not TableLoad.objects.filter(node__run=found).exists()
    assert list(mirror.runs.regular()) == [loaded]
    delete_run(member=tenant_admin, run=found)
    assert not Verification.objects.exists()


def test_a_table_that_cannot_be_verified_holds_up_no_other(acme, shop, warehouse):
    copy = "{from: {connection: shop, table: T}, to: {connection: warehouse, table: T, mode: replace}}"
    steps = ", ".join(f"{{id: T, copy: {copy}}}".replace("T", name) for name in ("customers", "orders"))
    both = apply(acme, f"name: both\nsteps: [{steps}]")
    run_now(both)
    shop.query("DROP TABLE customers")

    assert list_statuses(verify(both)) == {"customers": "failed", "orders": "success"}


def test_a_verify_node_waits_for_the_tables_lock_and_is_repeated_if_its_worker_is_lost(mirror):
    run_now(mirror)
    run = start_verify(member=command_line_member(mirror.tenant), workflow=mirror, tables=["orders"])
    work_on(claim_node("default"))  # lists the tables
    lost = claim_node("default")
    use = mirror.table_uses.get(name__endswith="orders", is_read=False)
    take_locks(lost, [Table("elsewhere", "elsewhere")])
    Lock.objects.update(key=use.lock_key)

    second = verify(mirror, tables=["orders"])

    assert second.status == "waiting"

    Node.objects.filter(pk=lost.pk).update(lease_until=timezone.now() - timedelta(hours=1))
    sweep_leases()
    work_off()

    assert (reload(run).status, reload(second).status) == ("success", "success")
    assert run_now(mirror).status == "no_work"
    assert "The step wrote nothing. Trying again." in reload(lost).error


def test_a_repair_runs_the_checks_that_guard_it_and_is_verified_after_a_restart(
    acme, shop, warehouse, command
):
    guarded = apply(
        acme,
        """
        name: guarded
        steps:
          - {id: sane, check: {connection: shop, query: "SELECT * FROM orders WHERE total < 0"}}
          - {id: shop, replicate: {from: {connection: shop, tables: [orders]}, to: {connection: warehouse}}}
        """,
    )
    run_now(guarded)
    shop.query("UPDATE orders SET total = -1")

    repair = verify(guarded, repair=True)
    assert list_statuses(repair) == {"sane": "failed", "shop": "skipped"}

    shop.query("UPDATE orders SET total = 1")
    command(f"restart {repair.pk} --yes")

    after_restart, after_failure = Run.objects.filter(caused_by=repair)
    assert list_statuses(after_failure)["sane"] == "skipped"
    assert after_failure.verifications.get(table="orders").changed_since == 3
    assert after_restart.verifications.get(table="orders").is_equal
    restart_run(member=command_line_member(acme), run=repair, node=repair.nodes.filter(step="sane").last())
    assert Run.objects.filter(caused_by=repair).count() == 3


def test_a_step_can_queue_a_verify_run_of_its_own_workflow(acme, shop, warehouse):
    proved = apply(
        acme,
        """
        name: proved
        steps:
          - {id: shop, replicate: {from: {connection: shop}, to: {connection: warehouse}}}
          - {id: prove, workflow: {name: proved, verify: true}}
        """,
    )

    run_now(proved)

    assert list(proved.runs.values_list("scope", "status")) == [
        ("verify", "success"),
        ("workflow", "success"),
    ]


def test_a_difference_is_forgotten_once_its_table_is_no_longer_loaded(acme, mirror, warehouse):
    run_now(mirror)
    warehouse.query("DELETE FROM orders")
    verify(mirror)
    step = "id: shop, replicate: {from: {connection: shop, except: [orders]}, to: {connection: warehouse}}"

    verify(apply(acme, f"name: mirror\nsteps: [{{if: 1 > 2, {step}}}]"))
    assert Verification.objects.outstanding().exists()

    verify(apply(acme, f"name: mirror\nsteps: [{{{step}}}]"))
    assert not Verification.objects.outstanding().exists()
