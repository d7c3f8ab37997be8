"""The tasks that every site has."""

import time

MAX_WAIT_SECONDS = 86_400


def wait(seconds: float | str) -> None:
    """Pause, as when a replica must catch up."""
    if not 0 <= float(seconds) <= MAX_WAIT_SECONDS:
        raise ValueError(f"`seconds` must be from 0 to {MAX_WAIT_SECONDS:,}.")
    print(f"Waiting for {seconds} s.")
    time.sleep(float(seconds))
