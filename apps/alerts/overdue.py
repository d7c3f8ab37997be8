"""Check for the problems that no run's end reveals: late, missing, too long and no work."""

from datetime import datetime, timedelta

from django.db.models import Max, Q

from apps.alerts.baselines import MIN_SILENCE, find_longest_gap
from apps.alerts.history import list_end_times, list_successes
from apps.alerts.incidents import close, find_open, open_incident
from apps.alerts.models import UNARCHIVED_KINDS, Delivery, Incident, Kind, Mute, Watch
from apps.core.db.locks import lock_alerts
from apps.core.db.outages import contained
from apps.core.formats import format_duration
from apps.core.time_budget import time_budget
from apps.execution.wait_reasons import Audience, attach_waits
from apps.runs.models import Run, Trigger
from apps.runs.status import ACTIVE
from apps.workflows.freshness import GRACE
from apps.workflows.models import Freshness, Limit, Schedule
from apps.workflows.validity import get_valid_definition

MIN_OVERRUN = timedelta(minutes=5)
MIN_TIMED_RUNS = 5
TIMED_RUNS = 30
SILENCE_FACTOR = 1.5
BUDGET_SECONDS = 0.5
DELIVERIES_KEPT = timedelta(days=90)
INCIDENTS_KEPT = timedelta(days=400)


def check_overdue(now: datetime) -> None:
    _check_late(now)
    _check_overruns(now)
    _check_silences(now)
    with lock_alerts():
        archived = find_open(*UNARCHIVED_KINDS).filter(workflow__archived_at__isnull=False)
        close(archived, "The workflow was archived.", now)
        Run.objects.filter(is_unresolved=True, workflow__archived_at__isnull=False).update(
            is_unresolved=False
        )


def delete_expired(now: datetime) -> None:
    """Delete expired mutes, deliveries and incidents. Nothing else changes them, so this needs no lock."""
    Mute.objects.filter(until__lt=now).delete()
    Delivery.objects.filter(due_at=None, created_at__lt=now - DELIVERIES_KEPT).delete()
    Incident.objects.filter(closed_at__lt=now - INCIDENTS_KEPT, has_news=False).delete()


def _check_late(now: datetime) -> None:
    cutoff = now - GRACE
    unfired = Schedule.objects.unsuspended().filter(next_slot__lt=cutoff)
    unstarted = Run.objects.regular().filter(status__in=ACTIVE, started_at=None, queued_at__lt=cutoff)
    known = find_open(Kind.LATE).values("workflow")
    with lock_alerts():
        over = find_open(Kind.LATE).exclude(workflow__in=unfired.values("workflow"))
        close(over.exclude(workflow__in=unstarted.values("workflow")), "No run is overdue any more.", now)
        for schedule in unfired.exclude(workflow__in=known).select_related("workflow"):
            delay = format_duration(now - (schedule.next_slot or now))
            reason = f"Its slot passed {delay} ago and nothing started: the scheduler was down or behind."
            open_incident(schedule.workflow, Kind.LATE, reason, now)
        runs = list(unstarted.exclude(workflow__in=known).select_related("workflow"))
        attach_waits(Audience.ANYONE, runs)
        for run in runs:
            reason = f"Run {run.pk} has not started {format_duration(now - run.queued_at)} after it was due."
            open_incident(run.workflow, Kind.LATE, _add_wait(reason, run), now, run)


def _add_wait(reason: str, run: Run) -> str:
    return " ".join([reason, *map(str, run.wait_reasons[:1])])


def _check_overruns(now: datetime) -> None:
    with lock_alerts():
        close(find_open(Kind.TOO_LONG).exclude(run__status__in=ACTIVE), "The run has ended.", now)
    running = Run.objects.regular().filter(status__in=ACTIVE, started_at__lt=now - MIN_OVERRUN)
    running = running.exclude(workflow__in=find_open(Kind.TOO_LONG).values("workflow"))
    # In random order, so that every run is reached when there are too many for one time budget.
    shuffled = list(running.select_related("workflow", "tenant").order_by("?"))
    for run, _ in zip(shuffled, time_budget(BUDGET_SECONDS), strict=False):
        with contained(f"time run {run.pk}"):
            if reason := _explain_overrun(run, now):
                attach_waits(Audience.ANYONE, [run])
                with lock_alerts():
                    open_incident(run.workflow, Kind.TOO_LONG, _add_wait(reason, run), now, run)


def _explain_overrun(run: Run, now: datetime) -> str:
    began = run.started_at or now
    history = [one for one in list_successes(run) if one.duration is not None and not one.restarts]
    if len(history) < MIN_TIMED_RUNS:
        return ""
    local = began.astimezone(run.tenant.zone)
    alike = [one for one in history if (one.at.weekday(), one.at.hour) == (local.weekday(), local.hour)]
    longest = max(one.duration or timedelta() for one in history[:TIMED_RUNS] + alike)
    if run.restarts:  # Only its last try is compared.
        began = run.nodes.filter(attempt__gt=1).aggregate(at=Max("queued_at"))["at"] or began
    if now - began <= max(longest * 2, longest + MIN_OVERRUN):
        return ""
    return (
        f"Run {run.pk} has been going for {format_duration(now - (run.timed_from or began))}, "
        f"over twice as long as the longest of its recent runs ({format_duration(longest)})."
    )


def _check_silences(now: datetime) -> None:
    # A schedule has its own alerts for runs that do not start, and a pause is deliberate.
    timed = Schedule.objects.filter(inputs=None)
    scheduled = Q(workflow__in=timed.values("workflow"), is_idle=False) | Q(
        workflow__schedule__is_enabled=False
    )
    due = Watch.objects.filter(look_at__lte=now, workflow__tenant__suspended_at=None)
    with lock_alerts():
        due.filter(scheduled).update(look_at=None)
    due = due.exclude(scheduled).select_related("workflow__tenant").order_by("look_at")
    for _ in time_budget(BUDGET_SECONDS):
        if (watch := due.first()) is None:
            return
        # Another tool's job cannot have an `expect`, so its usual gaps stand in for one.
        job = Freshness.objects.filter(workflow=watch.pk)
        last_run = None if watch.workflow.version_id else job.values_list("last_run", flat=True).first()
        look_at, reason = _check_silence(watch, now)
        if reason and last_run:
            job.filter(last_run=last_run).update(stale_at=now, limit=Limit.SILENCE)
        with lock_alerts():
            # A run that was evaluated meanwhile has ended the silence.
            unchanged = Watch.objects.filter(pk=watch.pk, judged_until=watch.judged_until)
            if unchanged.update(look_at=look_at) and reason:
                open_incident(watch.workflow, Kind.NO_WORK if watch.is_idle else Kind.MISSING, reason, now)


def _check_silence(watch: Watch, now: datetime) -> tuple[datetime | None, str]:
    """Return when to check the workflow again, and the reason for an alert, if any."""
    definition = get_valid_definition(watch.workflow)
    if definition and definition.expect:
        return None, ""  # It has said how long a silence may be, and gets a Stale alert.
    if definition and definition.is_stream:
        return None, ""  # Most of its history is gone, and with it the usual gaps.
    runs = Run.objects.regular().filter(workflow=watch.pk)
    is_manual = runs.values_list("trigger", flat=True).first() == Trigger.BROWSER
    if is_manual and not Schedule.objects.filter(workflow=watch.pk).exists():
        return None, ""  # Manual runs have no regular interval.
    if not watch.is_idle and runs.filter(status__in=ACTIVE).exists():
        return now + MIN_SILENCE, ""
    end_times = list_end_times(watch.pk)
    if (gap := find_longest_gap(end_times)) is None:
        return None, ""
    since = max(end_times[0], watch.workflow.tenant.resumed_at or end_times[0])
    if (limit := since + max(gap * SILENCE_FACTOR, MIN_SILENCE)) > now:
        return limit, ""
    what = "It has found no work" if watch.is_idle else "No run has come"
    silence = format_duration(now - end_times[0])
    return None, f"{what} for {silence}, where its longest recent gap was {format_duration(gap)}."
