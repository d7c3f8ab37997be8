"""Stores large parts of a stream's state in separate ledger records, so that not every run writes them."""

from base64 import b64decode, b64encode
from collections.abc import Sequence
from typing import Any
from uuid import uuid4

import pyarrow as pa

from apps.engine.ledger import Entry, Ledger


class StateParts:
    """Stores each part in a named slot, which is reused once no state refers to it."""

    def __init__(self, ledger: Ledger, stream: str) -> None:
        self.ledger, self.stream = ledger, stream
        self.unsaved: dict[str, dict[str, Any]] = {}

    def read(self, slot: str, token: str) -> str | None:
        """Return a part, or None if its slot holds another, as it may after an Undo or in another target."""
        latest = self.ledger.read_latest(f"{self.stream} #{slot}")
        state = (latest and latest.state) or {}
        return state["content"] if state.get("token") == token else None

    def write(self, slot: str, content: str) -> str:
        token = uuid4().hex
        self.unsaved[f"{self.stream} #{slot}"] = {"token": token, "content": content}
        return token

    def save(self, entry: Entry) -> None:
        for stream, state in self.unsaved.items():
            entry.extend(stream, self.ledger.read_latest(stream), state, is_part=True)


def wrap_hashes(data: bytes) -> pa.Array:
    return pa.Array.from_buffers(pa.uint64(), len(data) // 8, [None, pa.py_buffer(data)])


def pack_hashes(hashes: Sequence[pa.Array]) -> str:
    whole = pa.concat_arrays([wrap_hashes(b""), *hashes])
    return b64encode(whole.buffers()[1][: 8 * len(whole)]).decode() if len(whole) else ""


def unpack_hashes(packed: str) -> pa.Array:
    return wrap_hashes(b64decode(packed))
