"""Each table's writers, readers and last load, limited to what a member may see."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from django.db.models import Min, QuerySet

from apps.nodes.models import Node
from apps.permissions.models import Member
from apps.runs.models import COUNT_FIELDS
from apps.runs.status import SUCCEEDED
from apps.workflows.models import TableUse


@dataclass
class Lineage:
    # By workflow name, each with its latest use.
    writers: dict[str, TableUse] = field(default_factory=dict)
    readers: dict[str, TableUse] = field(default_factory=dict)
    last_load: Node | None = None


def find_tables(member: Member) -> QuerySet[TableUse]:
    """Return one TableUse for each table that the member may see."""
    uses = TableUse.objects.restrict(member).exclude(name="")
    return uses.filter(pk__in=uses.values("identity").annotate(first=Min("pk")).values("first"))


def find_loads(member: Member, identity: str) -> QuerySet[Node]:
    return Node.objects.restrict(member).filter(table_loads__identity=identity)


def count_rows(load: Node, identity: str) -> dict[str, int]:
    """Return what a load did to one table. A copy's own counts include those of its child tables."""
    counts = {name: getattr(load, name) for name in COUNT_FIELDS}
    children = load.outputs.get("children") if load.kind == "copy" else None
    for child in children.values() if isinstance(children, dict) else ():
        if isinstance(child, dict) and all(type(child.get(name)) is int for name in counts):
            if child.get("id") == identity:
                return {name: child[name] for name in counts}
            counts = {name: count - child[name] for name, count in counts.items()}
    return counts


def trace(member: Member, tables: Sequence[TableUse]) -> dict[str, Lineage]:
    """Return the lineage of each table, by its identity."""
    found = {table.identity: Lineage() for table in tables}
    uses = TableUse.objects.restrict(member).filter(identity__in=found).select_related("workflow")
    for use in uses.order_by("workflow__name", "used_at"):
        lineage = found[use.identity]
        (lineage.readers if use.is_read else lineage.writers)[use.workflow.name] = use
    for identity, lineage in found.items():
        # A table's loads run one by one, nearly always oldest first, so the last to end is among the newest.
        loads = find_loads(member, identity).filter(status__in=SUCCEEDED, error_code="")
        newest = loads.exclude(finished_at=None).order_by("-pk").values("pk")[:100]
        lineage.last_load = Node.objects.filter(pk__in=newest).order_by("-finished_at").first()
    return found
