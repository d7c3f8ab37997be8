"""Celery's pool of worker processes. It grows as wake-ups arrive, and an idle worker has none."""

from collections.abc import Callable
from typing import Any

from celery.concurrency import prefork
from celery.worker import autoscale

SPARE_CHECK_SECONDS = 0.2


class Autoscaler(autoscale.Autoscaler):
    def scale_down(self, n: int) -> Any:
        """Wait until no task is left. A process that has just been handed one still looks idle."""
        return None if self.qty else super().scale_down(n)


class Pool(prefork.TaskPool):
    _pool: Any
    _spare_timer: Any = None
    start_spare: Callable[[], None] | None = None

    def register_with_event_loop(self, loop: Any) -> Any:
        """Watch the processes and start spare ones. Celery calls this again whenever the broker comes back.

        Celery stops watching a process that has died, and may remove it from the pool only seconds later.
        Registering in between would end the whole worker, so such a process is watched again.
        """
        for process in self._pool._pool:
            if vars(process).get("_sentinel_poll", 0) is None:
                del process._sentinel_poll
        if self._spare_timer:
            self._spare_timer.cancel()
        if self.start_spare:
            self._spare_timer = loop.call_repeatedly(SPARE_CHECK_SECONDS, self.start_spare)
        return super().register_with_event_loop(loop)
