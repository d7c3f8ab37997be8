"""Each table's writers, readers and last load, limited to what a member may see."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from django.db.models import BigIntegerField, Case, Exists, Min, OuterRef, QuerySet, Subquery, When
from django.db.models.fields.json import KT
from django.db.models.functions import Cast, Coalesce

from apps.execution.models import TableLoad
from apps.nodes.models import Node
from apps.permissions.models import Member
from apps.runs.status import SUCCEEDED
from apps.workflows.models import TableUse

CHANGES = ("inserted", "updated", "deleted", "failed")


@dataclass
class Lineage:
    # By workflow name, each with its latest use.
    writers: dict[str, TableUse] = field(default_factory=dict)
    readers: dict[str, TableUse] = field(default_factory=dict)
    last_load: Node | None = None


def find_tables(member: Member) -> QuerySet[TableUse]:
    """Return one TableUse for each table that the member may see."""
    uses = TableUse.objects.restrict(member).exclude(name="")
    # If it were restricted again, SQLite would try every table with every workflow.
    return TableUse.objects.filter(pk__in=uses.values("identity").annotate(first=Min("pk")).values("first"))


def find_loads(member: Member, identity: str | OuterRef) -> QuerySet[Node]:
    return Node.objects.restrict(member).filter(table_loads__identity=identity)


def count_loads(member: Member, identity: str) -> QuerySet[Any]:
    """Return a table's loads, with what each did to it, as in `table_inserted`.

    Those are None for a step that `is_shared`: it wrote several tables, and counted their rows together.
    """
    tables = TableLoad.objects.filter(node=OuterRef("pk"))
    own, others = tables.filter(identity=identity), tables.exclude(identity=identity)
    loads = find_loads(member, identity).annotate(
        table_counts=Subquery(own.values("counts")), is_shared=Exists(others.filter(counts__isnull=True))
    )
    for name in CHANGES:
        part = Subquery(own.values_list(Cast(KT(f"counts__{name}"), BigIntegerField())))
        whole = Case(When(is_shared=False, is_counted=True, then=name))
        loads = loads.annotate(**{f"table_{name}": Coalesce(part, whole)})
    return loads


def trace(member: Member, tables: Sequence[TableUse]) -> dict[str, Lineage]:
    """Return the lineage of each table, by its identity."""
    found = {table.identity: Lineage() for table in tables}
    uses = TableUse.objects.restrict(member).filter(identity__in=found).select_related("workflow")
    for use in uses.order_by("workflow__name", "used_at"):
        lineage = found[use.identity]
        (lineage.readers if use.is_read else lineage.writers)[use.workflow.name] = use
    # A table's loads run one by one, nearly always oldest first, so the last to end is among the newest.
    loads = find_loads(member, OuterRef(OuterRef("identity")))
    ended = loads.filter(status__in=SUCCEEDED, error_code="", undo_status=None).exclude(finished_at=None)
    last = Node.objects.filter(pk__in=ended.order_by("-pk").values("pk")[:100]).order_by("-finished_at")
    chosen = TableUse.objects.filter(pk__in=[table.pk for table in tables])
    ids = dict(chosen.values_list("identity", Subquery(last.values("pk")[:1])))
    nodes = Node.objects.in_bulk({*ids.values()} - {None})
    for identity, pk in ids.items():
        found[identity].last_load = nodes.get(pk)
    return found
