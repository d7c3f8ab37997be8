import pytest

from apps.execution.actions.reset import reset_workflow
from apps.workflows.archive import archive_workflow, restore_workflow
from tests.support.cast import apply
from tests.support.orders import LOAD_ORDERS
from tests.support.running import run_now, work_off


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize(("table", "loaded"), [("orders", 3), ("other", 0)])
def test_a_restored_workflow_loads_again_what_a_truncate_took(acme, orders, editor, table, loaded):
    source = LOAD_ORDERS.replace("name: orders", "name: former").replace("orders, mode", f"{table}, mode")
    former = apply(acme, source)
    run_now(former)
    archive_workflow(member=editor, workflow=former)
    reset_workflow(member=editor, workflow=orders, truncate=True)
    work_off()
    run_now(orders)

    restore_workflow(member=editor, workflow=former)

    assert run_now(former).loaded == loaded
