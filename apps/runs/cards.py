"""What the cards above the runs table show."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from apps.permissions.models import Member
from apps.runs.latest import find_recent_ids
from apps.runs.models import Run, Scope
from apps.runs.status import TROUBLED
from apps.ui.paging import among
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

    @property
    def last(self) -> Bar | None:
        return self.bars[-1] if self.bars else None


def workflow_cards(member: Member) -> list[Card]:
    """One for each workflow that the member may see, in three queries. Only a few fit, so failures lead."""
    names = dict(Workflow.objects.restrict(member, "view").filter(archived_at=None).values_list("pk", "name"))
    visible = Run.objects.restrict(member, "view").history().filter(scope=Scope.WORKFLOW)
    recent = Run.objects.filter(among(find_recent_ids(visible, names, RUNS_ON_A_CARD))).order_by("id")
    by_workflow: dict[int, list[Run]] = {pk: [] for pk in names}
    for run in recent.only("workflow_id", "status", "started_at", "duration"):
        by_workflow[run.workflow_id].append(run)
    cards = [Card(names[pk], _draw_bars(runs)) for pk, runs in by_workflow.items()]
    return sorted(cards, key=lambda card: not (card.last and card.last.status in TROUBLED))


def _draw_bars(runs: list[Run]) -> list[Bar]:
    times = [run.elapsed for run in runs]
    longest = max(filter(None, times), default=None)
    return [
        Bar(
            run.pk, run.status, run.started_at, time, round(100 * (time / longest)) if time and longest else 0
        )
        for run, time in zip(runs, times, strict=True)
    ]
