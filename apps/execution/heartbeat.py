"""The thread beside a running step: it renews the lease, saves progress, and passes Stop on."""

import logging
import threading
import time
from collections.abc import Mapping
from dataclasses import asdict, replace

from django.conf import settings
from django.db import Error, connection

from apps.engine.endpoints import Endpoint, scrub
from apps.engine.monitor import Monitor, drain
from apps.execution.claims import ClaimLost, find_held, reload_held
from apps.execution.transitions import lease_from, transition
from apps.nodes.counting import set_counts
from apps.nodes.logs import make_storable, write_log
from apps.nodes.models import FileOperation, Node
from apps.runs.status import Status

POLL_SECONDS = 0.2  # how soon Stop is noticed
SAVE_SECONDS = 1.0

logger = logging.getLogger(__name__)


class Heartbeat(threading.Thread):
    def __init__(self, node: Node, monitor: Monitor) -> None:
        super().__init__(name=f"heartbeat-{node.pk}", daemon=True)
        self.node, self.monitor = node, monitor
        self.endpoints: Mapping[str, Endpoint] = {}  # whose secrets to keep out of the log
        self._ended = threading.Event()
        self._saved_at = time.monotonic()

    def end(self) -> None:
        self._ended.set()
        self.join()

    def run(self) -> None:
        try:
            while not self._ended.wait(POLL_SECONDS):
                if self._beat() or self.monitor.stopped.is_set():
                    self.monitor.stop()
        finally:
            connection.close()

    def save_events(self, node: Node) -> None:
        """Store the log lines and file operations so far. Call it inside a transition."""
        messages = drain(self.monitor.messages)
        write_log(node.run_id, node, [replace(one, text=scrub(one.text, self.endpoints)) for one in messages])
        FileOperation.objects.bulk_create(
            FileOperation(run_id=node.run_id, node=node, **asdict(replace(one, path=make_storable(one.path))))
            for one in drain(self.monitor.file_events)
        )

    def _beat(self) -> bool:
        """True if the step must stop."""
        try:
            if time.monotonic() - self._saved_at >= min(SAVE_SECONDS, settings.TOWPATH_LEASE_SECONDS / 4):
                self._save()
            return not find_held(self.node).filter(status=Status.RUNNING).exists()
        except ClaimLost:
            return True
        except Error as error:
            # The step may go on: should the lease run out meanwhile, settling decides what happened.
            logger.warning("Node %s cannot reach the portal's database: %s", self.node.pk, error)
            connection.close()
            return False

    def _save(self) -> None:
        with transition() as now:
            node = reload_held(self.node)
            find_held(node).update(lease_until=lease_from(now), activity=self.monitor.activity or "")
            set_counts(node, replace(self.monitor.counts))
            self.save_events(node)
        self._saved_at = time.monotonic()
