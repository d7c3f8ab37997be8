"""Checks the replication slots of a run that a command carries out, since the site may have no scheduler."""

import time

from apps.cdc import guard
from apps.cdc.models import Subscription
from apps.cdc.services import release_unneeded
from apps.runs.models import Run, Scope
from apps.workflows.nested import list_nested


class SlotChecks:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._next_at = time.monotonic() + guard.INTERVAL.total_seconds()
        # A reset drops the slots itself, and a test run changes nothing.
        is_checked = run.scope not in (Scope.RESET, Scope.TEST)
        workflows = [run.workflow, *list_nested(run.workflow)] if is_checked else []
        self._own = Subscription.objects.filter(workflow__in=workflows)

    def begin(self) -> None:
        guard.check_now(self._own)

    def keep_up(self) -> None:
        """Call this often during the run, whose first load may outlast the limit."""
        if time.monotonic() >= self._next_at:
            self._next_at = time.monotonic() + guard.INTERVAL.total_seconds() / 6
            guard.start_checks(self._own)

    def end(self) -> None:
        """Drop the slots that the run has found needless, or has made although its workflow was archived."""
        if self._own.exists():
            release_unneeded([self.run.tenant_id])
