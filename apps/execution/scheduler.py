"""The scheduler, which runs inside Celery beat. It is safe to run several."""

import logging
import time
from collections.abc import Callable
from typing import Any, TypeVar

from celery import beat
from django.conf import settings
from django.db import close_old_connections, connection

from apps.core import broker, periodic
from apps.core.db import outages
from apps.core.db.locks import database_now
from apps.execution.actions.stop import stop_withdrawn_runs
from apps.execution.agents import HEARTBEAT_SECONDS, Reporter, delete_old_heartbeats
from apps.execution.backfills.advance import advance_all_backfills
from apps.execution.models import ProcessHeartbeat
from apps.execution.orchestration.advance import start_forgotten_followers
from apps.execution.orchestration.lock_waiters import wake_forgotten_waiters
from apps.execution.restores import witnesses
from apps.execution.restores.detection import check_for_restore
from apps.execution.triggers.after.start import notice_new_data, recheck_inputs
from apps.execution.triggers.schedule import find_seconds_to_next_slot, fire_schedules
from apps.execution.worker import queue
from apps.execution.worker.foreground import sweep_abandoned_runs
from apps.execution.worker.recovery import sweep_leases, wake_for_unsettled_claims
from apps.execution.worker.rpc import delete_stale_requests
from apps.exports.worker import has_export_work
from apps.nodes.models import Node
from apps.workflows.agents import is_remote

# Nodes that a tenant's cap holds back stay ready, and each wake-up for them costs a worker a query.
MAX_RESENT_WAKEUPS = 8
# While schedules are overdue, the scheduler pauses only long enough to let other writers in.
MIN_PAUSE_SECONDS = 0.1

T = TypeVar("T")

logger = logging.getLogger(__name__)


@periodic.register
def resend_wakeups() -> None:
    """Wake workers for ready nodes, unless wake-ups are still queued: then they are busy or down."""
    ready = Node.objects.filter(ready_at__lte=database_now()).exclude(agent=queue.FOREGROUND).order_by()
    for agent in ready.values_list("agent", flat=True).distinct():
        if is_remote(agent):
            stop_withdrawn_runs(agent)
        elif broker.count_messages(f"work.{agent}") == 0:
            queue.wake_workers(agent, ready.filter(agent=agent)[:MAX_RESENT_WAKEUPS].count())


@periodic.register
def resend_export_wakeup() -> None:
    if has_export_work() and broker.count_messages(queue.EXPORT_QUEUE) == 0:
        queue.wake_for_exports()


def watch_for_restore() -> bool:
    """Check for a restored database, and return True once the database is safe to work on."""
    # Redis may have restarted, or this machine may have no worker.
    if state := check_for_restore():
        witnesses.record_position(state.pk, state.position)
    return True


class Sweeper:
    """Takes back lost work. After a database outage, it first gives live workers time to renew leases."""

    def __init__(self) -> None:
        self.was_cut_off = False
        self._resume_at = 0.0

    def recover_lost_work(self) -> None:
        try:
            connection.ensure_connection()
            if self.was_cut_off:
                self._resume_at = time.monotonic() + settings.TOWPATH_LEASE_SECONDS / 4
                self.was_cut_off = False
            if time.monotonic() >= self._resume_at:
                sweep_abandoned_runs()
                sweep_leases()
        except outages.ERRORS as error:
            self.was_cut_off = outages.is_outage(error)
            raise


SWEEPER = Sweeper()
periodic.register(SWEEPER.recover_lost_work)
periodic.register(wake_for_unsettled_claims)
periodic.register(wake_forgotten_waiters)
periodic.register(start_forgotten_followers)
periodic.register(advance_all_backfills)
periodic.register(delete_stale_requests)
periodic.register(notice_new_data)
periodic.register(recheck_inputs)


def tick(*, only_schedules: bool = False) -> bool:
    """Run every periodic task and fire the due schedules. Return whether more are still due."""
    if not _attempt(watch_for_restore):
        SWEEPER.was_cut_off = True
        return False
    for task in () if only_schedules else periodic.load_tasks():
        _attempt(task)
    return bool(_attempt(fire_schedules))


def _attempt(task: Callable[[], T]) -> T | None:
    try:
        close_old_connections()
        return task()
    except outages.ERRORS as error:
        outages.note(error)
    except Exception:
        # Otherwise an error in one task would end the scheduler.
        logger.exception("The scheduler could not %s", task.__name__.replace("_", " "))
    return None


class Scheduler(beat.Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._reporter = Reporter(ProcessHeartbeat.Kind.SCHEDULER)
        self._report_at = self._tasks_at = 0.0

    def setup_schedule(self) -> None:
        """Add none of Celery's own entries, which only clean up a result backend."""

    def tick(self, *args: Any, **kwargs: Any) -> float:
        if time.monotonic() >= self._report_at:
            self._report_at = time.monotonic() + HEARTBEAT_SECONDS
            _attempt(self._reporter.report)
            _attempt(delete_old_heartbeats)
        has_tasks = time.monotonic() >= self._tasks_at
        is_behind = tick(only_schedules=not has_tasks)
        if has_tasks:
            self._tasks_at = time.monotonic() + settings.TOWPATH_TICK_SECONDS
        # Waking for a slot between two ticks keeps a stream's polls evenly spaced.
        until_slot = 0.0 if is_behind else _attempt(find_seconds_to_next_slot)
        pause = max(self._tasks_at - time.monotonic(), 0.0)
        return pause if until_slot is None else min(pause, max(until_slot, MIN_PAUSE_SECONDS))

    def sign_off(self) -> None:
        _attempt(self._reporter.sign_off)
