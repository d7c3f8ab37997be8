"""Keeps the bulk of a stream's state in ledger records of its own, so that it is not written on every run."""

from typing import Any
from uuid import uuid4

from apps.engine.ledger import Entry, Ledger


class StateParts:
    """Each part lies in a slot, which is used again once no state refers to it."""

    def __init__(self, ledger: Ledger, stream: str) -> None:
        self.ledger, self.stream = ledger, stream
        self.unsaved: dict[str, dict[str, Any]] = {}

    def read(self, slot: str, token: str) -> str | None:
        """None if the slot holds another part, as it may after an Undo, or in another target."""
        latest = self.ledger.read_latest(f"{self.stream} #{slot}")
        state = (latest and latest.state) or {}
        return state["content"] if state.get("token") == token else None

    def write(self, slot: str, content: str) -> str:
        token = uuid4().hex
        self.unsaved[f"{self.stream} #{slot}"] = {"token": token, "content": content}
        return token

    def save(self, entry: Entry) -> None:
        for stream, state in self.unsaved.items():
            entry.extend(stream, self.ledger.read_latest(stream), state)
