"""Celery's pool of worker processes."""

from typing import Any

from celery.concurrency import prefork


class Pool(prefork.TaskPool):
    _pool: Any

    def register_with_event_loop(self, loop: Any) -> Any:
        """It is called again whenever the broker comes back.

        Celery stops watching a process that has died, and may remove it from the pool only seconds later.
        Registering in between would end the whole worker, so such a process is watched afresh.
        """
        for process in self._pool._pool:
            if vars(process).get("_sentinel_poll", 0) is None:
                del process._sentinel_poll
        return super().register_with_event_loop(loop)
