import pytest

from apps.alerts import periodic
from apps.alerts.models import Round
from apps.execution.models import Consumer
from apps.execution.outbox import find_pending, publish_end
from tests.support.pages import add_run


@pytest.fixture(autouse=True)
def wakeups(monkeypatch):
    """Capture the scheduler's wake-ups, which another test's worker would otherwise receive."""
    sent = []
    monkeypatch.setattr(periodic.broker, "count_messages", lambda queue: 0)
    monkeypatch.setattr(periodic.broker, "send", lambda task, queue, *rest: sent.append((task, queue)))
    return sent


def tick():
    Round.objects.filter(name="sweep").delete()
    periodic.watch_for_alerts()
    while find_pending(Consumer.ALERTS).exists():
        periodic.watch_for_alerts()


def end(workflow, status="success", **values):
    run = add_run(workflow, status, **values)
    publish_end(run.pk, run.status)
    tick()
    return run
