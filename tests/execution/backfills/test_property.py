"""Whatever happens to back-fills, and in whatever order, no day is loaded twice and none is lost."""

import random
from collections import Counter
from contextlib import suppress

from apps.core.errors import Refused
from apps.execution.actions.delete import delete_run
from apps.execution.actions.stop import stop_run
from apps.execution.backfills.advance import advance_all_backfills
from apps.execution.backfills.service import retry_backfill, stop_backfill
from apps.execution.worker.dispatch import claim_node
from apps.execution.worker.execute import work_on
from apps.runs.backfills import Backfill
from apps.runs.models import Run
from tests.support.backfills import finish, march
from tests.support.running import start

DAYS = range(1, 8)


def test_every_day_lands_once(daily):
    chance, member = random.Random(0), daily.member

    def pick(rows, act):
        return lambda: (found := list(rows.all())) and act(chance.choice(found))

    def work():
        if node := claim_node("default"):
            work_on(node)

    def begin():
        daily.start(*sorted(chance.choices(DAYS, k=2)), parallel=chance.randint(1, 3), stop_on_error=flip())

    def run_by_hand():
        if not Run.objects.filter(for_date=march(day := chance.choice(DAYS))) and day not in daily.loaded:
            start(daily.workflow, for_date=march(day))

    def flip():
        return chance.random() < 0.4

    events = {
        work: 8,
        advance_all_backfills: 3,
        begin: 2,
        run_by_hand: 1,
        lambda: daily.bar(*chance.sample(DAYS, 3)): 2,
        pick(Backfill.objects, lambda one: stop_backfill(member=member, backfill=one)): 1,
        pick(Backfill.objects, lambda one: retry_backfill(member=member, backfill=one, resume=flip())): 2,
        pick(Run.objects.active(), lambda run: stop_run(member=member, run=run)): 1,
        pick(Run.objects.filter(status="success"), lambda run: delete_run(member=member, run=run)): 1,
    }
    for event in chance.choices(list(events), list(events.values()), k=40):
        with suppress(Refused):
            event()
        assert max(Counter(Run.objects.active().values_list("for_date")).values(), default=0) <= 1
        assert len(set(daily.loaded)) == len(daily.loaded)
        for backfill in Backfill.objects.all():
            assert backfill.days.filter(state="running").count() <= backfill.parallel * backfill.is_active

    daily.bar()
    finish()
    daily.fill(1, 7)

    assert sorted(daily.loaded) == list(DAYS)
    assert sorted(daily.warehouse.query("SELECT day FROM noted")) == [(str(march(day)),) for day in DAYS]
