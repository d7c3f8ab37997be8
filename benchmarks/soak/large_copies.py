"""Copies from PostgreSQL that fill every buffer, and the ways to break one in mid-read."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psycopg

from apps.runs.status import ACTIVE
from benchmarks.soak.site import Site, query
from benchmarks.soak.traffic import Api
from benchmarks.soak.workflows import ARCHIVE_ROWS

FIND_NODE = (
    "SELECT status, received, claim FROM nodes_node WHERE run_id = %s AND kind = 'copy' AND is_current"
)
FIND_END = f"""
    SELECT n.status, n.error_code, n.losses FROM nodes_node n
    WHERE run_id = %s AND kind = 'copy' AND is_current AND status NOT IN {tuple(map(str, ACTIVE))}
"""
END_SESSIONS = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE pid <> pg_backend_pid() AND "
PATIENCE_SECONDS = 60
# For each way: the workflow, and how its step must end where no other fault interferes.
WAYS = {
    "failed": ("overflow", "failed"),
    "stopped": ("archive", "cancelled"),
    "cut from its source": ("archive", "failed"),
    "cut from its target": ("archive", "failed"),
}


@dataclass
class LargeCopy:
    site: Site
    api: Api
    slug: str
    way: str
    run: int = 0

    def interrupt(self) -> bool:
        """Start the copy, and return whether it was interrupted between its first row and its last."""
        self.run = self.api.start(self.slug, WAYS[self.way][0])
        found = self._wait(FIND_NODE, lambda status, received, _: received or status not in ACTIVE)
        if not found or not 0 < found[1] < ARCHIVE_ROWS:
            return False
        if self.way == "failed":
            return True
        if self.way == "stopped":
            return (
                self.api.call(self.slug, "POST", f"runs/{self.run}/stop/").json().get("status") == "stopping"
            )
        chosen, value = ("application_name = %s", f"towpath {found[2]}")
        if self.way == "cut from its source":
            chosen, value = "state = 'active' AND query LIKE %s", f"COPY%pg_sleep% {self.slug}_archive%"
        with suppress(psycopg.OperationalError):
            return bool(query(self.site.shop_url, END_SESSIONS + chosen, value))
        return False

    def describe_failure(self) -> str | None:
        """Interrupt the copy with no other faults. It must end by itself, not by losing its process."""
        if not self.interrupt():
            return f"A large copy could not be {self.way} in mid-read."
        ended = self._wait(FIND_END, lambda *_: True)
        if not ended or (ended[0], ended[2]) != (WAYS[self.way][1], 0) or "lost" in ended[1]:
            return f"A large copy that was {self.way} ended as {ended or 'nothing: it hangs'}."
        return None

    def _wait(self, sql: str, is_met: Callable[..., object]) -> tuple[Any, ...] | None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            for row in self.site.ask_portal(sql, self.run):
                if is_met(*row):
                    return row
            time.sleep(0.1)
        return None
