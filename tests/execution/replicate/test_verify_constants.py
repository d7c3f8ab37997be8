from apps.execution.actions.verify import start_verify
from tests.support.cast import apply
from tests.support.running import run_now, work_off

STAMPED = """
    name: stamped
    steps:
      - id: shop
        replicate:
          from: {connection: shop, tables: [orders]}
          to: {connection: warehouse}
          tables:
            orders: {constants: {batch: "run {{ run.id }}", owner: "{{ run.tenant }}"}}
"""


def test_a_constant_that_differs_by_run_is_left_out(acme, shop, warehouse, operator):
    workflow = apply(acme, STAMPED)
    run_now(workflow)
    warehouse.query("UPDATE orders SET owner = 'x' WHERE id = 1")

    run = start_verify(member=operator, workflow=workflow)
    work_off()

    assert list(run.verifications.values_list("different", "columns")) == [(1, {"owner": 1})]
