"""Each workflow's latest runs, as one member may see them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from django.db.models import Case, Exists, Max, OuterRef, Q, Subquery, TextField, When
from django.db.models.functions import Coalesce, Greatest

from apps.permissions.models import Member
from apps.runs.models import REGULAR, Run, RunQuerySet
from apps.runs.status import ACTIVE, STILL_ACTIVE, SUCCEEDED
from apps.workflows.models import Workflow

MAX_ID = 2**63 - 1


@dataclass(frozen=True)
class Latest:
    run: Run | None
    success: Run | None


def find_health_runs(member: Member) -> RunQuerySet:
    """Return a subquery of the runs that determine a workflow's health, newest first.

    A test or a range that went well, or a slot that was skipped for it, must not hide a load that failed.
    """
    runs = Run.objects.restrict(member, "view").history().of_outer_workflow()
    return runs.filter(REGULAR | Q(status__in=ACTIVE)).exclude(error_code=STILL_ACTIVE)


def find_last_run(member: Member, *, only: Q | None = None) -> RunQuerySet:
    """Return a subquery whose first run is Last Status. A failure stays first until its work is done."""
    own = Run.objects.restrict(member).filter(only or Q(), workflow=OuterRef(OuterRef("pk")))
    failure = Subquery(own.unresolved().order_by("-id").values("pk")[:1])
    running = own.active().filter(is_routine=False).order_by()
    active = Subquery(running.values("workflow").annotate(last=Max("pk")).values("last"))
    # A bound on the id spares the database from reading every run since an old failure.
    bound = Case(When(Exists(own.unresolved()), then=Greatest(failure, Coalesce(active, 0))), default=MAX_ID)
    return find_health_runs(member).filter(only or Q(), pk__lte=bound)


def find_latest_runs(member: Member, workflows: Iterable[Workflow]) -> dict[int, Latest]:
    """Return each workflow's last run, and last success that is not undone, by workflow id."""
    visible = Run.objects.restrict(member, "view")
    own = find_health_runs(member).values("pk")
    ids = list(
        Workflow.objects.filter(pk__in=[workflow.pk for workflow in workflows])
        .annotate(
            last=Subquery(find_last_run(member).values("pk")[:1]),
            success=Subquery(own.filter(status__in=SUCCEEDED, undo_status=None)[:1]),
        )
        .values_list("pk", "last", "success")
    )
    runs = visible.select_related("workflow", "version").in_bulk({pk for row in ids for pk in row[1:] if pk})
    return {pk: Latest(runs.get(last), runs.get(success)) for pk, last, success in ids}


class _Ids(Subquery):
    """Aggregates a subquery's ids into one comma-separated string."""

    template = "array_to_string(ARRAY(%(subquery)s), ',')"
    output_field = TextField()

    def as_sqlite(self, compiler: Any, connection: Any) -> Any:
        template = "(SELECT group_concat(id) FROM (%(subquery)s))"
        return self.as_sql(compiler, connection, template=template)  # type: ignore[call-arg]


def find_recent_ids(runs: RunQuerySet, workflow_ids: Iterable[int], count: int) -> list[int]:
    """Return the ids of each workflow's `count` newest runs, in one query that reads no older runs."""
    newest = runs.of_outer_workflow().values("id")[:count]
    lists = Workflow.objects.filter(pk__in=workflow_ids).order_by().values_list(_Ids(newest), flat=True)
    return [int(pk) for ids in lists if ids for pk in ids.split(",")]
