"""Find what keeps an input from being read: a load that is under way, or one that stopped half way."""

from datetime import datetime
from typing import NamedTuple

from django.db.models import Exists, OuterRef, Q

from apps.execution.models import TableLoad
from apps.execution.orchestration.new_data import LOADING_SCOPES
from apps.nodes.models import Kind, Node
from apps.runs.models import Run
from apps.workflows.after.tables import TableIndex
from apps.workflows.models import Arrival, Input, TableUse


class Hold(NamedTuple):
    run_id: int
    is_under_way: bool


def find_hold(awaited: Input, tables: TableIndex, *, begun_by: datetime | None = None) -> Hold | None:
    """Return what holds the input. A load under way does not if its run began after `begun_by`."""
    own = Run.objects.filter(tenant=awaited.tenant_id)
    runs, active = (some.values_list("pk", flat=True) for some in (own, own.active()))
    if begun_by:
        active = active.exclude(started_at__gt=begun_by)
    loads = TableLoad.objects.filter(node__run=OuterRef("pk"))
    nodes = Node.objects.filter(run=OuterRef("pk"))
    building = nodes.filter(kind="dbt", has_begun=True)  # It names its tables only when it ends.
    if awaited.connection:
        identities = tables.find_identities(awaited)
        writers = TableUse.objects.filter(identity__in=identities, is_read=False).values("workflow")
        is_loading = Exists(loads.filter(identity__in=identities)) | Exists(
            building.filter(version__workflow__in=writers)
        )
    else:
        calls = nodes.filter(kind=Kind.WORKFLOW, callee__workflow__name=awaited.name)
        is_loading = Q(Exists(loads) | Exists(building), Q(workflow__name=awaited.name) | Q(Exists(calls)))
    # A stream nearly always has an active poll, which commits all its tables at once.
    if run_id := active.filter(is_loading, scope__in=LOADING_SCOPES, is_poll=False).first():
        return Hold(run_id, is_under_way=True)
    ready = awaited.arrivals.filter(state=Arrival.State.READY).values("run_number")
    if run_id := runs.filter(pk__in=ready, backfill__isnull=False, backfill__finished_at=None).first():
        return Hold(run_id, is_under_way=True)
    # Deleting the run, or archiving its workflow, says that nobody is going to finish it.
    partial = awaited.arrivals.filter(state=Arrival.State.PARTIAL, writer__archived_at=None)
    if run_id := runs.filter(pk__in=partial.values("run_number"), undone_at=None).first():
        return Hold(run_id, is_under_way=False)
    return None
