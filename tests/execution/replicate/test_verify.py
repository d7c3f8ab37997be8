import pytest

from apps.core.errors import Refused
from apps.execution.actions.verify import repair_differences, start_verify
from apps.permissions.members import command_line_member
from apps.runs.models import Run
from tests.support.cast import apply, reload
from tests.support.running import list_statuses, run_now, work_off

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


def verify(workflow, **options):
    run = start_verify(member=command_line_member(workflow.tenant), workflow=workflow, **options)
    work_off()
    return reload(run)


def list_found(run):
    return list(run.verifications.values_list("table", "missing", "extra", "different"))


def test_verify_finds_tampering_and_a_repair_of_it_is_verified(mirror, warehouse, operator):
    run_now(mirror)
    assert verify(mirror).status == "success"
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


def test_only_copies_that_can_be_verified_run_in_loops_and_nested_workflows_too(acme, mirror):
    mixed = apply(acme, MIXED)
    assert run_now(mixed).status == "success"

    run = verify(mixed)

    assert run.status == "success"
    assert [step for step, status in list_statuses(run).items() if status == "skipped"] == ["note", "log"]
    assert [one[0] for one in list_found(run)] == ["customers", "orders", "own_customers", "own_orders"]
    assert [one[0] for one in list_found(verify(mixed, tables=["OWN_orders"]))] == ["own_orders"]
    assert verify(mixed, tables=["nothing"]).warning.startswith("No table was verified.")
    with pytest.raises(Refused, match="The step log cannot be verified"):
        verify(mixed, first_step="log")
