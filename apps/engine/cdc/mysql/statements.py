"""Finds the tables whose rows a statement in the log may have changed."""

import re
from collections.abc import Iterator
from itertools import islice

from apps.engine.cdc.mysql.events import inflate

COMPRESSED_QUERY = 165
# A database and a table, which is empty for all of its tables.
Name = tuple[str, str]

_TOKEN = re.compile(
    r"""
    /\*M?!\d* | \*/ | /\*.*?\*/ | (?:--(?=\s)|\#)[^\n]*
    | ( `(?:[^`]|``)*+` | "(?:[^"]|"")*+" | '(?:[^'\\]|\\.)*+' | [\w$\x80-\U0010ffff]+ | \S )
    """,
    re.VERBOSE | re.DOTALL | re.ASCII,
)
HARMLESS = (
    *("BEGIN", "COMMIT", "ROLLBACK", "SAVEPOINT", "RELEASE", "XA", "GRANT", "REVOKE"),
    *("FLUSH", "OPTIMIZE", "INSTALL", "UNINSTALL"),
)
DEFINING = ("CREATE", "ALTER", "DROP", "RENAME", "TRUNCATE", "REPAIR")
MODIFIERS = ("OR", "REPLACE", "TEMPORARY", "ONLINE", "OFFLINE", "IGNORE", "NO_WRITE_TO_BINLOG", "LOCAL")
MOST_TOKENS = 200_000


def read_query(kind: int, body: bytes) -> tuple[str, bytes]:
    """Return a query event's default database and its statement."""
    start = 13 + int.from_bytes(body[11:13], "little")
    end = start + body[8]
    text = body[end + 1 :]
    return body[start:end].decode(errors="replace"), inflate(text) if kind == COMPRESSED_QUERY else text


def find_changed(statement: bytes, database: str) -> list[Name] | None:
    """Return the tables that a statement defines or empties, or None if it may have changed any table.

    That goes for all that write rows, since triggers, views and functions can lead anywhere.
    """
    tokens = _split(statement.decode(errors="replace"))
    verb = next(tokens, "").upper()
    if verb == "SET":
        if next(tokens, "").upper() != "STATEMENT":
            return []  # a password or a role
        if "FOR" not in map(str.upper, tokens):
            return None
        verb = next(tokens, "").upper()
    if not verb or verb in HARMLESS:
        return []
    if verb == "ANALYZE":  # MariaDB's ANALYZE UPDATE also runs the update.
        return [] if next(tokens, "").upper() in ("TABLE", "TABLES") else None
    if verb not in DEFINING:
        # Amazon RDS logs its own housekeeping as statements.
        head = [_unquote(token).lower() for token in islice(tokens, 3)]
        is_housekeeping = verb in ("INSERT", "DELETE") and head[1:] == ["mysql", "."]
        return [] if is_housekeeping and head[0] in ("into", "from") else None
    names = _find_defined(verb, list(islice(tokens, MOST_TOKENS)), database)
    # A name in another character set than UTF-8 could be any table's.
    is_unclear = names is None or next(tokens, "") or any("\ufffd" in "".join(name) for name in names)
    return None if is_unclear else names


def _split(text: str) -> Iterator[str]:
    return (found[1] for found in _TOKEN.finditer(text) if found[1])


def _unquote(token: str) -> str:
    return token[1:-1].replace(token[0] * 2, token[0]) if token[:1] in ("`", '"') else token


def _find_defined(verb: str, tokens: list[str], database: str) -> list[Name] | None:
    words = [*(token.upper() for token in tokens), "", "", ""]
    tokens = [*tokens, "", "", ""]

    def read_name(at: int) -> Name:
        while words[at] in ("IF", "NOT", "EXISTS", "TO", "AS", "="):
            at += 1
        if words[at] == ".":
            return database, _unquote(tokens[at + 1])
        if words[at + 1] == ".":
            return _unquote(tokens[at]), _unquote(tokens[at + 2])
        return database, _unquote(tokens[at])

    if verb == "TRUNCATE":
        return [read_name(1 if words[0] == "TABLE" else 0)]
    at = next(place for place, word in enumerate(words) if word not in MODIFIERS)
    if words[at] in ("DATABASE", "SCHEMA"):
        return [(read_name(at + 1)[1], "")] if verb == "DROP" or "REPLACE" in words[:at] else []
    if words[at] not in ("TABLE", "TABLES"):
        return []
    if verb == "CREATE" and "SELECT" in words:
        return None
    if "TEMPORARY" in words[:at]:
        return []
    # A partition is exchanged with a TABLE.
    before_name = {"CREATE": (), "ALTER": ("TABLE", "RENAME")}.get(verb, (",", "TO"))
    return [read_name(place + 1) for place, word in enumerate(words) if place == at or word in before_name]
