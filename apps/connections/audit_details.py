"""What the audit trail says of a connection. It names secrets, and never holds one."""

import hashlib
from collections.abc import Mapping
from typing import Any

from apps.connections.credentials import list_parts
from apps.connections.models import Connection

MAX_SHOWN = 2000  # A longer part, such as a bundle of certificates, is given by its digest.


def describe_connection(connection: Connection) -> dict[str, Any]:
    """Return its settings, which say where its secrets are sent."""
    parts = {part.name: _shorten(connection.options.get(part.name, "")) for part in list_parts()}
    others = {**parts, "agent": connection.agent, "description": connection.description}
    return {"url": connection.display_url, **{name: value for name, value in others.items() if value}}


def name_changed_secrets(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, list[str]]:
    names = {
        "secrets_added": new.keys() - old.keys(),
        "secrets_replaced": {name for name in old.keys() & new.keys() if old[name] != new[name]},
        "secrets_removed": old.keys() - new.keys(),
    }
    return {key: sorted(some) for key, some in names.items() if some}


def _shorten(text: str) -> str:
    if len(text) <= MAX_SHOWN and "-----BEGIN" not in text:
        return text
    return f"{len(text):,} characters, SHA-256 {hashlib.sha256(text.encode()).hexdigest()[:16]}"
