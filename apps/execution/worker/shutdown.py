"""The shutdown deadline that a worker shares with its processes."""

from django.conf import settings

from apps.engine.worker.deadline import Deadline

_deadline = Deadline()


def share() -> None:
    """Give this worker a deadline of its own. Call it before the worker forks its processes."""
    global _deadline
    _deadline = Deadline()


def announce() -> None:
    _deadline.set(settings.TOWPATH_SHUTDOWN_SECONDS)


def is_announced() -> bool:
    return _deadline.is_set()


def is_time_up() -> bool:
    return _deadline.has_passed()
