"""Taking in the runs that have ended, a batch at a time. One that changes nothing adds no query to that."""

import logging
import time
from datetime import datetime

from django.db import InterfaceError, OperationalError

from apps.alerts.history import whole_runs
from apps.alerts.incidents import close, find_open, open_incident
from apps.alerts.judging import Judgement, judge
from apps.alerts.models import Kind, Unjudged, Watch
from apps.alerts.usual import MIN_SILENCE
from apps.execution.transitions import transition
from apps.runs.models import Run, Scope
from apps.runs.status import Status

BATCH_RUNS = 25
TURN_SECONDS = 0.3

logger = logging.getLogger(__name__)


def judge_ended_runs() -> bool:
    """Returns whether there were any. A long backlog takes several turns, so that the clock goes on."""
    deadline, found = time.monotonic() + TURN_SECONDS, False
    oldest = Unjudged.objects.order_by("pk").values_list("pk", "run_id")
    while time.monotonic() < deadline and (entries := dict(oldest[:BATCH_RUNS])):
        found = True
        judgements = _judge_all(set(entries.values()))
        with transition() as now:
            # Meanwhile, another clock may have taken some, and a user may have deleted a run.
            left = oldest.filter(pk__in=entries, run_id__in=Run.objects.filter(pk__in=judgements))
            _record([judgements[run_id] for _, run_id in left], now)
            Unjudged.objects.filter(pk__in=entries).delete()
    return found


def _judge_all(ids: set[int]) -> dict[int, Judgement]:
    judgements = {}
    runs = Run.objects.filter(pk__in=ids, scope__in=(Scope.WORKFLOW, Scope.RELOAD))
    for run in runs.select_related("workflow", "tenant"):
        try:
            if not run.is_active:
                judgements[run.pk] = judge(run)
        except (OperationalError, InterfaceError):
            raise  # The run is judged when the database answers again.
        except Exception:
            logger.exception("Run %s could not be judged for alerts", run.pk)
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
        for kind, recovery in judgement.recoveries.items():
            if (run.workflow_id, kind) in troubled:
                over = find_open(kind).filter(workflow=run.workflow_id)
                # The run that a slot was skipped for is no recovery from that.
                close(over.exclude(run__slot__gt=run.slot) if kind == Kind.SKIPPED else over, recovery, now)
        for kind, reason in judgement.troubles.items():
            open_incident(run.workflow, kind, reason, now, run)
            troubled.add((run.workflow_id, kind))
    Watch.objects.bulk_create(
        watches.values(),
        update_conflicts=True,
        unique_fields=["workflow"],
        update_fields=["judged_until", "is_idle", "look_at"],
    )


def _move_watch(watches: dict[int, Watch], run: Run, now: datetime) -> bool:
    """False if another tool reported the run late, and a later one has already said how things stand."""
    ended = min(run.finished_at or now, now)  # That tool's clock may be ahead.
    watch = watches.setdefault(run.workflow_id, Watch(workflow_id=run.workflow_id, judged_until=ended))
    # A run's own end moves back when its FAIL arrives after its COMPLETE.
    if ended < watch.judged_until and whole_runs().filter(workflow=watch.pk, finished_at__gt=ended).exists():
        return False
    watch.judged_until, watch.is_idle = ended, run.status == Status.NO_WORK
    if not watch.is_idle or not watch.look_at:
        watch.look_at = ended + MIN_SILENCE
    return True
