"""List and store a loop's items. They are listed once, so a restart goes over the same ones."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from django.db.models import QuerySet

from apps.core.db.prepared import prepared
from apps.engine.columns import find_name
from apps.engine.definition.flow import MAX_ITERATIONS, LoopSpec
from apps.engine.definition.formulas import evaluate
from apps.engine.definition.placeholders import fill
from apps.engine.errors import StepError
from apps.execution.orchestration.subscriptions import retire_gone_items
from apps.execution.orchestration.variables import gather_variables
from apps.nodes.models import LoopChunk, Node

CHUNK_ITEMS = 200


def get_loop(node: Node) -> LoopSpec:
    assert node.spec.loop is not None
    return node.spec.loop


def list_given_items(node: Node) -> list[Any]:
    items, variables = get_loop(node).items, gather_variables(node)
    found = (
        evaluate(items, variables) if isinstance(items, str) else fill({"values": items}, variables)["values"]
    )
    if not isinstance(found, list):
        raise StepError("bad_loop", f"`{items}` gives no list to loop over.")
    check_items(node, found)
    return found


def check_items(node: Node, items: Sequence[Any]) -> None:
    if len(items) > MAX_ITERATIONS:
        raise StepError("loop_too_long", f"A loop may have {MAX_ITERATIONS:,} iterations at most.")
    if "\\u0000" in json.dumps(items).replace("\\\\", ""):
        raise StepError("bad_loop", "An item holds the NUL character. Take it out in the query.")
    loop, outline = get_loop(node), node.definition.outline
    keys = Counter(find_key(loop, item) for item in items)
    keeps_watermarks = any(
        any(own == node.step for _, own in outline.places[step].chain)
        for step in node.definition.steps_with_watermarks
    )
    if keeps_watermarks and len(keys) < len(items):
        raise StepError(
            "bad_loop",
            "Two items of the loop have the same key, so they would share a watermark. "
            "Remove the repeat, or name the column that tells them apart with `key`.",
        )


def find_key(loop: LoopSpec, item: Any) -> str:
    """Return the key that identifies an item across runs, even if the rest of its row changes."""
    if isinstance(item, dict) and item:
        column = find_name(loop.key, list(item)) if loop.key else next(iter(item))
        if column is None:
            raise StepError("bad_loop", f"The loop's items have no {loop.key}. They have: {', '.join(item)}.")
        item = item[column]
    return item if isinstance(item, str) else json.dumps(item)


def store_items(node: Node, items: Sequence[Any]) -> None:
    LoopChunk.objects.bulk_create(
        LoopChunk(node=node, start=start, items=json.dumps(items[start : start + CHUNK_ITEMS]))
        for start in range(0, len(items), CHUNK_ITEMS)
    )
    node.iterations, node.has_begun = len(items), True
    retire_gone_items(node, (find_key(get_loop(node), item) for item in items))


def read_items(node: Node, start: int, count: int) -> list[Any]:
    first = start - start % CHUNK_ITEMS
    items = [item for text in _read_chunks(node.pk, first, start + count) for item in json.loads(text)]
    return items[start - first :][:count]


@prepared
def _read_chunks(node_id: int, first: int, end: int) -> QuerySet[LoopChunk, str]:
    chunks = LoopChunk.objects.filter(node=node_id, start__gte=first, start__lt=end)
    return chunks.order_by("start").values_list("items", flat=True)
