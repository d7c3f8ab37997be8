"""Places in the write-ahead log, and which transactions a snapshot holds."""

import json
from dataclasses import astuple, dataclass
from typing import Self

from apps.engine.cdc.log import Position

XID_MASK = 0xFFFFFFFF

# Where a transaction's commit record starts, and its time in microseconds since 2000.
Commit = tuple[int, int]
NO_COMMIT = (0, 0)
# The OID of a table, and the id of a transaction that has written to it.
Write = tuple[int, int]


def format_lsn(lsn: int) -> str:
    return f"{lsn >> 32:X}/{lsn & 0xFFFFFFFF:X}"


@dataclass(frozen=True)
class Place:
    """What a `Position` holds."""

    lsn: int
    server: str  # the cluster, the database and the timeline
    publication: int
    # The last one that the target has. A source that was restored from a backup may reach `lsn` again, and
    # its slot then looks just like one that fell back in a crash. But its log lacks this commit.
    commit: Commit = NO_COMMIT
    snapshot: str = ""  # equal in two places only if nothing was committed on the server in between
    # Writes that were open when their table was loaded in full. The log may never give them: they may be from
    # before the table was published, or have committed before `lsn` and be waiting for a standby.
    doubted: tuple[Write, ...] = ()

    @classmethod
    def parse(cls, position: Position) -> Self:
        lsn, server, publication, commit, snapshot, doubted = json.loads(position)
        return cls(lsn, server, publication, tuple(commit), snapshot, tuple(map(tuple, doubted)))

    def __str__(self) -> Position:
        return json.dumps(astuple(self))


class Snapshot:
    """The log and the catalog have only the low 32 bits of the transaction ids that a snapshot lists."""

    def __init__(self, text: str) -> None:
        _, xmax, running = text.split(":")
        self.text, self.xmax = text, int(xmax)
        self._running = {int(xid) & XID_MASK for xid in running.split(",") if xid}

    def holds(self, xid: int) -> bool:
        """Return whether a recent transaction had ended when the snapshot was taken."""
        return 0 < (self.xmax - xid) & XID_MASK < 2**31 and xid not in self._running

    def widen_past(self, xid: int) -> int:
        """Return the 64-bit id of a transaction that the snapshot holds, as of a catalog row."""
        return self.xmax - ((self.xmax - xid) & XID_MASK)
