"""Begin one day of a back-fill: skip it, restart its failed run, or start a run. Hold the tenant's lock."""

from dataclasses import dataclass
from datetime import date, datetime

from django.db import transaction
from django.db.models import Exists, OuterRef

from apps.core.errors import Refused
from apps.execution.actions.restart.service import restart_run
from apps.execution.actions.start import LOADING_SCOPES, check_parameters, start_run
from apps.execution.backfills.history import Attempt, find_last_truncate, has_left_work, is_past_retention
from apps.execution.backfills.traits import Traits
from apps.execution.models import SiteState
from apps.execution.orchestration.retry import UNFINISHED
from apps.execution.orchestration.same_work import make_work_key
from apps.nodes.logs import log
from apps.permissions.members import make_trusted_member
from apps.permissions.models import Channel, Member
from apps.runs.backfills import Backfill, BackfillDay, DayState
from apps.runs.models import Run
from apps.runs.status import ENDED_WELL, OUTCOME_UNKNOWN, SUCCEEDED, Status
from apps.workflows.models import Schedule

LOADED_BEFORE = "It was already loaded."
LOADED_MEANWHILE = "Another run loaded it meanwhile."
RAN_EMPTY = "Its run found no rows, but did steps that may not be repeated. To run it again, choose Reload."
LEFT_TO_SCHEDULE = "The workflow has yet to run by itself today."
INSIST = "Look at the target, and if the day is missing, back-fill it with Reload."
PAST_RETENTION = f"Runs this old are not kept, so it may be loaded already. {INSIST}"
RESTORED = f"An earlier back-fill may have loaded it after the backup that was restored. {INSIST}"
PART_DELETED = f"A run that has since been deleted loaded part of it. {INSIST}"
PART_NESTED = "A run that nested this workflow loaded part of it. Restart that run."
PART_STAGED = (
    "Its run loaded part of it, and another run has since replaced the table that it was reading. "
    "Undo that run or remove its rows, and back-fill the day with Reload."
)
UNKNOWN_OUTCOME = "The outcome of a step is unknown. Look at its target, and restart the run yourself."


class Unsafe(Exception):
    """Running the day could load rows twice, so a person must decide."""


@dataclass
class DayStarter:
    """`backfill` may be unsaved, to ask only which days would be skipped."""

    backfill: Backfill
    traits: Traits
    now: datetime

    def __post_init__(self) -> None:
        self.workflow = self.backfill.workflow
        parameters = check_parameters(self.workflow, self.backfill.parameters)
        self.work_key = make_work_key(self.workflow.definition, parameters, "")
        self.reloads = not self.traits.no_reload if self.backfill.reload is None else self.backfill.reload

    def explain_skip(self, day: date, attempts: list[Attempt]) -> str:
        """Return why the day needs no run, or "" if it needs one."""
        for one in sorted(attempts, key=lambda one: one.has_no_rows):
            if one.work_key != self.work_key or not one.finished_at:
                continue
            if one.status in SUCCEEDED and not self.reloads:
                if one.has_no_rows:
                    return RAN_EMPTY
                return LOADED_BEFORE if one.finished_at < self.backfill.queued_at else LOADED_MEANWHILE
            if one.status in ENDED_WELL and one.finished_at >= self.backfill.queued_at:
                return LOADED_MEANWHILE
        return LEFT_TO_SCHEDULE if self.traits.no_reload and self._is_due_later(day) else ""

    def begin(self, day: BackfillDay, attempts: list[Attempt]) -> None:
        """Give the day its next state, unsaved. Raises Refused if the workflow can start no run at all."""
        day.note = self.explain_skip(day.date, attempts)
        if day.note:
            day.state, day.run = DayState.SKIPPED, None
            return
        attempts = [one for one in attempts if one.work_key == self.work_key]
        try:
            day.run, day.state = self._restart(day, attempts) or self._start(day.date), DayState.RUNNING
        except Unsafe as reason:
            day.state, day.note = DayState.FAILED, str(reason)

    @property
    def _system(self) -> Member:
        """The permission was checked when the back-fill was asked for."""
        return make_trusted_member(self.workflow.tenant, Channel.SYSTEM)

    def _is_due_later(self, day: date) -> bool:
        zone = self.workflow.tenant.zone
        if day < self.now.astimezone(zone).date():
            return False
        schedule = Schedule.objects.filter(workflow=self.workflow, is_enabled=True).first()
        if schedule is None or self.work_key:
            return False
        slot = schedule.next_slot
        return not schedule.is_timed or bool(slot and slot.astimezone(zone).date() <= day)

    def _restart(self, day: BackfillDay, attempts: list[Attempt]) -> Run | None:
        """Restart the run that left the day unfinished. Return None if a new run will do."""
        loaded_at = max(
            (one.finished_at for one in attempts if one.status in SUCCEEDED and one.finished_at), default=None
        )
        unfinished = [
            one
            for one in attempts
            if one.status in UNFINISHED
            and not (loaded_at and one.finished_at and one.finished_at < loaded_at)
        ]
        is_careful = bool(self.traits.no_reload and not self.backfill.reload)
        if is_careful:
            self._check_other_runs(day.date, attempts, unfinished)
        if not unfinished:
            return None
        runs = self._list_unfinished_runs(day.date, loaded_at)
        partial = next((run for run in runs if has_left_work(run)), None)
        run = partial or (day.run if day.run in runs else None)
        if run is None:
            return None
        try:
            with transaction.atomic():
                return self._resume(run)
        except Refused as refusal:
            # With Reload, the user has accepted what earlier runs left, but not what this back-fill's did.
            if partial and (is_careful or partial.backfill_id == self.backfill.pk):
                day.run = partial
                raise Unsafe(str(refusal)) from None
            return None

    def _check_other_runs(self, day: date, attempts: list[Attempt], unfinished: list[Attempt]) -> None:
        """Raise Unsafe if a run that cannot be restarted from here has, or may have, loaded the day."""
        if not attempts and is_past_retention(self.workflow, day, self.now):
            raise Unsafe(PAST_RETENTION)
        if not attempts and self._was_open_in_backup(day):
            raise Unsafe(RESTORED)
        if any(one.is_deleted for one in unfinished):
            raise Unsafe(PART_DELETED)
        if any(one.call and has_left_work(one.call.run, one.call) for one in unfinished):
            raise Unsafe(PART_NESTED)

    def _was_open_in_backup(self, day: date) -> bool:
        restores = SiteState.objects.filter(reconciled_at__gt=OuterRef("queued_at"))
        earlier = self.workflow.backfills.filter(Exists(restores))
        return earlier.filter(days__date=day, days__state=DayState.STOPPED).exists()

    def _list_unfinished_runs(self, day: date, since: datetime | None) -> list[Run]:
        runs = self.workflow.runs.whole().filter(
            for_date=day, status__in=UNFINISHED, undone_at=None, pk__gt=find_last_truncate(self.workflow)
        )
        runs = runs.filter(finished_at__gte=since) if since else runs
        return [run for run in runs if (run.work_key or "") == self.work_key]

    def _resume(self, run: Run) -> Run:
        if run.nodes.filter(is_current=True, error_code=OUTCOME_UNKNOWN).exists():
            raise Refused(UNKNOWN_OUTCOME)
        if self.traits.has_staging:
            others = self.workflow.runs.filter(scope__in=LOADING_SCOPES, finished_at__gt=run.queued_at)
            if others.exclude(pk=run.pk).exclude(status__in=[Status.SKIPPED, Status.NO_WORK]).exists():
                raise Refused(PART_STAGED)
        log(run.pk, None, f"{self.backfill}, started by {self.backfill.started_by}, tries this day again.")
        foreground = self.backfill.attended_until is not None
        return restart_run(member=self._system, run=run, newest=True, foreground=foreground)

    def _start(self, day: date) -> Run:
        backfill = self.backfill
        return start_run(
            member=self._system,
            workflow=self.workflow,
            parameters=backfill.parameters,
            foreground=backfill.attended_until is not None,
            backfill=backfill,
            for_date=day,
            trigger=backfill.trigger,
            starter_id=backfill.starter_id,
            started_by=backfill.started_by,
        )
