"""Keys that the first start generates and that only their owner can read."""

import base64
import os
import re
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from django.core.exceptions import ImproperlyConfigured


def read_keys(variable: str, file: Path) -> list[str]:
    """Return the keys in an environment variable or else in `file`, which is made if it is missing."""
    if given := os.environ.get(variable, "").replace(",", " ").split():
        return given
    if not file.exists():
        _generate(file)
    return file.read_text().split()


def read_encryption_keys(file: Path) -> list[str]:
    keys = read_keys("TOWPATH_ENCRYPTION_KEYS", file)
    if not keys or not all(re.fullmatch(r"[A-Za-z0-9_+/-]{43}=", key) for key in keys):
        raise ImproperlyConfigured(
            f"Each key in TOWPATH_ENCRYPTION_KEYS, or else in {file}, must be 32 bytes in base64. "
            "Make one with `openssl rand -base64 32`."
        )
    return keys


def _generate(file: Path) -> None:
    with tempfile.NamedTemporaryFile(dir=file.parent) as draft:
        draft.write(base64.urlsafe_b64encode(secrets.token_bytes(32)) + b"\n")
        draft.flush()
        os.fsync(draft.fileno())
        # A link appears whole and never replaces, so processes that start together agree on one key.
        with suppress(FileExistsError):
            os.link(draft.name, file)
