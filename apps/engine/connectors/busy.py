"""Waits for a server that has too many connections."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from apps.engine.endpoints import Endpoint
from apps.engine.errors import StepError
from apps.engine.monitor import Monitor

T = TypeVar("T")
CODE = "too_many_connections"
WAIT_SECONDS = 60
FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 0.25, 4


def refuse_busy(endpoint: Endpoint, cause: str) -> StepError:
    """Return the error for a full server. `cause` is the server's own message, with no secret in it."""
    message = (
        f"The server of connection {endpoint.name} has too many connections: {cause.rstrip('.')}. "
        "Raise its connection limit or the user's, or run fewer steps at once. "
        "A copy needs one connection for its source and one for its target."
    )
    return StepError(CODE, message, transient=True)


def retry_while_busy(monitor: Monitor, connect: Callable[[], T]) -> T:
    """Call `connect` again for as long as it raises `refuse_busy`, up to a minute. Stop ends the wait."""
    deadline, pause = time.monotonic() + WAIT_SECONDS, FIRST_PAUSE_SECONDS
    while True:
        try:
            return connect()
        except StepError as error:
            # Under a time limit, waiting would end as "no answer" and hide the cause.
            if error.code != CODE or monitor.has_time_limit or time.monotonic() >= deadline:
                raise
            if pause == FIRST_PAUSE_SECONDS:
                monitor.log(f"Waiting up to {WAIT_SECONDS} seconds for a free connection. {error.message}")
        # Steps that were refused together should not all come back together.
        monitor.stopped.wait(pause * random.uniform(0.5, 1))
        monitor.check()
        pause = min(2 * pause, MAX_PAUSE_SECONDS)
