"""Large runs, written straight into the database."""

from datetime import timedelta

from django.utils import timezone

from apps.execution.orchestration.create_nodes import make_iteration, make_node
from apps.execution.orchestration.loops import store_items
from apps.nodes.models import Node
from tests.support.cast import apply
from tests.support.pages import add_run

NESTED_LOOP = """
    name: regions
    metrics: {{{options}}}
    steps:
      - id: region
        for_each: {{items: [north], as: region}}
        steps:
          - id: shop
            for_each: {{items: [1], as: shop}}
            copy:
              from: {{connection: inbox, path: prices.csv}}
              to: {{connection: warehouse, table: prices}}
"""
ERROR = '=1+1 <img src=x onerror="alert(1)"> is locked'


def add_nested_loop(tenant, size, *, failing=(), options=""):
    """A run with `size` copies of three rows each, and their loop. It needs `inbox` and `warehouse`."""
    now, status = timezone.now(), "failed" if failing else "success"
    run = add_run(apply(tenant, NESTED_LOOP.format(options=options)), status)

    def end(node, status):
        node.started_at, node.has_begun = now - timedelta(seconds=1), True
        node.mark_ended(status, now)
        return node

    def add_loop(parent, step, items):
        loop = end(make_node(run, parent, step, "loop", now), status)
        loop.save()
        store_items(loop, items)
        loop.iterations_started = len(items)
        loop.save()
        return loop

    north = end(make_iteration(add_loop(None, "region", ["north"]), 0, "north", now), status)
    north.save()
    loop = add_loop(north, "shop", [f"s{number}" for number in range(1, size + 1)])
    nodes = [end(make_iteration(loop, index, f"s{index + 1}", now), "success") for index in range(size)]
    for node in nodes:
        node.received = node.loaded = 3
    for number in failing:
        node = nodes[number - 1]
        node.status, node.loaded, node.error_code = "failed", 0, "locked"
        node.error, node.trace = ERROR, "Traceback: <b>deep</b>"
    Node.objects.bulk_create(nodes, batch_size=2000)
    return run, loop


def add_replication(workflow, size, *, failing=(), unstarted=0):
    """A run of the replicate step `shop`. Each tenth table has changed, and the third has a warning."""
    now, status = timezone.now(), "failed" if failing else "warning"
    run = add_run(workflow, status)
    items = [{"table": f"t{n:04}", "target": f"t{n:04}", "options": ""} for n in range(1, size + 1)]

    def report(kind, table, message):
        return {"schema_changes": [{"kind": kind, "table": table, "column": "", "message": message}]}

    loop = make_node(run, None, "shop", "loop", now)
    loop.is_replicate, loop.started_at, loop.iterations_started = True, now, size - unstarted
    loop.outputs = report("table_gone", "t_old", "t_old is gone from the source.")
    loop.mark_ended(status, now)
    loop.save()
    store_items(loop, items)
    nodes = [make_iteration(loop, index, item, now) for index, item in enumerate(items[: size - unstarted])]
    for number, node in enumerate(nodes, 1):
        node.started_at, node.received = now, 5000
        node.mark_ended("success", now)
        if number % 10 == 0:
            node.inserted, node.updated, node.loaded, node.deleted = 1200, 3, 1203, number
            loop.inserted += node.inserted
    nodes[2].status, nodes[2].failed, nodes[2].warning = "warning", 2, "2 rows were rejected."
    nodes[9].outputs = report("column_added", "t0010", "Added the column note to t0010.")
    nodes[19].outputs = report("table_added", "t0020", "Table t0020 was created.")
    for node in (nodes[number - 1] for number in sorted(failing, reverse=True)):
        node.status, node.error_code, node.error = "failed", "locked", ERROR
        run.error_step, run.error_code, run.error = node.path, node.error_code, node.error
        loop.error_step, loop.error_code, loop.error = node.path, node.error_code, node.error
    Node.objects.bulk_create(nodes, batch_size=2000)
    loop.save()
    run.save()
    return run
