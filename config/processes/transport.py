"""The embedded broker as a worker reads it: from Celery's event loop.

Without that loop, Celery's pool processes share one lock, which an idle one holds. If it is killed then, its
replacement never gets a task.
"""

from contextlib import suppress
from queue import Empty
from typing import Any

from config import broker


class Transport(broker.Transport):
    implements = broker.Transport.implements.extend(asynchronous=True)

    def register_with_event_loop(self, connection: Any, loop: Any) -> None:
        loop.call_repeatedly(broker.POLL_SECONDS, self._deliver_waiting)

    def _deliver_waiting(self) -> None:
        for channel in self.channels or ():
            # This ends when the queue is empty, or the worker holds as many messages as it may.
            with suppress(Empty):
                while True:
                    channel.drain_events()
