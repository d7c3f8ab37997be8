"""Reports a worker's heartbeat from its supervisor.

The worker's own main process forks, and a database connection does not survive that.
"""

import threading
from typing import Self

from django.db import Error, connections

from apps.core.db import outages
from apps.execution.agents import HEARTBEAT_SECONDS, Reporter
from apps.execution.models import ProcessHeartbeat
from apps.ops.supervisor.roles import Role

SIGN_OFF_SECONDS = 2


class WorkerHeartbeat:
    """Reports from a thread, so that a slow database never blocks the supervisor."""

    def __init__(self) -> None:
        self.reporting = threading.Lock()  # held while the thread is connected
        self._worker: Role | None = None
        self._thread: threading.Thread | None = None
        self._ended = threading.Event()
        self._is_clean_exit = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        self._is_clean_exit = error_type is None
        self._ended.set()
        if self._thread:
            self._thread.join(SIGN_OFF_SECONDS)

    def update(self, roles: list[Role]) -> None:
        self._worker = next((role for role in roles if role.agent), None)
        if self._worker and not self._thread:
            self._thread = threading.Thread(target=self._report, args=[self._worker], daemon=True)
            self._thread.start()

    def _report(self, worker: Role) -> None:
        reporter = Reporter(ProcessHeartbeat.Kind.WORKER, agent=worker.agent, concurrency=worker.concurrency)
        while True:
            has_ended = self._ended.is_set()
            self.reporting.acquire()
            try:
                if has_ended and self._is_clean_exit:
                    reporter.sign_off()
                elif self._worker and not has_ended:
                    reporter.report()
            except Error as error:
                outages.note(error)
            finally:
                connections.close_all()
                self.reporting.release()
            if has_ended:
                return
            self._ended.wait(HEARTBEAT_SECONDS)
