"""Logs a program's output: the first lines as they arrive, and the last lines once it has ended."""

import re
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

from apps.engine.endpoints import Endpoint, scrub
from apps.engine.monitor import Monitor

HEAD_LINES = 5_000
TAIL_LINES = 200
LINE_CHARACTERS = 2_000
# Well over what is shown, so that a secret is masked before the line is cut.
HELD_BYTES = 32 * 1024
TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f]")


def mask_lines(secrets: Iterable[str]) -> Callable[[str], str]:
    """Return a function that masks secrets. Output is masked a line at a time, and a key may have many."""
    lines = {line: line for secret in secrets for line in secret.splitlines()}
    return partial(scrub, endpoints=[Endpoint("", "", secrets=lines)])


class Transcript:
    def __init__(self, monitor: Monitor, mask: Callable[[str], str], head: int = HEAD_LINES) -> None:
        self.monitor, self.mask, self.head = monitor, mask, head
        self.lines = 0
        self.unfinished = b""
        self.tail: deque[bytes] = deque(maxlen=TAIL_LINES)
        self.logged: deque[str] = deque(maxlen=TAIL_LINES)  # the last lines, as they are shown

    def add(self, chunk: bytes) -> None:
        *lines, rest = (self.unfinished + chunk).replace(b"\r", b"\n").split(b"\n")
        self.unfinished = rest[:HELD_BYTES]
        for line in filter(bytes.strip, lines):
            self.lines += 1
            (self._log if self.lines <= self.head else self.tail.append)(line[:HELD_BYTES])

    def close(self) -> None:
        self.add(b"\n")
        if (left_out := self.lines - self.head - TAIL_LINES) > 0:
            self.monitor.log(f"{left_out:,} lines of output are left out here.")
        for line in self.tail:
            self._log(line)

    def _log(self, line: bytes) -> None:
        text = self.mask(TERMINAL_CODES.sub("", line.decode(errors="replace")))
        self.logged.append(text if len(text) <= LINE_CHARACTERS else f"{text[:LINE_CHARACTERS]} [cut]")
        self.monitor.log(self.logged[-1])
