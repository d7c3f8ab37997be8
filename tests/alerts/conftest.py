import pytest

from apps.alerts import periodic
from apps.alerts.models import Round, Unjudged
from apps.execution.models import RunChange
from tests.support.pages import add_run


@pytest.fixture(autouse=True)
def hints(monkeypatch):
    """What the clock would send to the broker, where it would be left for another test's worker."""
    sent = []
    monkeypatch.setattr(periodic.broker, "count_messages", lambda queue: 0)
    monkeypatch.setattr(periodic.broker, "send", lambda task, queue, *rest: sent.append((task, queue)))
    return sent


def tick():
    Round.objects.filter(name="sweep").delete()
    periodic.watch_for_alerts()
    while Unjudged.objects.exists():
        periodic.watch_for_alerts()


def end(workflow, status="success", **values):
    run = add_run(workflow, status, **values)
    RunChange.objects.create(run_id=run.pk)
    tick()
    return run
