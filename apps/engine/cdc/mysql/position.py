"""A place in a binary log, with what is needed to recognise that log again."""

import json
from dataclasses import astuple, dataclass
from typing import Self

from apps.engine.cdc.log import Position

# A file's number, and an offset in it. These sort in the order of the log.
Place = tuple[int, int]
# An XA transaction's id, and where its rows begin and end. The id is empty once it has committed.
Prepared = tuple[str, Place, Place]
FIRST_OFFSET = 4
# A server's clock and its uptime are read in whole seconds, by separate statements.
SLACK_SECONDS = 2


def parse_place(file: str, offset: int | str) -> Place:
    return int(file.rpartition(".")[2]), int(offset)


@dataclass(frozen=True)
class BinlogPosition:
    stem: str  # of the files' names
    place: Place
    server: str  # its id, and on MySQL its UUID
    host: str  # a container's name may change when it restarts
    taken_at: int  # by the server's clock
    resets: int  # how many RESET statements the server had run since it started
    prepared: tuple[Prepared, ...] = ()  # XA transactions before the place that a snapshot may lack

    @classmethod
    def parse(cls, position: Position) -> Self | None:
        """Return None for a position in another system's log."""
        try:
            stem, place, server, host, taken_at, resets, prepared = json.loads(position)
            spans = tuple((xid, tuple(start), tuple(end)) for xid, start, end in prepared)
            return cls(stem, tuple(place), server, host, taken_at, resets, spans)
        except (ValueError, TypeError):
            return None

    def __str__(self) -> Position:
        return json.dumps(astuple(self), separators=(",", ":"))

    def name_file(self, number: int) -> str:
        return f"{self.stem}.{number:06}"

    def is_in_file(self, created_at: int, resets: int) -> bool:
        """Return whether a file with the right name is the same file. RESET MASTER uses names again."""
        if resets > self.resets:
            return created_at < self.taken_at - SLACK_SECONDS
        return created_at <= self.taken_at
