"""Store what nodes report about tables: verifications and schema changes. The caller holds the run's lock."""

import json
from datetime import datetime
from typing import Any

from apps.engine.limits import make_storable
from apps.nodes.models import Kind, Node
from apps.runs.models import Run, Scope
from apps.verification.models import COUNTS, SchemaChange, Verification


def store_outputs(node: Node, outputs: dict[str, Any], now: datetime) -> dict[str, Any]:
    """Store the node's verification or schema changes, and return the outputs to keep on the node."""
    if node.kind == Kind.VERIFY and (found := outputs.get("verification")):
        _store_verification(node, found, now)
        # Samples are kept in one place, where a permission and retention apply to them.
        return {"verification": {name: found[name] for name in ("table", *COUNTS)}}
    if node.kind == "copy" and (changes := outputs.get("schema_changes")) and node.run.scope != Scope.TEST:
        _store_schema_changes(node, changes, now)
    return outputs


def supersede_unseen(run: Run, *, by_date: bool) -> None:
    """After a complete verify run, drop the differences of tables that the workflow has stopped loading."""
    earlier = run.workflow.runs.filter(scope=Scope.VERIFY, pk__lt=run.pk, parameters=run.parameters)
    same_work = earlier.filter(for_date=run.for_date) if by_date else earlier
    Verification.objects.outstanding().filter(run__in=same_work, verified_at__lt=run.queued_at).update(
        is_latest=False
    )


def withdraw_proofs(run: Run, **tables: Any) -> None:
    """Stop showing some of a workflow's tables as equal, since Undo or Truncate has changed their rows.

    Known differences stay, so that their alert stays open.
    """
    found = Verification.objects.filter(workflow=run.workflow_id, is_latest=True, differences=0, **tables)
    found.update(is_latest=False)


def _store_verification(node: Node, found: dict[str, Any], now: datetime) -> None:
    # The node still holds the table's lock, so no other verification of this part ends meanwhile.
    earlier = Verification.objects.filter(workflow=node.workflow, identity=found["identity"])
    earlier = earlier.filter(part=found["part"]).order_by("-pk")
    equal_at = now if found["is_equal"] else earlier.values_list("equal_at", flat=True).first()
    earlier.filter(is_latest=True).update(is_latest=False)
    Verification.objects.create(
        run_id=node.run_id,
        node=node,
        workflow=node.workflow,
        verified_at=now,
        equal_at=equal_at,
        samples=json.dumps(found["samples"]) if found["samples"] else "",
        **{name: found[name] for name in ("identity", "part", "table", "source", "columns", *COUNTS)},
        **{name: found[name] for name in ("left_out", "notes")},
    )


def _store_schema_changes(node: Node, changes: list[dict[str, Any]], now: datetime) -> None:
    identity = node.table_loads.values_list("identity", flat=True).first() or ""
    SchemaChange.objects.bulk_create(
        SchemaChange(
            run_id=node.run_id,
            node=node,
            identity=identity,
            at=now,
            **{
                name: make_storable(change.get(name) or "") for name in ("kind", "table", "column", "message")
            },
        )
        for change in changes
    )
