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
