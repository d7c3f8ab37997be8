"""Turns an audit entry's details into words.

Details hold the values after a change, and under `before` the values that they replaced. Every entry is
read in this one way, whichever release stored it.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

LABELS = {
    "by": "Invited by",
    "ca_certificate": "CA certificate",
    "cap": "Max running nodes",
    "client_id": "Client ID",
    "fields": "Changed",
    "grants": "Permissions",
    "id": "ID",
    "is_remote": "Remote",
    "keep_logs_days": "Days to keep logs",
    "keep_rejects_days": "Days to keep rejected rows",
    "keep_runs_days": "Days to keep runs",
    "new_url": "New URL",
    "parts": "Web parts",
    "read_only": "Read-only",
    "sign_in": "Sign-in rule",
    "to": "Name",
    "token_url": "Token URL",
    "url": "URL",
    "via": "Bastion",
    "zone": "Time zone",
}
# What an empty value means, where that is not "none".
EMPTY = {
    "kind": "all",
    "kinds": "all",
    "types": "all",
    **dict.fromkeys(("keep_logs_days", "keep_rejects_days", "keep_runs_days"), "for ever"),
}
FIELD_NAMES = {"is_active": "active", "is_superuser": "site admin"}

Path = tuple[str, ...]


class Line(NamedTuple):
    label: str
    old: str | None  # None unless the value changed, and its entry recorded from what
    new: str

    def __str__(self) -> str:
        return f"{self.label}: {self.new}" if self.old is None else f"{self.label}: {self.old} → {self.new}"


def list_lines(details: Mapping[str, Any]) -> list[Line]:
    """Return a line for each value, the changed ones first."""
    rest = dict(details)
    before = rest.pop("before") if isinstance(rest.get("before"), dict) else {}
    rest |= rest.pop("after") if isinstance(rest.get("after"), dict) else {}
    if before:
        rest.pop("fields", None)  # The lines name them.
    old, new = dict(_flatten(before)), dict(_flatten(rest))
    lines = []
    for path in new | old:
        former, value = (_format(path, side.get(path)) for side in (old, new))
        is_changed = path[0] in before and old.get(path) != new.get(path)
        lines.append(Line(_label(path), former if is_changed else None, value))
    # PostgreSQL does not keep the order of keys.
    return sorted(lines, key=lambda line: (line.old is None, line.label))


def summarise(details: Mapping[str, Any]) -> str:
    return "; ".join(map(str, list_lines(details)))


def _flatten(values: Mapping[str, Any], path: Path = ()) -> Iterator[tuple[Path, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flatten(value, (*path, key))
        else:
            yield (*path, key), value


def _label(path: Path) -> str:
    first, *inner = path
    return (
        f"{LABELS.get(first) or first.replace('_', ' ').capitalize()}{''.join(f' ({one})' for one in inner)}"
    )


def _format(path: Path, value: Any) -> str:
    if path == ("roles",) and not value:
        return "every role" if value is None else "only admins"
    if value in (None, "", []):
        return EMPTY.get(path[0], "none")
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(_format(path, one) for one in value)
    if isinstance(value, dict):
        return f"({summarise(value)})"
    if path[0] == "grants":
        return str(value).replace("_", " ")
    return FIELD_NAMES.get(value, str(value)) if path == ("fields",) else str(value)
