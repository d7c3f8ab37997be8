"""The thread beside a running step: it renews the lease, saves progress, and passes Stop on."""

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
from apps.engine.definition.flow import to_seconds
from apps.engine.endpoints import Endpoint, scrub
from apps.engine.monitor import FileEvent, Message, Monitor, drain
from apps.execution.orchestration.advance import error_boundary
from apps.execution.transitions import lease_from, transition
from apps.execution.worker import shutdown
from apps.execution.worker.claims import ClaimLost, check_held, find_held, reload_held
from apps.execution.worker.recovery import take_back
from apps.nodes.counts import set_counts
from apps.nodes.logs import make_storable, write_log
from apps.nodes.models import FileOperation, Node
from apps.runs.status import Status

POLL_SECONDS = 0.2  # how soon Stop is noticed
SAVE_SECONDS = 1.0
PROBE_TIMEOUT = "1h"


class Reason(Enum):
    """Why a step was stopped, other than by a person."""

    TIMEOUT = auto()
    SHUTDOWN = auto()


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
        self._started_at = self._saved_at = time.monotonic()

    def end(self) -> None:
        self._ended.set()
        self.join()

    def allow(self, timeout: str) -> None:
        """Stop whatever is done from now on, once that has taken so long."""
        self.timeout, self._started_at = timeout, time.monotonic()

    def describe_timeout(self) -> str:
        return (
            f"The step was stopped after its timeout of {self.timeout}. Raise `timeout` if it needs longer."
        )

    def run(self) -> None:
        stopped_at = None
        try:
            while not self._ended.wait(POLL_SECONDS):
                if self._beat() or stopped_at or self._find_reason():
                    stopped_at = stopped_at or time.monotonic()
                    self.monitor.stop()
                    if time.monotonic() - stopped_at > settings.TOWPATH_LEASE_SECONDS / 2:
                        self._give_up()
                        return
        finally:
            connection.close()

    def _find_reason(self) -> Reason | None:
        if time.monotonic() - self._started_at > to_seconds(self.timeout):
            self.reason = Reason.TIMEOUT
        elif shutdown.is_time_up():
            self.reason = Reason.SHUTDOWN
        return self.reason

    def _give_up(self) -> None:
        """The step hangs in a call that cannot be cancelled. Settling makes sure that it never commits."""
        with suppress(ClaimLost, Error), transition() as now:
            node = reload_held(self.node)
            self.save_events(node)
            with error_boundary(node.run_id, now):
                if self.reason is Reason.TIMEOUT:
                    take_back(node, now, self.describe_timeout(), code="timeout")
                else:
                    take_back(node, now, "The step did not stop when it was told to.")
        if self.may_exit:
            os._exit(1)  # which frees its files and connections; the pool starts another process

    def save_events(self, node: Node) -> None:
        """Store the log lines and file operations so far. Call it inside a transition."""
        messages, file_events = self._messages, self._file_events
        messages += drain(self.monitor.messages)
        file_events += drain(self.monitor.file_events)
        # They are kept until then, since the transition may have to be repeated.
        transaction.on_commit(messages.clear)
        transaction.on_commit(file_events.clear)
        write_log(node.run_id, node, [replace(one, text=scrub(one.text, self.endpoints)) for one in messages])
        FileOperation.objects.bulk_create(
            FileOperation(run_id=node.run_id, node=node, **asdict(replace(one, path=make_storable(one.path))))
            for one in file_events
        )

    def _beat(self) -> bool:
        """True if the step must stop."""
        try:
            if time.monotonic() - self._saved_at >= min(SAVE_SECONDS, settings.TOWPATH_LEASE_SECONDS / 4):
                self._save()
            return check_held(self.node) != Status.RUNNING
        except ClaimLost:
            return True
        except (Error, MemoryError) as error:
            # The step may go on: should the lease run out meanwhile, settling decides what happened.
            outages.note(error)
            return False

    def _save(self) -> None:
        with transition() as now:
            node = reload_held(self.node)
            find_held(node).update(lease_until=lease_from(now), activity=self.monitor.activity or "")
            set_counts(node, replace(self.monitor.counts))
            self.save_events(node)
        self._saved_at = time.monotonic()
