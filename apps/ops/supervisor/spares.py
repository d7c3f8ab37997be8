"""Spare processes, which serve the tenants that have nothing running while a worker's pool is busy.

They are forked on demand, so an idle worker has none. They poll the database and stay outside Celery's pool,
where they would use up the wake-ups that another worker with free slots could act on.
"""

import multiprocessing
import signal
import time
from dataclasses import dataclass

from django.db import close_old_connections

from apps.core.db import outages
from apps.engine.programs.reaper import die_with_parent
from apps.execution.worker import queue, shutdown, slots
from apps.ops.supervisor.child import name_process

POLL_SECONDS = 0.25
IDLE_SECONDS = 30  # a spare process ends after this long without a node


@dataclass(frozen=True)
class Spares:
    agent: str
    limit: int

    def start_if_needed(self) -> None:
        """Fork one more if every process has a node. The worker's exit waits for the spare processes."""
        count = len(multiprocessing.active_children())
        if count < self.limit and slots.are_full(spares=count) and not shutdown.is_announced():
            multiprocessing.get_context("fork").Process(target=self._run).start()

    def _run(self) -> None:
        die_with_parent()
        name_process("towpath-spare")
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        # A terminal sends these to every process, but only the worker decides when to stop.
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        idle_since = time.monotonic()
        while time.monotonic() - idle_since < IDLE_SECONDS and not shutdown.is_announced():
            if slots.are_full() and self._run_next_node():
                queue.wake_workers(self.agent)  # The pool may have a free slot for the tenant's next node.
                idle_since = time.monotonic()
            else:
                time.sleep(POLL_SECONDS)

    def _run_next_node(self) -> bool:
        try:
            close_old_connections()
            return slots.run_next_node(self.agent)
        except outages.ERRORS as error:
            outages.note(error)
            return False
