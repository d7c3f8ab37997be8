"""Open and close incidents for the runs that have ended. A healthy run adds no query to its batch."""

from datetime import datetime, timedelta

from django.db import transaction
from django.db.models import BigIntegerField, Exists, OuterRef, Q, Subquery
from django.db.models.functions import Coalesce

from apps.alerts.baselines import MIN_SILENCE
from apps.alerts.evaluate import Evaluation, evaluate_run, explain_failure, explain_skip
from apps.alerts.incidents import close, find_open, find_redone, keep_open, open_incident
from apps.alerts.models import FINDING_KINDS, WORK_KINDS, Incident, Kind, Watch
from apps.alerts.table_findings import record_table_findings
from apps.core.db.locks import ANY_WORK, BRIEF_SECONDS, Busy, Lock, Space, lock
from apps.core.db.outages import contained
from apps.core.time_budget import time_budget
from apps.execution.models import Consumer, RunChange
from apps.execution.orchestration.same_work import covers, find_same_work, uses_date
from apps.execution.outbox import find_pending
from apps.runs.models import WHOLE, Run, Scope
from apps.runs.status import ACTIVE, SUCCEEDED, Status

BATCH_RUNS = 25
BUDGET_SECONDS = 0.3
# How long a stream must go without a problem to have recovered from it, so that flapping is one incident.
STABLE_PERIOD = timedelta(minutes=5)


def evaluate_ended_runs() -> bool:
    """Process the alerts' outbox entries, in batches of one tenant's. Return whether there were any."""
    owner = Run.objects.filter(pk=OuterRef("run_id")).order_by().values("tenant")
    # The entries of deleted runs count as those of tenant 0.
    pending = find_pending(Consumer.ALERTS).annotate(tenant=Coalesce(Subquery(owner, BigIntegerField()), 0))
    found, budget = False, time_budget(BUDGET_SECONDS)
    while next(budget, False) and (oldest := pending.first()):
        found, tenant_id = True, oldest.tenant
        entries = dict(pending.filter(tenant=tenant_id).values_list("pk", "run_id")[:BATCH_RUNS])
        try:
            _process_batch(tenant_id, entries)
        except Busy:
            pending = pending.exclude(tenant=tenant_id)  # They wait for the next tick.
            budget = time_budget(BUDGET_SECONDS)  # A locked tenant must not use up the others' time.
    return found


def revisit_quiet_streams() -> None:
    """Evaluate the last poll of each quiet stream with an open incident. Quiet polls are not published."""
    alerting = find_open(Kind.FAILED, Kind.SKIPPED, Kind.CHECK_WARNING, Kind.MISSING).values("workflow")
    later = Run.objects.regular().filter(workflow=OuterRef("workflow"), pk__gt=OuterRef("pk"))
    polls = Run.objects.filter(workflow__in=alerting, status=Status.NO_WORK, is_poll=True)
    for pk in polls.exclude(Exists(later.exclude(status__in=ACTIVE))).values_list("pk", flat=True):
        RunChange.objects.create(consumer=Consumer.ALERTS, run_id=pk)
    evaluate_ended_runs()


def _lock_alerts_of(tenant_id: int) -> Lock:
    """Take the alerts' lock, and keep the tenant's runs from being restarted, deleted or reported on."""
    return lock([ANY_WORK, Space.TENANT.key(tenant_id, shared=True), Space.ALERTS.key()], wait=BRIEF_SECONDS)


def _process_batch(tenant_id: int, entries: dict[int, int]) -> None:
    runs = Run.objects.filter(WHOLE | Q(scope=Scope.RELOAD), pk__in=entries.values())
    evaluations = {}
    for run in runs.select_related("workflow", "tenant", "version"):
        if not run.is_active:
            with contained(f"evaluate run {run.pk} for alerts"):
                evaluations[run.pk, run.workflow_id] = evaluate_run(run)
    with _lock_alerts_of(tenant_id) as now:
        # Meanwhile, another scheduler may have taken entries, and a run may have been deleted or moved.
        left = find_pending(Consumer.ALERTS).filter(pk__in=entries)
        current = {key[0]: evaluations.get(key) for key in runs.values_list("pk", "workflow")}
        _record({entry.pk: one for entry in left if (one := current.get(entry.run_id))}, now)
        record_table_findings(left.values_list("run_id", flat=True), now)
        left.delete()


def _record(by_entry: dict[int, Evaluation], now: datetime) -> None:
    workflows = {one.run.workflow_id for one in by_entry.values()}
    watches = Watch.objects.in_bulk(workflows)
    open_kinds = set(find_open(*Kind).filter(workflow__in=workflows).values_list("workflow", "kind"))
    for entry_id, evaluation in by_entry.items():
        run = evaluation.run
        if run.backfill_id:
            evaluation = _narrow_to_its_day(evaluation)
        is_watched = run.is_regular and run.status != Status.SKIPPED
        # Another tool's late report is out of date. Towpath's own runs can merely commit out of order.
        if is_watched and not _advance_watch(watches, run, now) and run.is_external:
            continue
        for kind, recovery in evaluation.recoveries.items():
            if (run.workflow_id, kind) in open_kinds:
                with contained(f"close an incident after run {run.pk}"), transaction.atomic():
                    _recover(entry_id, run, kind, recovery, now)
        for kind, reason in evaluation.problems.items():
            with contained(f"open an incident after run {run.pk}"), transaction.atomic():
                open_incident(run.workflow, kind, reason, now, run)
                open_kinds.add((run.workflow_id, kind))
    Watch.objects.bulk_create(
        watches.values(),
        update_conflicts=True,
        unique_fields=["workflow"],
        update_fields=["judged_until", "is_idle", "look_at"],
    )


def _narrow_to_its_day(evaluation: Evaluation) -> Evaluation:
    """A back-fill's run alerts only of rejected rows and checks, and recovers only its own date."""
    run, same = evaluation.run, find_same_work(evaluation.run)
    own = find_open(*WORK_KINDS).filter(Q(run__in=same) | Q(findings__run__in=same), workflow=run.workflow_id)
    kinds = set(own.values_list("kind", flat=True)) if run.status in SUCCEEDED else set()
    more = f" It is a day of back-fill {run.backfill_id}, whose page lists every day with warnings."
    found = evaluation.problems
    problems = {kind: found[kind] + more for kind in found if kind in (Kind.REJECTED, Kind.CHECK_WARNING)}
    recoveries = {kind: text for kind, text in evaluation.recoveries.items() if kind in kinds}
    return Evaluation(run, problems, recoveries)


def _recover(entry_id: int, run: Run, kind: str, recovery: str, now: datetime) -> None:
    """Close the workflow's open incident of this kind, unless another run's work is still undone."""
    incidents = find_open(kind).filter(workflow=run.workflow_id)
    if run.is_poll and run.finished_at:
        incidents = incidents.exclude(run__is_poll=True, run__finished_at__gt=run.finished_at - STABLE_PERIOD)
    if kind == Kind.SKIPPED and not run.backfill_id:
        # The run that caused a skip is no recovery from it. A manual run recovers only a missed date.
        incidents = incidents.exclude(Q(run__slot__gt=run.slot) if run.slot else Q(run__gt=run.pk))
        if not run.slot and not uses_date(run.version):
            return
    incident = incidents.first() if kind in WORK_KINDS else None
    if incident and kind in FINDING_KINDS:
        is_changed, _ = find_redone(incident, run).delete()
        if not is_changed and not run.is_whole:
            return
        if (left := incident.findings.order_by("pk").last()) is None:
            close(incidents, recovery, now, run)
        elif is_changed or not incident.is_overtaken:
            keep_open(incident, left.run, left.reason)
    elif incident is None or (undone := _find_undone_work(entry_id, incident, run)) is None:
        close(incidents, recovery, now, run)
    elif not undone.is_active and (undone != incident.run or not incident.is_overtaken):
        keep_open(incident, undone, (explain_failure if kind == Kind.FAILED else explain_skip)(undone))


def _find_undone_work(entry_id: int, incident: Incident, run: Run) -> Run | None:
    """Return a failed or skipped run that keeps the incident open although `run` went well."""
    unresolved = run.workflow.runs.unresolved(skipped=incident.kind == Kind.SKIPPED)
    not_yet_processed = find_pending(Consumer.ALERTS).filter(pk__gt=entry_id).values("run_id")
    undone = unresolved.exclude(finished_at__gt=run.finished_at, pk__in=not_yet_processed).first()
    # A failure without a work key may be older than `is_unresolved`.
    has_no_key = incident.run is not None and incident.run.work_key is None and not run.is_external
    if undone or incident.kind == Kind.SKIPPED or not has_no_key:
        return undone
    return incident.run if incident.run and not covers(run, incident.run) else None


def _advance_watch(watches: dict[int, Watch], run: Run, now: datetime) -> bool:
    """Record the run as its workflow's latest, or return False if a later one has been processed."""
    ended = min(run.finished_at or now, now)  # Another tool's clock may be ahead.
    watch = watches.setdefault(run.workflow_id, Watch(workflow_id=run.workflow_id, judged_until=ended))
    # A run's own end moves back when its FAIL arrives after its COMPLETE.
    if ended < watch.judged_until and run.workflow.runs.regular().filter(finished_at__gt=ended).exists():
        return False
    watch.judged_until, watch.is_idle = ended, run.found_no_work or run.status == Status.NO_WORK
    if not watch.is_idle or not watch.look_at:
        watch.look_at = ended + MIN_SILENCE
    return True
