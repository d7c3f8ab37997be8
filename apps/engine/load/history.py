"""What the ledger remembers about a table or a file itself, whichever steps have loaded it."""

import time
from copy import deepcopy
from typing import Any

from apps.engine.incremental.parts import StateParts
from apps.engine.ledger import Entry, Ledger, Record


def name_history(target: object) -> str:
    """Its stream in the ledger. No workflow's streams start like this."""
    return f"> {target}"


class TargetHistory:
    """It outlasts Reset, Undo and renamed steps. Only the holder of the target's lock changes it."""

    def __init__(self, ledger: Ledger, target: object, latest: Record | None, former: str = "") -> None:
        """`former` is the table's name before its database was given another."""
        self.ledger, self.stream, self.latest = ledger, name_history(target), latest
        self.parts: StateParts | None = None  # the bulk of the state, if a load has opened it
        known = latest or (ledger.read_latest(name_history(former)) if former else None)
        self.state: dict[str, Any] = deepcopy((known and known.state) or {})

    @property
    def guessed(self) -> dict[str, str]:
        """The type of each column that was given one by a look at the values."""
        found: dict[str, str] = self.state.setdefault("guessed", {})
        return found

    def restart(self) -> None:
        """The table is new, whatever had its name before."""
        self.state = dict.fromkeys(("created_at", "cleared_at"), time.time())

    def save(self, entry: Entry) -> None:
        """Call it after the step's own stream has been extended, since a claim's first record is that."""
        if not self.latest or self.state != self.latest.state:
            entry.extend(self.stream, self.latest, self.state)
        if self.parts:
            self.parts.save(entry)
