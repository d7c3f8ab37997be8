"""Execute one run in this process, with the same claims, locks and recovery as a worker."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

from django.conf import settings
from django.db import connection

from apps.core.db.locks import (
    BRIEF_SECONDS,
    Busy,
    database_now,
    lock_run,
)
from apps.engine.connection_pool import ConnectionPool
from apps.execution.actions.stop import request_stop
from apps.execution.agents import find_living
from apps.execution.models import ProcessHeartbeat
from apps.execution.orchestration.advance import start_forgotten_followers
from apps.execution.orchestration.finish import ABANDONED
from apps.execution.orchestration.lock_waiters import wake_forgotten_waiters
from apps.execution.worker import queue
from apps.execution.worker.claims import lease_from
from apps.execution.worker.dispatch import claim_node
from apps.execution.worker.execute import work_on
from apps.execution.worker.recovery import recover_lost_nodes, sweep_leases
from apps.execution.worker.slot_checks import SlotChecks
from apps.runs.models import Run
from apps.runs.status import Status
from apps.workflows.models import DEFAULT_AGENT

POLL_SECONDS = 0.1


def run_in_foreground(run: Run, *, on_progress: Callable[[Run], None] = lambda run: None) -> Run:
    """Return once the run has ended. It must have been started with `foreground=True`.

    Steps run on a second thread, so that this one stays free for `on_progress` and for signals.
    """
    abandoned = threading.Event()
    renewed_at, slots = time.monotonic(), SlotChecks(run)
    with ThreadPoolExecutor(1) as pool:
        work = pool.submit(_work_until_ended, run, abandoned, slots)
        try:
            while not wait([work], POLL_SECONDS).done:
                if time.monotonic() - renewed_at > settings.TOWPATH_LEASE_SECONDS / 4:
                    attended = Run.objects.filter(pk=run.pk, attended_until__isnull=False)
                    attended.update(attended_until=lease_from(database_now()))
                    renewed_at = time.monotonic()
                slots.keep_up()
                on_progress(Run.objects.get(pk=run.pk))
        except BaseException:
            abandoned.set()
            _abandon(run)
            raise
        work.result()
    run.refresh_from_db()
    on_progress(run)
    slots.end()
    return run


def sweep_abandoned_runs() -> None:
    """End the foreground runs whose command has died. Nobody would expect a worker to take them up later."""
    for run in list(Run.objects.filter(attended_until__lt=database_now())):
        with suppress(Busy):
            _abandon(run, wait=BRIEF_SECONDS)


def _abandon(abandoned: Run, *, wait: float | None = None) -> None:
    with lock_run(abandoned.tenant_id, abandoned.pk, wait=wait) as now:
        if run := Run.objects.filter(pk=abandoned.pk, attended_until__isnull=False).first():
            run.attended_until, run.error_code = None, ABANDONED
            run.error = "The `towpath run` command that was carrying out this run ended before it did."
            run.save(update_fields=["attended_until", "error_code", "error"])
            request_stop(run, now, run.error)


def _work_until_ended(run: Run, abandoned: threading.Event, slots: SlotChecks) -> None:
    pool = ConnectionPool()
    try:
        recover_without_server()
        slots.begin()
        while not abandoned.is_set():
            if node := claim_node(queue.FOREGROUND, run=run):
                work_on(node, pool=pool)
            elif Run.objects.get(pk=run.pk).is_active:
                pool.close()
                if run.follows_id:
                    _stop_stranded_poll(run)
                recover_without_server()
                abandoned.wait(POLL_SECONDS)
            else:
                return
    finally:
        pool.close()
        connection.close()


def _stop_stranded_poll(run: Run) -> None:
    """Stop the poll that the run waits for if it has no worker, as when the server was shut down."""
    ahead = Run.objects.active().filter(followers=run, is_poll=True, attended_until=None)
    workers = find_living(ProcessHeartbeat.Kind.WORKER)
    stranded = ahead.exclude(status=Status.STOPPING).exclude(agent__in=workers.values("agent"))
    if poll := stranded.first():
        with lock_run(poll.tenant_id, poll.pk) as now:
            if poll := stranded.first():
                request_stop(poll, now, f"Its agent has no worker, and run {run.pk} was waiting for it.")


def recover_without_server() -> None:
    # There may be no server, and then nobody else would free the locks of a command that was killed.
    sweep_abandoned_runs()
    sweep_leases()
    wake_forgotten_waiters()
    start_forgotten_followers()
    recover_lost_nodes(DEFAULT_AGENT)
