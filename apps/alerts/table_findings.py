"""Open and close the incidents about tables: differences, failed verifications and schema changes.

A workflow gets one incident of each kind, however many tables it concerns. The caller holds the alerts' lock.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime

from django.db import transaction
from django.db.models import Exists, OuterRef, Q, Sum

from apps.alerts.error_words import tell_cause
from apps.alerts.incidents import close, find_open, open_incident
from apps.alerts.models import Incident, Kind
from apps.core.db.outages import contained
from apps.runs.models import Run, Scope
from apps.runs.status import ACTIVE, ENDED_BADLY, SUCCEEDED
from apps.verification.models import DIFFERENCES, SchemaChange, Verification
from apps.workflows.models import Workflow

MAX_NAMED = 5
LOSSES = ("table_gone", "column_lost")


def record_table_findings(run_ids: Iterable[int], now: datetime) -> None:
    """Act on the ended runs among these that verified tables or met schema changes."""
    has_changes = Exists(SchemaChange.objects.filter(run=OuterRef("pk")))
    runs = Run.objects.filter(Q(scope=Scope.VERIFY) | has_changes, pk__in=run_ids).exclude(status__in=ACTIVE)
    for run in runs.order_by("finished_at"):
        with contained(f"alert on the tables of run {run.pk}"), transaction.atomic():
            if run.scope == Scope.VERIFY:
                _record_differences(run, now)
                _record_failure(run, now)
            else:
                _record_schema_changes(run, now)


def _record_differences(run: Run, now: datetime) -> None:
    """The incident is that of the workflow that has the step, so verifying it directly closes it too."""
    verified = Q(pk__in=run.verifications.values("workflow")) | Q(pk=run.workflow_id)
    for workflow in Workflow.objects.filter(verified):
        left = Verification.objects.outstanding().filter(workflow=workflow)
        incidents = find_open(Kind.DIFFERENCES).filter(workflow=workflow)
        if (newest := left.order_by("-pk").first()) is None:
            close(incidents, f"Run {run.pk} found no differences.", now, run)
        elif newest.run_id == run.pk or incidents.exists():
            sums = left.aggregate(**{f"all_{name}": Sum(name) for name in DIFFERENCES}).values()
            rows = ", ".join(
                f"{count:,} {name}" for name, count in zip(DIFFERENCES, sums, strict=True) if count
            )
            tables = _list_some(list(dict.fromkeys(left.values_list("table", flat=True))))
            reason = f"Rows differ from the source in {tables}: {rows}."
            open_incident(workflow, Kind.DIFFERENCES, reason, now, newest.run)


def _record_failure(run: Run, now: datetime) -> None:
    errors = run.nodes.filter(is_current=True).exclude(error_code="")
    if run.status in ENDED_BADLY or (run.status in SUCCEEDED and errors.exists()):
        code = run.error_code or errors.filter(nested_types="").values_list("error_code", flat=True).first()
        reason = f"Run {run.pk} could not verify a table{tell_cause(code or '')}"
        open_incident(run.workflow, Kind.VERIFY_FAILED, reason, now, run)
        return
    incidents = find_open(Kind.VERIFY_FAILED).filter(workflow=run.workflow_id)
    if run.status in SUCCEEDED and (incident := incidents.first()):
        failed = incident.run or run
        if (run.only_steps, run.only_tables) in ((None, None), (failed.only_steps, failed.only_tables)):
            close(incidents, f"Run {run.pk} verified its tables.", now, run)


def _record_schema_changes(run: Run, now: datetime) -> None:
    changes = run.schema_changes.select_related("node__version__workflow", "node__run__workflow")
    # A restarted run ends again, with the changes that have been sent.
    earlier = Incident.objects.filter(run=run, kind__in=(Kind.SCHEMA_LOSS, Kind.SCHEMA_CHANGE))
    if sent := earlier.order_by("-opened_at").first():
        changes = changes.filter(at__gt=sent.opened_at)
    found = defaultdict(list)
    for change in changes:
        kind = Kind.SCHEMA_LOSS if change.kind in LOSSES else Kind.SCHEMA_CHANGE
        name = ".".join(filter(None, (change.table, change.column)))
        found[change.node.workflow, kind].append(f"{name} ({change.kind.replace('_', ' ')})")
    for (workflow, kind), names in found.items():
        incidents = find_open(kind).filter(workflow=workflow)
        incidents.update(is_overtaken=True)  # Each change is reported once, so a further one is sent too.
        open_incident(workflow, kind, f"Run {run.pk} met schema changes: {_list_some(names)}.", now, run)
        if kind == Kind.SCHEMA_CHANGE:
            close(incidents, "Nothing needs doing.", now)


def _list_some(names: Sequence[str]) -> str:
    more = len(names[MAX_NAMED:])
    return ", ".join(name[:200] for name in names[:MAX_NAMED]) + (f" and {more:,} more" if more else "")
