import time
from collections.abc import Iterator
from itertools import chain


def time_budget(seconds: float) -> Iterator[bool]:
    """Yield once, then again until `seconds` have passed, so that a backlog cannot hold up other work."""
    deadline = time.monotonic() + seconds
    return chain([True], iter(lambda: time.monotonic() < deadline, False))
