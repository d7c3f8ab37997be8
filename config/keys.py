"""Keys that the first start generates and that only their owner can read."""

import base64
import fcntl
import os
import re
import secrets
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from django.core.exceptions import ImproperlyConfigured


class KeyFile(Sequence[str]):
    """The keys in a file. It is read at each use, so that running processes see a new key at once."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __iter__(self) -> Iterator[str]:
        return iter(self.path.read_text().split())

    def __getitem__(self, index: Any) -> Any:
        return [*self][index]

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def add_key(self) -> None:
        """Put a new key first. It is on the disk before anything is encrypted with it."""
        folder = os.open(self.path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            with tempfile.NamedTemporaryFile(dir=self.path.parent, delete=False) as draft:
                draft.write(_make_key(32) + self.path.read_bytes())
                draft.flush()
                os.fsync(draft.fileno())
            Path(draft.name).replace(self.path)
            os.fsync(folder)
        finally:
            os.close(folder)


def read_keys(variable: str, file: Path, size: int = 32) -> list[str]:
    """Return the keys in an environment variable or else in `file`, which is made if it is missing."""
    if given := os.environ.get(variable, "").replace(",", " ").split():
        return given
    if not file.exists():
        _generate(file, size)
    return file.read_text().split()


def read_encryption_keys(file: Path) -> Sequence[str]:
    keys = read_keys("TOWPATH_ENCRYPTION_KEYS", file)
    if not keys or not all(re.fullmatch(r"[A-Za-z0-9_+/-]{43}=", key) for key in keys):
        raise ImproperlyConfigured(
            f"Each key in TOWPATH_ENCRYPTION_KEYS, or else in {file}, must be 32 bytes in base64. "
            "Make one with `openssl rand -base64 32`."
        )
    return keys if os.environ.get("TOWPATH_ENCRYPTION_KEYS", "").strip(", ") else KeyFile(file)


def _make_key(size: int) -> bytes:
    return base64.urlsafe_b64encode(secrets.token_bytes(size)) + b"\n"


def _generate(file: Path, size: int) -> None:
    with tempfile.NamedTemporaryFile(dir=file.parent) as draft:
        draft.write(_make_key(size))
        draft.flush()
        os.fsync(draft.fileno())
        # A link appears whole and never replaces, so processes that start together agree on one key.
        with suppress(FileExistsError):
            os.link(draft.name, file)
