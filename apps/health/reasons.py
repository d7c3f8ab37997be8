"""Sentences that explain a workflow's health. Those on staleness go into alerts, and quote no error."""

from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from django.db.models import (
    BooleanField,
    Case,
    ExpressionWrapper,
    OuterRef,
    Q,
    Subquery,
    TextField,
    Value,
    When,
)

from apps.runs.models import Run
from apps.runs.status import ACTIVE, Status
from apps.workflows.models import LastOutcome, Limit

MAX_ERROR_LENGTH = 300
SUSPENDED = "Its tenant is suspended."
DELETING = "Its tenant is being deleted."
NEVER_RUN = "No run has ended yet that counts towards health. Back-fills and tests do not count."
NO_SUCCESS = "No run has succeeded yet."
NO_RUN_SINCE = "No run has come since."
NO_INPUT = "It is waiting for what its `after` names."
HELD = "Every input has new data, but a load of one is unfinished, or the scheduler is down."
NO_SCHEDULER = "Its slot was not started: the scheduler is down or behind."
INVALID = "Its definition is no longer valid, so no run can start."
CHANGING = "Its health changed a moment ago."
HIDDEN = "The cause is in a run that your role may not see."
# For a role that sees only its own runs, in place of what the last run found.
WITHOUT_RUN = {"ok": "It is neither failing nor stale.", "never_run": NO_SUCCESS}
LAST_RUN: dict[str, str] = {
    "": NEVER_RUN,
    LastOutcome.NEW_DATA: "The last run brought new data.",
    LastOutcome.PAST_DATE: "The last run loaded an earlier date.",
    LastOutcome.SAME_FILE: "The last run loaded the same file again.",
    LastOutcome.SAME_ROWS: "The last run read the same rows again.",
    LastOutcome.NO_ROWS: "The last run loaded no rows.",
    LastOutcome.NO_WORK: "The last run found nothing new to load.",
    LastOutcome.FAILED: "The last run failed.",
    LastOutcome.STOPPED: "The last run was stopped.",
    LastOutcome.REFUSED: "The last slot could not be started.",
    LastOutcome.UNDONE: "The last load was undone.",
    LastOutcome.EMPTIED: "Truncate and Reset emptied a target.",
}


class Facts(NamedTuple):
    """What is read of a workflow that may be stale, in the order of `FACT_FIELDS`."""

    workflow: int
    max_age: str
    fresh_by: str
    data_as_of: datetime | None
    last_run: int | None
    last_outcome: str
    due_slot: datetime | None
    stale_at: datetime | None
    limit: str
    planned_in: str
    time_zone: str
    is_enabled: bool | None  # None without a schedule
    next_slot: datetime | None
    switched_at: datetime | None
    switched_by: str | None
    is_after: bool | None
    refusal: str | None  # why the last run could not be started, or None if that run has been deleted


_REFUSAL = Case(When(status=Status.SKIPPED, then="warning"), default=Value(""), output_field=TextField())
FACT_FIELDS: tuple[Any, ...] = (
    *("workflow", "max_age", "fresh_by", "data_as_of", "last_run", "last_outcome"),
    *("due_slot", "stale_at", "limit", "time_zone", "workflow__tenant__time_zone"),
    *(f"workflow__schedule__{name}" for name in ("is_enabled", "next_slot", "switched_at", "switched_by")),
    ExpressionWrapper(Q(workflow__schedule__rule__has_key="inputs"), BooleanField()),
    Subquery(Run.objects.filter(pk=OuterRef("last_run")).order_by().values_list(_REFUSAL)),
)


def explain_limit(facts: Facts) -> str:
    if facts.limit == Limit.EMPTIED:
        return "Truncate and Reset emptied a target, and no run has loaded it since."
    if facts.limit == Limit.SILENCE:
        return "It has been silent for longer than usual."
    if facts.limit not in (Limit.MAX_AGE, Limit.FRESH_BY):
        return f"No run has ended well since its slot of {format_moment(facts.due_slot, facts.time_zone)}."
    if facts.limit == Limit.MAX_AGE:
        expected = f"at least every {facts.max_age}"
    else:
        expected = f"by {format_moment(facts.stale_at, facts.time_zone)}"
    if facts.data_as_of is None:
        return f"New data was expected {expected}, and it has none."
    return (
        f"New data was expected {expected}, and last came {format_moment(facts.data_as_of, facts.time_zone)}."
    )


def explain_active(run_id: int, status: str, wait: str) -> str:
    if wait.startswith("It is "):
        return f"Run {run_id} {wait.removeprefix('It ')}"
    state = status if status in (Status.QUEUED, Status.WAITING) else "still running"
    return f"Run {run_id} is {state}. {wait}".strip()


def explain_pause(at: datetime | None, by: str | None, time_zone: str) -> str:
    if at is None:
        return "Its schedule has not been switched on."
    return f"Its schedule was switched off by {by} on {format_moment(at, time_zone)}."


def explain_failure(run_id: int, status: str, step: str, error: str) -> str:
    if status in ACTIVE:
        return f"Run {run_id} failed, and is being restarted."
    if status == Status.CANCELLED:
        return f"Run {run_id} failed, and its restart was stopped."
    # Steps further down may be those of a workflow of another type.
    place = f" at the step {step.partition('/')[0][:100]}" if step else ""
    ended = "failed" if status == Status.FAILED else "ended in error"
    line = error.partition("\n")[0]
    cut = f"{line[:MAX_ERROR_LENGTH]}…" if line[MAX_ERROR_LENGTH:] else line
    return f"Run {run_id} {ended}{place}{f': {cut}' if cut else '.'}"


def explain_differences(rows: int, tables: int) -> str:
    differ = "1 row that differs" if rows == 1 else f"{rows:,} rows that differ"
    return f"Verify found {differ} from the source, in {tables:,} table{'s' * (tables != 1)}."


@lru_cache(maxsize=1024)
def format_moment(moment: datetime | None, time_zone: str) -> str:
    assert moment is not None
    local = moment.astimezone(ZoneInfo(time_zone))
    return f"{local.isoformat(' ', 'minutes')[:16]} {local.tzname()}"
