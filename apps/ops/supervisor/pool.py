"""Celery's pool of worker processes. It grows as wake-ups arrive, and an idle worker has none."""

import logging
from collections.abc import Callable
from typing import Any

import billiard
from celery.concurrency import asynpool, prefork
from celery.worker import autoscale

SPARE_CHECK_SECONDS = 0.2

logger = logging.getLogger(__name__)


class Autoscaler(autoscale.Autoscaler):
    def scale_down(self, n: int) -> Any:
        """Wait until no task is left. A process that has just been handed one still looks idle."""
        return None if self.qty else super().scale_down(n)


class Processes(asynpool.AsynPool):
    _pool: Any

    def _create_worker_process(self, i: int) -> None:
        """Leave a failed fork to Celery's next round. The error would strand the task that asked for it."""
        try:
            super()._create_worker_process(i)  # type: ignore[misc]
        except OSError as error:
            logger.warning("The worker could not start a process, so work waits until it can: %s", error)
            if self._pool and self._pool[-1].pid is None:
                self._process_cleanup_queues(self._pool.pop())  # type: ignore[attr-defined]

    def _event_process_exit(self, hub: Any, proc: Any) -> None:
        """The system reports an end a moment before it can be waited for, and Celery would not wait.

        Until its next round, seconds later, a task that was handed to the process would lie unread, and a
        broker that came back would end the whole worker.
        """
        proc.join(timeout=0.001)  # The timeout applies only until the end is reported.
        if not proc.is_alive():  # The event may be that of an earlier process with the same descriptor.
            super()._event_process_exit(hub, proc)  # type: ignore[misc]


class Pool(prefork.TaskPool):
    Pool = Processes
    _spare_timer: Any = None
    start_spare: Callable[[], None] | None = None

    def on_start(self) -> None:
        # Each fork takes such a counter, and the first needs a temporary file. Later, the disk may be full.
        billiard.Value("i")
        super().on_start()

    def register_with_event_loop(self, loop: Any) -> Any:
        """Start spare processes when needed. Celery calls this again whenever the broker comes back."""
        if self._spare_timer:
            self._spare_timer.cancel()
        if self.start_spare:
            self._spare_timer = loop.call_repeatedly(SPARE_CHECK_SECONDS, self.start_spare)
        return super().register_with_event_loop(loop)
