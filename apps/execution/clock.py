"""The clock, which runs inside Celery beat. Two clocks are harmless."""

import logging
from typing import Any

from celery.beat import Scheduler
from django.conf import settings
from django.db import close_old_connections

from apps.execution import hints
from apps.execution.errands import sweep_errands
from apps.execution.foreground import sweep_abandoned_runs
from apps.execution.settling import sweep_leases
from apps.execution.transitions import read_clock
from apps.nodes.models import Node

logger = logging.getLogger(__name__)


def resend_hints() -> None:
    ready = Node.objects.filter(ready_at__lte=read_clock()).order_by()
    for agent in ready.values_list("agent", flat=True).distinct():
        hints.hint_work(agent)


DUTIES = (sweep_abandoned_runs, sweep_leases, resend_hints, sweep_errands)


def tick() -> None:
    for duty in DUTIES:
        try:
            close_old_connections()
            duty()
        except Exception:
            # Otherwise a restart of the database would end the clock.
            logger.exception("The clock could not %s", duty.__name__.replace("_", " "))


class Clock(Scheduler):
    def setup_schedule(self) -> None:
        """Celery's own entries only tidy a result backend, and there is none."""

    def tick(self, *args: Any, **kwargs: Any) -> float:
        tick()
        return float(settings.TOWPATH_TICK_SECONDS)
