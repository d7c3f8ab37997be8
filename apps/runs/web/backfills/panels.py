"""A workflow's calendar and a back-fill's progress, which both draw days as months."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import groupby
from typing import Any
from urllib.parse import urlencode

from django.urls import reverse
from django.utils import timezone

from apps.execution.backfills.calendar import EARLIEST_DAY, read_calendar
from apps.execution.backfills.days import RAN_EMPTY
from apps.execution.backfills.progress import (
    Day,
    DayStatus,
    explain_wait,
    find_backfills,
    list_days,
    read_progress,
)
from apps.permissions.actions import Action
from apps.portal.web import watches as watch
from apps.runs.backfills import Backfill
from apps.runs.status import ACTIVE
from apps.ui.grid import BUSY_BACKSTOP_SECONDS
from apps.ui.panels import BUSY_REFRESH_SECONDS, IDLE_REFRESH_SECONDS, Panel
from apps.ui.requests import TenantRequest
from apps.workflows.models import Workflow

MONTHS_SHOWN = 3
BACKFILLS_SHOWN = 5
PROBLEMS_SHOWN = 50
MAX_DAYS_REFRESHED_OFTEN = 400
# Each status has an icon of its own, so that colour is never the only sign.
LOOKS = {
    DayStatus.LOADED: ("good", "check"),
    DayStatus.WARNING: ("warning", "warning"),
    DayStatus.NO_ROWS: ("muted", "do_not_disturb_on"),
    DayStatus.FAILED: ("bad", "close"),
    DayStatus.RUNNING: ("busy", "progress_activity"),
    DayStatus.STOPPED: ("muted", "block"),
    DayStatus.PENDING: ("muted", "schedule"),
    DayStatus.SKIPPED: ("muted", "skip_next"),
    DayStatus.UNDONE: ("warning", "undo"),
    DayStatus.MISSING: ("warning", "priority_high"),
    DayStatus.UNKNOWN: ("muted", "question_mark"),
}


@dataclass(frozen=True)
class Cell:
    date: date
    status: DayStatus = DayStatus.NOT_DUE
    note: str = ""
    url: str = ""

    @property
    def look(self) -> tuple[str, str] | None:
        return LOOKS.get(self.status)


def draw_months(days: list[Day], *, missing_url: str = "") -> dict[str, Any]:
    """Return the context of runs/backfills/months.html. A missing day links to `missing_url`."""
    runs_url, cells = reverse("tenant:runs"), {}
    for day in days:
        url = f"{runs_url}{day.run_id}/" if day.run_id else ""
        if missing_url and day.status == DayStatus.MISSING:
            url = f"{missing_url}?first_day={day.date}&last_day={day.date}"
        cells[day.date] = Cell(day.date, day.status, day.note, url)
    months = []
    for first, _ in groupby(days, lambda day: day.date.replace(day=1)):
        dates = (first + timedelta(number) for number in range((_add_months(first, 1) - first).days))
        months.append((first, [cells.get(one) or Cell(one) for one in dates]))
    counts = Counter(day.status for day in days)
    legend = [(status.label, *look, counts[status]) for status, look in LOOKS.items() if counts[status]]
    return {"months": months, "legend": legend}


def _add_months(first: date, count: int) -> date:
    year, month = divmod(first.year * 12 + first.month - 1 + count, 12)
    return date(year, month + 1, 1)


def _list_dates(days: Iterable[Day], *statuses: DayStatus) -> list[date]:
    return [day.date for day in days if day.status in statuses]


class WorkflowCalendar(Panel):
    request: TenantRequest
    id = "calendar"
    title = "Calendar"
    template_name = "runs/backfills/calendar.html"
    watches = (*watch.RUNS, watch.backfills)

    def __init__(self, request: TenantRequest, workflow: Workflow) -> None:
        super().__init__(request)
        self.workflow = workflow

    def get_context(self) -> dict[str, Any]:
        member, workflow = self.request.member, self.workflow
        month = this_month = timezone.localdate(timezone=member.tenant.zone).replace(day=1)
        earliest = _add_months(EARLIEST_DAY, MONTHS_SHOWN - 1)
        with suppress(ValueError):
            month = min(max(date.fromisoformat(f"{self.get_parameter('month')}-01"), earliest), this_month)
        first, last = _add_months(month, 1 - MONTHS_SHOWN), _add_months(month, 1) - timedelta(1)
        days = read_calendar(member, workflow, first, last)
        refusal = member.explain_denial(Action.RUN, workflow.type_id)
        refusal = "This workflow is archived." if workflow.archived_at else refusal
        start_url = reverse("tenant:start_backfill", args=[workflow.name])
        gaps = _list_dates(days, DayStatus.MISSING, DayStatus.FAILED, DayStatus.STOPPED)
        gaps_query = gaps and urlencode({"first_day": gaps[0], "last_day": gaps[-1], "reload": "no"})
        backfills = read_progress(find_backfills(member).filter(workflow=workflow)[:BACKFILLS_SHOWN])
        is_busy = any(one.status in ACTIVE for one in backfills) or _list_dates(days, DayStatus.RUNNING)
        return {
            **draw_months(days, missing_url="" if refusal else start_url),
            "earlier_url": self.url_with(month=f"{_add_months(month, -MONTHS_SHOWN):%Y-%m}"),
            "later_url": month < this_month
            and self.url_with(month=f"{_add_months(month, MONTHS_SHOWN):%Y-%m}"),
            "start_url": start_url,
            "gaps_url": gaps_query and f"{start_url}?{gaps_query}",
            "refusal": refusal,
            "backfills": backfills,
            "refresh_seconds": IDLE_REFRESH_SECONDS * (1 if is_busy else 6),
        }


class BackfillProgress(Panel):
    request: TenantRequest
    id = "progress"
    title = "Progress"
    template_name = "runs/backfills/progress.html"
    watches = WorkflowCalendar.watches

    def __init__(self, request: TenantRequest, backfill: Backfill) -> None:
        super().__init__(request, whole_page=True)
        self.backfill = backfill
        if backfill.is_active:  # What its days wait for can depend on the clock, and on other tenants.
            self.max_age_seconds = BUSY_BACKSTOP_SECONDS

    def get_context(self) -> dict[str, Any]:
        member, backfill = self.request.member, self.backfill
        [progress], days = read_progress([backfill]), list_days(member, backfill)
        problems = [day for day in days if day.status == DayStatus.FAILED]
        problems += [
            day
            for day in days
            if day.status == DayStatus.WARNING
            or day.note == RAN_EMPTY
            or (day.status == DayStatus.NO_ROWS and day.note)
        ]
        is_stopping = backfill.is_active and bool(backfill.stopped_at)
        buttons = [
            (label, icon, reverse(page, args=[backfill.pk]), member.explain_denial(action, backfill.type_id))
            for label, icon, page, action, applies in (
                (
                    "Retry failed days",
                    "replay",
                    "tenant:retry_backfill",
                    Action.RUN,
                    progress.counts[DayStatus.FAILED],
                ),
                (
                    "Resume",
                    "play_arrow",
                    "tenant:resume_backfill",
                    Action.RUN,
                    progress.counts[DayStatus.STOPPED],
                ),
                ("Stop", "stop", "tenant:stop_backfill", Action.STOP, backfill.is_active),
            )
            if applies and (action == Action.STOP or not is_stopping)
        ]
        is_busy = progress.status in ACTIVE and len(days) <= MAX_DAYS_REFRESHED_OFTEN
        return {
            **draw_months(days),
            "backfill": backfill,
            "progress": progress,
            "parameters": list(backfill.parameters.items()),
            "wait": explain_wait(member, backfill),
            "problems": problems[:PROBLEMS_SHOWN],
            "more_problems": len(problems[PROBLEMS_SHOWN:]),
            "buttons": buttons,
            "refresh_seconds": BUSY_REFRESH_SECONDS if is_busy else IDLE_REFRESH_SECONDS,
        }
