"""The alerts' periodic task. When idle it makes the same few queries, however many schedules there are."""

from datetime import datetime, timedelta

from django.conf import settings

from apps.alerts.agents import check_agents
from apps.alerts.backfills import check_backfills
from apps.alerts.delivery import find_due
from apps.alerts.ended_runs import evaluate_ended_runs, revisit_quiet_streams
from apps.alerts.models import Round
from apps.alerts.overdue import check_overdue, delete_expired
from apps.alerts.routes import route_incidents
from apps.alerts.slots import check_slots
from apps.alerts.stale import check_stale
from apps.core import broker, periodic
from apps.core.db.locks import database_now
from apps.workflows.models import DEFAULT_AGENT

OVERDUE_INTERVAL = timedelta(seconds=30)
CLEANUP_INTERVAL = timedelta(hours=1)
HEARTBEAT_INTERVAL = timedelta(minutes=1)
# No load runs on this queue's processes.
QUEUE = f"settle.{DEFAULT_AGENT}"


@periodic.register
def watch_for_alerts() -> None:
    now = database_now()
    has_evaluated = evaluate_ended_runs()
    if has_checked := _claim_if_due("sweep", OVERDUE_INTERVAL, now):
        revisit_quiet_streams()
        check_overdue(now)
        check_stale(now)
        check_slots(now)
        check_backfills(now)
        check_agents(now)
        if _claim_if_due("tidy", CLEANUP_INTERVAL, now):
            delete_expired(now)
    if has_evaluated or has_checked:
        route_incidents(now)
    if find_due(now).exists():
        _wake_worker("send_alerts", max_waiting=0)
    if settings.TOWPATH_HEARTBEAT_URL and _claim_if_due("heartbeat", HEARTBEAT_INTERVAL, now):
        _wake_worker("send_heartbeat", max_waiting=10)


def _wake_worker(task: str, *, max_waiting: int) -> None:
    if (waiting := broker.count_messages(QUEUE)) is not None and waiting <= max_waiting:
        broker.send(f"apps.alerts.tasks.{task}", QUEUE, DEFAULT_AGENT, 1)


def _claim_if_due(name: str, interval: timedelta, now: datetime) -> bool:
    due_at = Round.objects.get_or_create(name=name, defaults={"due_at": now})[0].due_at
    return due_at <= now and bool(
        Round.objects.filter(name=name, due_at=due_at).update(due_at=now + interval)
    )
