"""Which tenants have loaded a table or a file. The engine asks, so that none destroys another's rows."""

from collections.abc import Collection, Sequence
from datetime import datetime

from django.db.models import QuerySet

from apps.core.db.prepared import prepared
from apps.engine.job import Table
from apps.nodes.models import Node
from apps.runs.status import SUCCEEDED
from apps.workflows.models import TableUse


def find_loaders(
    node: Node, tables: Sequence[Table], known: Collection[str], *, hide_names: bool
) -> dict[str, datetime]:
    """By tenant, when it last loaded rows. Nothing if only the node's tenant writes these tables."""
    identities = [table.digest for table in tables]
    writers = (found for identity in identities for found in _list_writers(identity))
    tenants = {pk: prefix.partition("/")[0] for pk, prefix in writers}  # their names in the ledger
    if not tenants.keys() - {node.tenant_id}:
        return {}
    if hide_names:
        tenants |= {
            pk: f"#{pk}" for pk, name in tenants.items() if pk != node.tenant_id and name not in known
        }
    loads = Node.objects.filter(table_loads__identity__in=identities, kind="copy", status__in=SUCCEEDED)
    ends = loads.filter(loaded__gt=0).order_by("-pk").values_list("finished_at", flat=True)
    found = {name: ends.filter(tenant=pk).first() for pk, name in tenants.items() if name not in known}
    return {name: end for name, end in found.items() if end}


@prepared
def _list_writers(identity: str) -> QuerySet[TableUse, tuple[int, str]]:
    uses = TableUse.objects.filter(identity=identity, is_copy=True)
    return uses.values_list("workflow__tenant", "workflow__stream_prefix")
