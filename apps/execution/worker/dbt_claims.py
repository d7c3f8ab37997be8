"""Keeps tenants from building over each other's dbt models. dbt replaces a table whoever built it.

A claim is a TableUse that stands for a project's models in one schema. Its `lock_key` identifies the step's
target as it is written, so the claim lapses when the workflow has no such step.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from django.db.models import Exists, OuterRef, QuerySet

from apps.core.db.locks import lock_run
from apps.engine.definition.dbt import DbtSpec
from apps.engine.definition.placeholders import PLACEHOLDER
from apps.engine.job import Table
from apps.execution.models import TableLoad
from apps.execution.worker.claims import reload_held
from apps.nodes.models import Node
from apps.runs.models import Run
from apps.runs.status import SUCCEEDED
from apps.workflows.models import TableUse, Version
from apps.workflows.validity import get_valid_definition
from apps.workflows.watermarks import record_table_uses

BATCH = 500


def claim_models(node: Node, models: Table) -> bool:
    """Claim them for the node's tenant, or return False if another has. The node holds their lock."""
    spec = node.spec.action
    assert isinstance(spec, DbtSpec)
    assert node.version
    claim = replace(_describe_target(spec), label=models.label, identity=f"claim:{models.key}")
    identity = claim.digest
    for use in _list_other_writers(node, [identity]):
        targets = _list_targets(use.workflow.version)
        if targets is None or use.lock_key in targets:
            return False
    with lock_run(node.tenant_id, node.run_id) as now:
        reload_held(node)
        # Or a workflow that is restored from the archive would stop the one that has taken its place.
        TableUse.objects.filter(identity=identity).exclude(workflow__tenant=node.tenant_id).delete()
        if not PLACEHOLDER.search(spec.schema_ or ""):  # Its connection may have led elsewhere before.
            TableUse.objects.filter(workflow=node.version.workflow_id, lock_key=claim.lock_key).delete()
        record_table_uses(node.version, [claim], now)
    return True


def find_shared_tables(node: Node, built: Sequence[Table]) -> list[Table]:
    """Return those of the tables that another tenant writes too."""
    tables, list_targets = {table.digest: table for table in built}, cache(_list_targets)
    # The other has given a table up if it has succeeded without it, and this tenant has built it since.
    later_runs = Run.objects.filter(
        workflow=OuterRef("workflow"), status__in=SUCCEEDED, started_at__gt=OuterRef("used_at")
    )
    later_loads = TableLoad.objects.exclude(node__run=node.run_id).filter(
        identity=OuterRef("identity"),
        node__tenant=node.tenant_id,
        node__parent__finished_at__gt=OuterRef("used_at"),
    )
    identities, shared = list(tables), set()
    for start in range(0, len(identities), BATCH):
        uses = _list_other_writers(node, identities[start : start + BATCH])
        for use in uses.filter(~Exists(later_runs) | ~Exists(later_loads)):
            before, current = list_targets(use.version), list_targets(use.workflow.version)
            if not before or current is None or before & current:
                shared.add(use.identity)
    return [table for identity, table in tables.items() if identity in shared]


def _list_other_writers(node: Node, identities: Sequence[str]) -> QuerySet[TableUse]:
    uses = TableUse.objects.filter(identity__in=identities, is_read=False, workflow__archived_at=None)
    return uses.exclude(workflow__tenant=node.tenant_id).select_related("version", "workflow__version")


def _list_targets(version: Version | None) -> set[str] | None:
    """Return the keys of what the version's dbt steps build, or None if it cannot be read."""
    if (definition := get_valid_definition(version)) is None:
        return None
    actions = (step.action for step in definition.steps_by_id.values())
    return {_describe_target(one).lock_key for one in actions if isinstance(one, DbtSpec) and one.builds}


def _describe_target(spec: DbtSpec) -> Table:
    return Table(f"dbt target:{spec.connection}/{spec.schema_ or ''}/{spec.project}", "")
