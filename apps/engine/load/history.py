"""Stores facts about a target table or file in its ledger, whichever steps have loaded it."""

import time
from copy import deepcopy
from typing import Any

from apps.engine.ledger import Entry, Ledger, Record
from apps.engine.load.state_parts import StateParts


def name_history(target: object) -> str:
    """Return the name of a target's history stream. No workflow's streams start like this."""
    return f"> {target}"


class TargetHistory:
    """A target's own state, which outlasts Reset, Undo and renames. Only its lock's holder changes it."""

    def __init__(self, ledger: Ledger, target: object, latest: Record | None, former: str = "") -> None:
        """`former` is the table's name before its database was renamed."""
        self.ledger, self.stream, self.latest = ledger, name_history(target), latest
        self.parts: StateParts | None = None  # the bulk of the state, if a load has opened it
        known = latest or (ledger.read_latest(name_history(former)) if former else None)
        self.state: dict[str, Any] = deepcopy((known and known.state) or {})

    @property
    def guessed(self) -> dict[str, str]:
        """The type of each column whose type was guessed from values."""
        found: dict[str, str] = self.state.setdefault("guessed", {})
        return found

    def restart(self) -> None:
        """Start an empty history for a new table, even if an earlier one had its name."""
        self.state = dict.fromkeys(("created_at", "cleared_at"), time.time())

    def save(self, entry: Entry) -> None:
        """Save the history. Call this after extending the step's stream, which must be the first record."""
        if not self.latest or self.state != self.latest.state:
            entry.extend(self.stream, self.latest, self.state)
        if self.parts:
            self.parts.save(entry)
