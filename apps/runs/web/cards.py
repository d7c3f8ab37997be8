"""The workflow cards above the runs table."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from django.db.models import Subquery

from apps.permissions.models import Member
from apps.runs.figures import FIGURE_FIELDS
from apps.runs.latest import find_last_run, find_recent_ids
from apps.runs.models import REGULAR, Run
from apps.runs.status import TROUBLED
from apps.ui.pagination import among
from apps.workflows.models import Workflow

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


def workflow_cards(member: Member) -> list[Card]:
    """Return a card for each visible workflow, in three queries. Only a few fit, so failures come first."""
    workflows = Workflow.objects.restrict(member, "view").filter(archived_at=None)
    last_run = Subquery(find_last_run(member, only=REGULAR).values("pk")[:1])
    rows = list(workflows.values_list("pk", "name", last_run))
    by_workflow: dict[int, list[Run]] = {pk: [] for pk, _, _ in rows}
    visible = Run.objects.restrict(member, "view").history().regular()
    recent = sorted(find_recent_ids(visible, by_workflow, RUNS_ON_A_CARD))
    shown = Run.objects.filter(among([*recent, *(last for _, _, last in rows if last)]))
    runs = shown.only("workflow_id", *FIGURE_FIELDS).in_bulk()
    for run in filter(None, map(runs.get, recent)):
        by_workflow[run.workflow_id].append(run)
    cards = [Card(name, _draw_bars(by_workflow[pk]), runs.get(last)) for pk, name, last in rows]
    return sorted(cards, key=lambda card: not (card.last and card.last.status in TROUBLED))


def _draw_bars(runs: list[Run]) -> list[Bar]:
    times = [run.elapsed for run in runs]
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
