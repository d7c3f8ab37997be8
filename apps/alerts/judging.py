"""What a run that has ended opens and closes. Its error stays out of the reason, as it may quote a row."""

import logging
import time
from datetime import datetime

from django.db import InterfaceError, OperationalError, transaction

from apps.alerts.history import list_successes, whole_runs
from apps.alerts.incidents import close, find_open, open_incident
from apps.alerts.models import Kind, Unjudged, Watch
from apps.alerts.usual import MIN_SILENCE, Load, judge_rows
from apps.execution.transitions import transition
from apps.runs.models import Run
from apps.runs.status import ENDED_BADLY, ENDED_WELL, SUCCEEDED, Status

TURN_SECONDS = 0.3
VOLUME_KINDS = (Kind.NO_ROWS, Kind.FEWER_ROWS, Kind.MORE_ROWS)

logger = logging.getLogger(__name__)


def judge_ended_runs() -> bool:
    """Returns whether there were any. A long backlog takes several turns, so that the clock goes on."""
    deadline, found = time.monotonic() + TURN_SECONDS, False
    while time.monotonic() < deadline and (entry := Unjudged.objects.order_by("pk").first()):
        found = True
        with transition() as now:
            runs = whole_runs().filter(pk=entry.run_id).select_related("workflow", "tenant")
            if Unjudged.objects.filter(pk=entry.pk).delete()[0] and (run := runs.first()):
                try:
                    with transaction.atomic():
                        _judge(run, now)
                except (OperationalError, InterfaceError):
                    raise  # The run is judged when the database answers again.
                except Exception:
                    logger.exception("Run %s could not be judged for alerts", run.pk)
    return found


def _judge(run: Run, now: datetime) -> None:
    if run.is_active or run.finished_at is None:
        return
    if run.status == Status.SKIPPED:
        _judge_skip(run, now)
        return
    ended = min(run.finished_at, now)  # Another tool's clock may be ahead.
    watch, _ = Watch.objects.get_or_create(workflow=run.workflow, defaults={"judged_until": ended})
    if ended < watch.judged_until:
        return  # Another tool reported it late, and a later run has already said how things stand.

    def recover(words: str, *kinds: str) -> None:
        close(find_open(*kinds).filter(workflow=run.workflow_id), f"Run {run.pk} {words}.", now)

    watch.judged_until, watch.is_idle = ended, run.status == Status.NO_WORK
    if not watch.is_idle or not watch.look_at:
        watch.look_at = ended + MIN_SILENCE
    watch.save()
    recover("came", Kind.MISSING)
    if run.slot:
        skips = find_open(Kind.SKIPPED).filter(workflow=run.workflow_id).exclude(run__slot__gt=run.slot)
        close(skips, f"Run {run.pk} took its slot.", now)
    if run.status in ENDED_BADLY:
        open_incident(run.workflow, Kind.FAILED, _explain_failure(run), now, run)
    elif run.status in ENDED_WELL and not run.window:
        recover("found no work" if watch.is_idle else "succeeded", Kind.FAILED)
    if run.status not in SUCCEEDED:
        return
    if run.failed:
        reason = f"Run {run.pk} succeeded, but rejected {run.failed:,} of {run.received:,} rows."
        open_incident(run.workflow, Kind.REJECTED, reason, now, run)
    if run.window:
        return  # Set Range loads what it was told to, which says nothing of the usual runs.
    recover("found work", Kind.NO_WORK)
    if not run.is_counted:
        return  # Another tool gave no counts, which is not to say that it loaded nothing.
    if not run.failed:
        recover("rejected no rows", Kind.REJECTED)
    zone = run.tenant.zone
    history = [
        Load(one.started_at.astimezone(zone), one.loaded) for one in list_successes(run) if one.is_counted
    ]
    verdict = judge_rows(Load((run.started_at or run.queued_at).astimezone(zone), run.loaded), history)
    if verdict and verdict.kind:
        open_incident(run.workflow, verdict.kind, verdict.reason, now, run)
    if run.loaded:
        # A weekend's usual empty load is no recovery.
        over = [kind for kind in VOLUME_KINDS if kind != verdict.kind] if verdict else [Kind.NO_ROWS]
        recover(f"loaded {run.loaded:,} rows", *over)


def _judge_skip(run: Run, now: datetime) -> None:
    if run.slot:
        is_overlap = run.warning.endswith("had not ended.")
        cause = "the run before it had not ended" if is_overlap else "the workflow could not be started"
        slot = f"{run.slot.astimezone(run.tenant.zone):%Y-%m-%d %H:%M %Z}"
        open_incident(run.workflow, Kind.SKIPPED, f"The slot of {slot} was skipped: {cause}.", now, run)


def _explain_failure(run: Run) -> str:
    # Steps further down may be those of a workflow of another type.
    step = f" at the step {run.error_step.partition('/')[0][:100]}" if run.error_step else ""
    code = f" ({run.error_code})" if run.error_code else ""
    return f"Run {run.pk} {'failed' if run.status == Status.FAILED else 'ended in error'}{step}{code}."
