"""The clock's duty. With nothing to do it costs the same few queries, however many schedules there are."""

from datetime import datetime, timedelta

from django.conf import settings

from apps.alerts.delivery import find_due
from apps.alerts.ended_runs import judge_ended_runs
from apps.alerts.models import Round
from apps.alerts.overdue import sweep, tidy
from apps.alerts.routes import route_news
from apps.core import broker
from apps.core.db.locks import (
    database_now,
)
from apps.workflows.models import DEFAULT_AGENT

SWEEP_EVERY = timedelta(seconds=30)
TIDY_EVERY = timedelta(hours=1)
HEARTBEAT_EVERY = timedelta(minutes=1)
# No load runs on this queue's processes.
QUEUE = f"settle.{DEFAULT_AGENT}"


def watch_for_alerts() -> None:
    now = database_now()
    has_judged = judge_ended_runs()
    if has_swept := _take_round("sweep", SWEEP_EVERY, now):
        sweep(now)
        if _take_round("tidy", TIDY_EVERY, now):
            tidy(now)
    if has_judged or has_swept:
        route_news(now)
    if find_due(now).exists():
        _hint("send_alerts", most_waiting=0)
    if settings.TOWPATH_HEARTBEAT_URL and _take_round("heartbeat", HEARTBEAT_EVERY, now):
        _hint("send_heartbeat", most_waiting=10)


def _hint(task: str, *, most_waiting: int) -> None:
    if (waiting := broker.count_messages(QUEUE)) is not None and waiting <= most_waiting:
        broker.send(f"apps.alerts.tasks.{task}", QUEUE, DEFAULT_AGENT, 1)


def _take_round(name: str, interval: timedelta, now: datetime) -> bool:
    due_at = Round.objects.get_or_create(name=name, defaults={"due_at": now})[0].due_at
    return due_at <= now and bool(
        Round.objects.filter(name=name, due_at=due_at).update(due_at=now + interval)
    )
