"""Which workflows write a table."""

from collections.abc import Iterator, Mapping, Sequence

from django.db.models import F

from apps.connections.models import Connection
from apps.tenants.errors import Refused
from apps.workflows.models import TableUse, Workflow


def find_other_writer(
    workflow: Workflow, targets: Mapping[str, Sequence[str]]
) -> tuple[str, Workflow] | None:
    """One of a workflow's target tables, given by connection, with another live workflow that writes it."""
    return _find_by_definition(workflow, targets) or _find_by_past_writes(workflow)


def _find_by_definition(
    workflow: Workflow, targets: Mapping[str, Sequence[str]]
) -> tuple[str, Workflow] | None:
    """This finds even a workflow that has not run yet, but can only compare spellings."""
    places = {
        one.name: (one.scheme, one.host, one.port, one.database, one.path)
        for one in Connection.objects.filter(tenant=workflow.tenant_id)
    }
    ours = {(places.get(name), _spell(table)): table for name, tables in targets.items() for table in tables}
    others = Workflow.objects.filter(tenant=workflow.tenant_id, archived_at=None).exclude(pk=workflow.pk)
    for other in others.select_related("version"):
        for name, table in list_written(other):
            if shared := ours.get((places.get(name), _spell(table))):
                return shared, other
    return None


def _find_by_past_writes(workflow: Workflow) -> tuple[str, Workflow] | None:
    """This knows the real tables, whichever tenant, connection or spelling led to them."""
    ours = dict(
        workflow.table_uses.filter(is_copy=True, version=workflow.version_id).values_list("identity", "label")
    )
    uses = TableUse.objects.filter(identity__in=ours, is_read=False, version=F("workflow__version")).exclude(
        workflow=workflow
    )
    use = uses.filter(workflow__archived_at=None).select_related("workflow").first()
    return (ours[use.identity], use.workflow) if use else None


def list_written(workflow: Workflow) -> Iterator[tuple[str, str]]:
    try:
        definition = workflow.definition
    except Refused:
        return  # it cannot run, and what it wrote before is on record
    for step in definition.steps_by_id.values():
        if step.copy_ and step.copy_.target.table:
            yield step.copy_.target.connection, step.copy_.target.table
        if step.sql:
            yield from ((step.sql.connection, table) for table in step.sql.writes)


def _spell(table: str) -> str:
    return table.casefold().replace('"', "").removeprefix("public.").removeprefix("main.")
