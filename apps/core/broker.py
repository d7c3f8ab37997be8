"""Calls to the message broker, with a short timeout and a back-off after a failure."""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

TIMEOUT_SECONDS = 1.0
# After a failure, a process backs off for this many times as long as the failure took. So a broker that hangs
# costs a tenth of the time, and a broker that refuses at once is soon tried again.
BACKOFF_FACTOR = 9
MIN_BACKOFF_SECONDS = 0.5

T = TypeVar("T")
logger = logging.getLogger(__name__)
_local = threading.local()
_retry_at = 0.0
_is_failing = False


def send(task: str, queue: str, agent: str, count: int) -> None:
    """Send wake-ups, or drop them: the scheduler resends. A task outside `execution` needs its full name."""
    name = task if "." in task else f"apps.execution.tasks.{task}"

    def publish(producer: Any) -> None:
        for _ in range(count):
            _load_app().send_task(name, [agent], queue=queue, producer=producer, retry=False)

    _call(publish)


def count_messages(queue: str) -> int | None:
    """Return the number of messages that wait in a queue, or None if the broker does not answer."""
    return _call(lambda producer: int(producer.channel.queue_declare(queue).message_count))


def call_redis(request: Callable[[Any], T]) -> T | None:
    """Make a request with the broker's own Redis client. Return None if Redis does not answer."""
    return _call(lambda producer: request(producer.channel.client))


def _call(request: Callable[[Any], T]) -> T | None:
    global _retry_at, _is_failing
    began = time.monotonic()
    if began < _retry_at:
        return None
    try:
        answer = request(_connect())
    except Exception as error:
        _disconnect()
        now = time.monotonic()
        _retry_at = now + max(MIN_BACKOFF_SECONDS, BACKOFF_FACTOR * min(now - began, TIMEOUT_SECONDS))
        if not _is_failing:
            logger.warning("The broker does not answer, so work waits until it does: %s", error)
        _is_failing = True
        return None
    _is_failing = False
    return answer


def _load_app() -> Any:
    from config.celery import app  # Most commands send nothing, and need not wait for Celery.

    return app


def _connect() -> Any:
    # Each thread has its own connection, and a forked process must not use its parent's.
    if getattr(_local, "pid", None) != os.getpid():
        limits = {
            "socket_timeout": TIMEOUT_SECONDS,
            "socket_connect_timeout": TIMEOUT_SECONDS,
            "max_retries": 0,
        }
        _local.connection = _load_app().connection_for_write(transport_options=limits)
        _local.producer = _local.connection.Producer(_local.connection.default_channel, auto_declare=False)
        _local.pid = os.getpid()
    return _local.producer


def _disconnect() -> None:
    _local.pid = None
    with suppress(Exception):
        _local.connection.collect()
