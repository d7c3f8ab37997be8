"""The workflow cards above the runs table."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from django.core.paginator import Page, Paginator
from django.db.models import Subquery

from apps.core.db.search import match_text
from apps.permissions.models import Member
from apps.runs.figures import FIGURE_FIELDS
from apps.runs.latest import find_last_run, find_recent_ids
from apps.runs.models import REGULAR, Run
from apps.runs.status import Status
from apps.ui.pagination import among
from apps.workflows.models import Workflow

CARDS_ON_A_PAGE = 12
RUNS_ON_A_CARD = 12


@dataclass(frozen=True)
class Bar:
    id: int
    status: str
    started_at: datetime | None
    elapsed: timedelta | None
    percent: int  # of the card's longest run


@dataclass(frozen=True)
class Card:
    name: str
    bars: list[Bar]  # oldest first
    last: Run | None  # the run shown as its Last Status


def find_cards(member: Member, search: str = "", number: str = "") -> "Page[Card]":
    """Return a page of the cards of the visible workflows whose names hold `search`. Failures come first."""
    workflows = Workflow.objects.restrict(member, "view").filter(archived_at=None)
    found = workflows.filter(match_text(["name"], search.strip())).values_list("pk", flat=True)
    runs = Run.objects.restrict(member).regular().order_by().values_list("workflow")
    # The subquery makes the database use the small index of unresolved runs.
    unresolved = runs.filter(pk__in=Run.objects.unresolved().values("pk"))
    failing = {pk for (pk,) in unresolved.union(runs.filter(status=Status.RUNNING_ERROR))}
    ranked = sorted(found, key=lambda pk: pk not in failing)
    page: Page[Any] = Paginator(range(len(ranked)), CARDS_ON_A_PAGE).get_page(number)
    page.object_list = _make_cards(member, [ranked[at] for at in page])
    return page


def _make_cards(member: Member, ids: list[int]) -> list[Card]:
    last_run = Subquery(find_last_run(member, only=REGULAR).values("pk")[:1])
    workflows = Workflow.objects.filter(pk__in=ids)
    rows = sorted(workflows.values_list("pk", "name", last_run), key=lambda row: ids.index(row[0]))
    by_workflow: dict[int, list[Run]] = {pk: [] for pk, _, _ in rows}
    visible = Run.objects.restrict(member, "view").history().regular()
    recent = sorted(find_recent_ids(visible, by_workflow, RUNS_ON_A_CARD))
    shown = Run.objects.filter(among([*recent, *(last for _, _, last in rows if last)]))
    runs = shown.only("workflow_id", *FIGURE_FIELDS).in_bulk()
    for run in filter(None, map(runs.get, recent)):
        by_workflow[run.workflow_id].append(run)
    return [Card(name, _draw_bars(by_workflow[pk]), runs.get(last)) for pk, name, last in rows]


def _draw_bars(runs: list[Run]) -> list[Bar]:
    # An active run's bar would grow with the clock, and the cards would be sent again each second.
    times = [None if run.is_active else run.elapsed for run in runs]
    longest = max(filter(None, times), default=None)
    return [
        Bar(
            run.pk,
            run.display_status,
            run.started_at,
            time,
            round(100 * (time / longest)) if time and longest else 0,
        )
        for run, time in zip(runs, times, strict=True)
    ]
