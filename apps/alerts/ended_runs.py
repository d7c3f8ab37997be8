"""Taking in the runs that have ended, a batch at a time. One that changes nothing adds no query to that."""

import time
from datetime import datetime

from django.db import transaction
from django.db.models import Q

from apps.alerts.baselines import MIN_SILENCE
from apps.alerts.evaluate import Judgement, explain_failure, explain_skip, judge
from apps.alerts.history import whole_runs
from apps.alerts.incidents import close, find_open, find_redone, keep_open, open_incident
from apps.alerts.models import FINDING_KINDS, WORK_KINDS, Incident, Kind, Unjudged, Watch
from apps.core.db.locks import (
    lock_alerts,
)
from apps.core.db.outages import contained
from apps.execution.orchestration.same_work import covers, note_reported_end, uses_date
from apps.runs.models import REGULAR, Run, Scope
from apps.runs.status import Status

BATCH_RUNS = 25
TURN_SECONDS = 0.3


def judge_ended_runs() -> bool:
    """Returns whether there were any. A long backlog takes several turns, so that the clock goes on."""
    deadline, found = time.monotonic() + TURN_SECONDS, False
    oldest = Unjudged.objects.order_by("pk").values_list("pk", "run_id")
    while time.monotonic() < deadline and (entries := dict(oldest[:BATCH_RUNS])):
        found = True
        judgements = _judge_all(set(entries.values()))
        with lock_alerts() as now:
            # Meanwhile, another clock may have taken some, and a user may have deleted a run.
            left = oldest.filter(pk__in=entries, run_id__in=Run.objects.filter(pk__in=judgements))
            _record([judgements[run_id] for _, run_id in left], now)
            Unjudged.objects.filter(pk__in=entries).delete()
    return found


def _judge_all(ids: set[int]) -> dict[int, Judgement]:
    judgements = {}
    runs = Run.objects.filter(REGULAR | Q(scope=Scope.RELOAD), pk__in=ids)
    for run in runs.select_related("workflow", "tenant"):
        if not run.is_active:
            with contained(f"judge run {run.pk} for alerts"):
                judgements[run.pk] = judge(run)
    return judgements


def _record(judgements: list[Judgement], now: datetime) -> None:
    workflows = {one.run.workflow_id for one in judgements}
    watches = Watch.objects.in_bulk(workflows)
    troubled = set(find_open(*Kind).filter(workflow__in=workflows).values_list("workflow", "kind"))
    for judgement in judgements:
        run = judgement.run
        if (
            run.scope == Scope.WORKFLOW
            and run.status != Status.SKIPPED
            and not _move_watch(watches, run, now)
        ):
            continue
        if run.is_external:
            note_reported_end(run)
        for kind, recovery in judgement.recoveries.items():
            if (run.workflow_id, kind) in troubled:
                with contained(f"close an incident after run {run.pk}"), transaction.atomic():
                    _recover(run, kind, recovery, now)
        for kind, reason in judgement.troubles.items():
            open_incident(run.workflow, kind, reason, now, run)
            troubled.add((run.workflow_id, kind))
    Watch.objects.bulk_create(
        watches.values(),
        update_conflicts=True,
        unique_fields=["workflow"],
        update_fields=["judged_until", "is_idle", "look_at"],
    )


def _recover(run: Run, kind: str, recovery: str, now: datetime) -> None:
    over = find_open(kind).filter(workflow=run.workflow_id)
    if kind == Kind.SKIPPED:
        # The run that a slot was skipped for is no recovery, and one by hand only for a day that was missed.
        over = over.exclude(run__slot__gt=run.slot) if run.slot else over.exclude(run__gt=run.pk)
        if not run.slot and not uses_date(run.version):
            return
    incident = over.first() if kind in WORK_KINDS else None
    if incident and kind in FINDING_KINDS:
        is_changed, _ = find_redone(incident, run).delete()
        if not is_changed and not run.is_regular:
            return
        if (left := incident.findings.order_by("pk").last()) is None:
            close(over, recovery, now)
        elif is_changed or not incident.is_overtaken:
            keep_open(incident, left.run, left.reason)
    elif incident is None or (undone := _find_undone_work(incident, run)) is None:
        close(over, recovery, now)
    elif not undone.is_active and (undone != incident.run or not incident.is_overtaken):
        keep_open(incident, undone, (explain_failure if kind == Kind.FAILED else explain_skip)(undone))


def _find_undone_work(incident: Incident, run: Run) -> Run | None:
    """The run whose trouble lasts, although this later one does not have it."""
    unresolved = run.workflow.runs.unresolved(skipped=incident.kind == Kind.SKIPPED)
    undone = unresolved.exclude(finished_at__gt=run.finished_at).first()  # Those have yet to be judged.
    # A failure without a work key may be older than `is_unresolved`.
    has_no_key = incident.run is not None and incident.run.work_key is None and not run.is_external
    if undone or incident.kind == Kind.SKIPPED or not has_no_key:
        return undone
    return incident.run if incident.run and not covers(run, incident.run) else None


def _move_watch(watches: dict[int, Watch], run: Run, now: datetime) -> bool:
    """False if another tool reported the run late, and a later one has already said how things stand."""
    ended = min(run.finished_at or now, now)  # That tool's clock may be ahead.
    watch = watches.setdefault(run.workflow_id, Watch(workflow_id=run.workflow_id, judged_until=ended))
    # A run's own end moves back when its FAIL arrives after its COMPLETE.
    if ended < watch.judged_until and whole_runs().filter(workflow=watch.pk, finished_at__gt=ended).exists():
        return False
    watch.judged_until, watch.is_idle = ended, run.found_no_work or run.status == Status.NO_WORK
    if not watch.is_idle or not watch.look_at:
        watch.look_at = ended + MIN_SILENCE
    return True
