"""Runs a Singer tap from its stored state, and works out what its records mean for the target."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from apps.engine.columns import Column, Kind, find_name
from apps.engine.connectors.database import Database
from apps.engine.connectors.reader import Reader
from apps.engine.connectors.singer.reader import DELETED_AT
from apps.engine.connectors.singer.source import TapSource
from apps.engine.errors import StepError
from apps.engine.incremental.stream import Stream
from apps.engine.transform.layout import list_copied

MAX_WATERMARK_CHARACTERS = 200


class TapRecords:
    def __init__(self, source: TapSource, stream: Stream) -> None:
        spec = stream.spec
        self.source, self.stream, self.spec = source, stream, spec
        self.before = stream.check_state() if spec.incremental else {}
        self.sync = source.sync(
            spec.source,
            spec.incremental,
            self.before.get("tap_state"),
            stream.state.get("undeclared"),
            finds_deletions=spec.deletes != "keep",
        )
        self.reader = self.sync.reader
        if isinstance(stream.target, Database):
            [self.reader.decimal] = stream.target.choose_types([Column("number", Kind.DECIMAL)], [])
        self.deletions: Reader | None = None
        self.is_whole = self._is_whole()
        # Any other merge keeps the last row of each key by itself.
        if self.sync.messages.records.count and (spec.target.mode == "replace" or spec.deletes != "keep"):
            self._sift()

    def _is_whole(self) -> bool:
        """Return whether the records are all that the stream holds, so that the others were deleted."""
        if not self.sync.was_resumed:
            return True
        messages = self.sync.messages
        # A version that goes on from an earlier run has more records than these.
        is_new = messages.is_activated and self.before.get("version") not in (None, messages.version)
        if is_new and self.spec.deletes == "keep":
            self.source.monitor.log(
                "The tap has sent a new version of the whole stream. Rows that it lacks stay, unless the "
                "copy has `deletes: remove` or `deletes: mark`."
            )
        if self.spec.deletes != "keep" and not is_new and DELETED_AT not in self.reader.names:
            self.source.monitor.log(
                f"{self.sync.entry.id} has no {DELETED_AT}, so a row that its source has deleted stays until "
                "the tap sends the whole stream, as it does after Reset."
            )
        return is_new

    def _sift(self) -> None:
        """Keep the last record of each key, and set deletions apart."""
        reader, key = self.reader, self._find_key()
        if key:
            reader.repeats = self.source.find_repeats(reader.records, key)
            if count := reader.repeats.count:
                self.source.monitor.log(f"Left out {count:,} record(s) whose {', '.join(key)} came again.")
        if self.spec.deletes == "keep" or not reader.records.types.get(DELETED_AT):
            return
        if not key:
            message = f"The tap marks records in {DELETED_AT}, so the key must be fields that it sends."
            raise StepError("missing_key", f"{message} Name them with `key`, or use `deletes: keep`.")
        reader.deleted = False
        if not self.is_whole:
            self.deletions = replace(reader, types={name: reader.types[name] for name in key}, deleted=True)

    def _find_key(self) -> list[str]:
        """Return the fields of the key by which the rows are loaded, or none if a part is computed."""
        target, name = self.stream.target, self.stream.table
        table = target.inspect(name) if name and isinstance(target, Database) else None
        if not (key := self.spec.target.key or (table and table.key)):
            return list(self.reader.key)
        copied = list_copied(self.reader.names, self.spec)
        found = [find_name(one, list(copied)) for one in key if not find_name(one, list(self.spec.constants))]
        fields = [copied[one] for one in found if one] if all(found) else []
        if self.spec.target.mode == "merge":
            return fields
        # In a replace, two records that the tap tells apart must not give way to each other.
        return list(dict.fromkeys([*self.reader.key, *fields])) if self.reader.key else []

    def conclude(self) -> dict[str, Any]:
        """Return what the stream's state holds after the load."""
        found: dict[str, Any] = {"undeclared": self.sync.undeclared} if self.sync.undeclared else {}
        if not self.spec.incremental:
            return found
        messages = self.sync.messages
        state = messages.state or self.before.get("tap_state")
        version = messages.version or self.before.get("version")
        return found | {"tap_state": state, "version": version, "watermark": state and self._show(state)}

    def _show(self, state: str) -> str:
        """Return the stream's bookmark. The rest of a state may hold tokens, so it is never shown."""
        entry, value = self.sync.entry, json.loads(state, parse_float=str)
        bookmarks = value.get("bookmarks", value) if isinstance(value, dict) else None
        named = bookmarks if isinstance(bookmarks, dict) else {}
        own = next((named[name] for name in (entry.id, *sorted(entry.aliases)) if name in named), None)
        values = sorted(set(_list_values(own, ("replication_key_value", entry.replication_key))), key=_order)
        if not values and isinstance(own, str | int):
            values = [own]
        # A bookmark is a value of a column, which the copy may be hiding.
        is_hidden = self.spec.find_mask(entry.replication_key) if entry.replication_key else self.spec.mask
        shown = " to ".join(map(str, dict.fromkeys([*values[:1], *values[-1:]])))
        if not shown or not shown.isprintable() or is_hidden:
            return f"state {hashlib.sha256(state.encode()).hexdigest()[:8]}"
        return self.source.process.mask(shown)[:MAX_WATERMARK_CHARACTERS]


def _list_values(bookmark: Any, keys: tuple[str, ...]) -> Iterator[str | int]:
    """Yield the values under these keys, of the bookmark and of each of its partitions."""
    if isinstance(bookmark, list):
        for item in bookmark:
            yield from _list_values(item, keys)
    elif isinstance(bookmark, dict):
        for key, item in bookmark.items():
            if key in keys and isinstance(item, str | int):
                yield item
            elif key != "context":
                yield from _list_values(item, keys)


def _order(value: str | int) -> tuple[bool, str | int]:
    return isinstance(value, str), value
