import time


def wait_for(condition, timeout=30, what=None):
    """Call `condition` until it gives something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Waited {timeout} s for {what or condition}; it last gave {result!r}.")
        time.sleep(0.02)
    return result
