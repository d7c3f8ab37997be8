from types import SimpleNamespace

import pytest

from apps.core import periodic, time_budget
from apps.execution import scheduler


@pytest.mark.parametrize(("seconds", "passes"), [(0, 1), (2.5, 3)])
def test_a_time_budget_allows_at_least_one_pass(monkeypatch, seconds, passes):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(time_budget, "time", clock)

    for _ in time_budget.time_budget(seconds):
        clock.now += 1

    assert clock.now == passes


def test_the_tasks_of_every_app_are_found():
    apps = {task.__module__.split(".")[1] for task in periodic.load_tasks()}

    assert apps >= {"alerts", "execution", "interop", "monitoring", "ops"}


def test_a_task_that_fails_stops_no_other(transactional_db, monkeypatch, caplog):
    calls = []
    monkeypatch.setattr(periodic, "_tasks", [])
    monkeypatch.setattr(periodic, "load_tasks", lambda: periodic._tasks)

    @periodic.register
    def divide_by_zero():
        return 1 / 0

    periodic.register(lambda: calls.append("called"))
    scheduler.tick()

    assert calls == ["called"]
    assert "The scheduler could not divide by zero" in caplog.text
