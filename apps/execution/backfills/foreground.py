"""Execute a back-fill's days in this process, as `towpath run` executes one run."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from django.conf import settings
from django.db import connection

from apps.core.db.locks import database_now, lock_tenant, retry_on_deadlock
from apps.execution.backfills.advance import advance_backfills
from apps.execution.worker.claims import lease_from
from apps.execution.worker.foreground import POLL_SECONDS, recover_without_server, run_in_foreground
from apps.runs.backfills import Backfill, DayState
from apps.runs.models import Run


def attend(backfill: Backfill, *, on_progress: Callable[[Backfill], None] = lambda backfill: None) -> None:
    """Return once the back-fill has ended. It must have been started or retried with `foreground=True`."""
    working: dict[int, Future[None]] = {}
    passed_at = 0.0
    with ThreadPoolExecutor(backfill.parallel) as pool:
        while backfill.is_active:
            ended = [pk for pk, work in working.items() if work.done()]
            for pk in ended:
                working.pop(pk).result()
            pause = min(settings.TOWPATH_TICK_SECONDS, settings.TOWPATH_LEASE_SECONDS / 4)
            if ended or time.monotonic() - passed_at > pause:
                if not working:
                    recover_without_server()  # It may be waiting for a run whose command was killed.
                for run in _make_pass(backfill):
                    if run.pk not in working:
                        working[run.pk] = pool.submit(_execute, run)
                passed_at = time.monotonic()
            else:
                time.sleep(POLL_SECONDS)
            backfill.refresh_from_db()
            on_progress(backfill)


@retry_on_deadlock
def _make_pass(backfill: Backfill) -> list[Run]:
    """Renew the lease, begin the days that there is room for, and return the runs to execute."""
    attended = Backfill.objects.filter(pk=backfill.pk, attended_until__isnull=False)
    attended.update(attended_until=lease_from(database_now()))
    with lock_tenant(backfill.tenant_id) as now:
        advance_backfills(backfill.workflow_id, now, attending=backfill.pk)
        running = backfill.days.filter(state=DayState.RUNNING).values("run")
        return list(Run.objects.active().filter(pk__in=running, attended_until__isnull=False).reverse())


def _execute(run: Run) -> None:
    try:
        run_in_foreground(run)
    finally:
        connection.close()
