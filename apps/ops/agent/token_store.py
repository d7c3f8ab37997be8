"""Keeps the OAuth tokens that stem from a local secret on the agent's machine."""

import fcntl
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from apps.engine.errors import StepError
from apps.engine.secret_store import TURN_SECONDS, Tokens


@dataclass
class _Record:
    holder: str = ""
    held_at: float = 0
    tokens: dict[str, Any] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class FolderTokenStore:
    """A SecretStore with one file for each grant. Any number of processes can share the folder."""

    folder: Path

    def take_turn(self, connection: str, grant: str, turn: str) -> Tokens | None:
        with self._lock(connection) as folder:
            record = self._read(grant)
            # Either way, in case the clock was set back.
            if record.holder not in ("", turn) and abs(time.time() - record.held_at) < TURN_SECONDS:
                return None
            # If the folder cannot be written, this shows it before a token is spent.
            self._write(folder, grant, _Record(turn, time.time(), record.tokens))
            return Tokens(**record.tokens)

    def end_turn(self, connection: str, grant: str, turn: str, tokens: Tokens | None) -> None:
        with self._lock(connection) as folder:
            record = self._read(grant)
            if tokens and (record.holder == turn or Tokens(**record.tokens).version == tokens.version - 1):
                record.tokens = asdict(tokens)
            if record.holder == turn:
                record.holder = ""
            self._write(folder, grant, record)

    @contextmanager
    def _lock(self, connection: str) -> Iterator[int]:
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
            try:
                fcntl.flock(folder, fcntl.LOCK_EX)
                yield folder
            finally:
                os.close(folder)
        except OSError as error:
            message = f"The agent cannot keep the tokens of connection {connection}: {error.strerror}."
            raise StepError("tokens_not_kept", f"{message} Check its --state-folder.") from None

    def _read(self, grant: str) -> _Record:
        # A damaged file leaves the token that was entered, which the service may yet accept.
        with suppress(FileNotFoundError, ValueError, TypeError):
            return _Record(**json.loads((self.folder / f"{grant}.json").read_bytes()))
        return _Record()

    def _write(self, folder: int, grant: str, record: _Record) -> None:
        draft = self.folder / f"{grant}.draft"
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(json.dumps(asdict(record)).encode())
            file.flush()
            os.fsync(file.fileno())
        draft.replace(draft.with_suffix(".json"))
        os.fsync(folder)
