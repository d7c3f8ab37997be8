"""The thread beside a running step, which renews its lease, saves its progress and cancels it on Stop."""

import os
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from enum import Enum, auto

from django.conf import settings
from django.db import Error, connection, transaction

from apps.core.db import outages
from apps.core.db.locks import (
    Busy,
    lock_run,
)
from apps.engine.definition.durations import to_seconds
from apps.engine.endpoints import Endpoint, scrub
from apps.engine.monitor import Counts, FileEvent, Message, Monitor, drain
from apps.execution.orchestration.advance import error_boundary
from apps.execution.orchestration.run_status import refresh_status
from apps.execution.worker import shutdown
from apps.execution.worker.claims import (
    ClaimLost,
    check_held,
    reload_held,
    renew_lease,
)
from apps.execution.worker.recovery import take_back
from apps.nodes.counts import set_counts
from apps.nodes.logs import make_storable, write_log
from apps.nodes.models import FileOperation, Node
from apps.runs.status import Status

POLL_SECONDS = 0.2  # how soon Stop is noticed
MAX_POLL_SECONDS = 2.0  # the same, when the portal's database is overloaded
BACKOFF_FACTOR = 10
SAVE_SECONDS = 1.0
EVENTS_PER_SAVE = 2_000
PROBE_TIMEOUT = "1h"


class Reason(Enum):
    """Why a step was stopped, other than by a person."""

    TIMEOUT = auto()
    SHUTDOWN = auto()


def choose_pause(query_seconds: float) -> float:
    """Return the seconds until the next heartbeat, which grow with the time that the last one's query took.

    At a fixed rate, hundreds of running steps would leave a slow database no time for claims.
    """
    longest = min(MAX_POLL_SECONDS, settings.TOWPATH_LEASE_SECONDS / 4)
    return max(POLL_SECONDS, min(BACKOFF_FACTOR * query_seconds, longest))


class Heartbeat(threading.Thread):
    def __init__(self, node: Node, *, may_exit: bool = False) -> None:
        super().__init__(name=f"heartbeat-{node.pk}", daemon=True)
        self.node, self.monitor, self.may_exit = node, Monitor(), may_exit
        self.endpoints: Mapping[str, Endpoint] = {}  # whose secrets to keep out of the log
        self.timeout = PROBE_TIMEOUT
        self.reason: Reason | None = None
        self._messages: list[Message] = []
        self._file_events: list[FileEvent] = []
        self._ended = threading.Event()
        self._started_at = self._renewed_at = time.monotonic()
        self._is_save_due = False
        self._saved: tuple[Counts, str] | None = None

    def end(self) -> None:
        self._ended.set()
        self.join()

    def allow(self, timeout: str) -> None:
        """Restart the timer, and stop the step once this timeout has passed."""
        self.timeout, self._started_at = timeout, time.monotonic()

    def describe_timeout(self) -> str:
        return (
            f"The step was stopped after its timeout of {self.timeout}. Raise `timeout` if it needs longer."
        )

    def run(self) -> None:
        stopped_at = None
        if self._ended.wait(POLL_SECONDS):
            return  # Most steps are short, and need no second connection.
        try:
            while not self._ended.is_set():
                asked_at = time.monotonic()
                must_stop = self._beat()
                pause = choose_pause(time.monotonic() - asked_at)
                if must_stop or stopped_at or self._find_reason():
                    stopped_at = stopped_at or time.monotonic()
                    self.monitor.stop()
                    if time.monotonic() - stopped_at > settings.TOWPATH_LEASE_SECONDS / 2:
                        self._give_up()
                        return
                self._save_progress()
                self._ended.wait(pause)
        finally:
            connection.close()

    def _find_reason(self) -> Reason | None:
        if time.monotonic() - self._started_at > to_seconds(self.timeout):
            self.reason = Reason.TIMEOUT
        elif shutdown.is_time_up():
            self.reason = Reason.SHUTDOWN
        return self.reason

    def _give_up(self) -> None:
        """Abandon a step that hangs in a call that cannot be cancelled. Recovery keeps it from committing."""
        with suppress(ClaimLost, Error), lock_run(self.node.tenant_id, self.node.run_id) as now:
            node = reload_held(self.node)
            self.save_events(node)
            with error_boundary(node.run_id, now):
                if self.reason is Reason.TIMEOUT:
                    take_back(node, now, self.describe_timeout(), code="timeout")
                else:
                    take_back(node, now, "The step did not stop when it was told to.")
        if self.may_exit:
            os._exit(1)  # which frees its files and connections; the pool starts another process

    def save_events(self, node: Node, *, limit: int | None = None) -> None:
        """Store the log lines and file operations so far, under the run's lock."""
        self._messages += drain(self.monitor.messages)
        self._file_events += drain(self.monitor.file_events)
        messages, file_events = self._messages[:limit], self._file_events[:limit]

        def forget() -> None:
            del self._messages[: len(messages)], self._file_events[: len(file_events)]

        transaction.on_commit(forget)  # not before, since the transaction may have to be repeated
        write_log(node.run_id, node, [replace(one, text=scrub(one.text, self.endpoints)) for one in messages])
        if not file_events:
            return
        FileOperation.objects.bulk_create(
            FileOperation(run_id=node.run_id, node=node, **asdict(replace(one, path=make_storable(one.path))))
            for one in file_events
        )

    def _beat(self) -> bool:
        """Returns whether the step must stop."""
        try:
            if time.monotonic() - self._renewed_at < min(SAVE_SECONDS, settings.TOWPATH_LEASE_SECONDS / 4):
                return check_held(self.node) != Status.RUNNING
            status = renew_lease(self.node)
            self._renewed_at, self._is_save_due = time.monotonic(), True
            return status != Status.RUNNING
        except ClaimLost:
            return True
        except (Error, MemoryError) as error:
            # The step may go on: should the lease run out meanwhile, recovery decides what happened.
            outages.note(error)
            return False

    def _save_progress(self) -> None:
        """Save counts and log lines. It waits for no lock and writes little, so Stop is never late."""
        if not self._is_save_due:
            return
        monitor = self.monitor
        progress = (monitor.progress, monitor.activity or "")
        has_events = self._messages or self._file_events or monitor.messages or monitor.file_events
        try:
            if has_events or progress != self._saved:
                with lock_run(self.node.tenant_id, self.node.run_id, wait=0):
                    node = reload_held(self.node)
                    set_counts(node, progress[0], activity=progress[1])
                    self.save_events(node, limit=EVENTS_PER_SAVE)
                    # A planner that raced the claim may have left the run as Waiting.
                    if node.run.status == Status.WAITING:
                        refresh_status(node.run)
            self._saved, self._is_save_due = progress, bool(self._messages or self._file_events)
        except (Busy, ClaimLost):
            pass
        except (Error, MemoryError) as error:
            outages.note(error)
