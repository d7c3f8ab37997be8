"""Reads the catalog that a tap's discovery prints, and selects one stream in it."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

from apps.engine.connectors.singer.process import TapProcess
from apps.engine.definition.base import suggest
from apps.engine.errors import StepError

MAX_BYTES = 64_000_000
MAX_FALSE_STARTS = 100
INCREMENTAL, FULL_TABLE = "INCREMENTAL", "FULL_TABLE"


def list_names(value: Any) -> list[str]:
    """Return a list of fields, which some taps write as one name or as null."""
    return [one for one in (value if isinstance(value, list) else [value]) if isinstance(one, str) and one]


class CatalogEntry:
    """One stream. Selecting it writes to `entry`, in the metadata and where older taps look."""

    def __init__(self, entry: dict[str, Any]) -> None:
        self.entry = entry
        self.id: str = entry.get("tap_stream_id") or entry["stream"]
        self.aliases = {self.id, *list_names([entry.get("stream"), entry.get("stream_alias")])}
        self.schema: dict[str, Any] = entry.get("schema") or {}
        self.properties: dict[str, Any] = dict(self.schema.get("properties") or {})
        entry["metadata"] = entry.get("metadata") or []
        self._metadata = {tuple(one["breadcrumb"]): one["metadata"] for one in entry["metadata"]}
        self.about = self._find_metadata()
        self.key = list_names(entry.get("key_properties") or self.about.get("table-key-properties"))
        self.parent: str | None = next(iter(list_names(self.about.get("parent-tap-stream-id"))), None)
        self.unselected: list[str] = []

    def _find_metadata(self, *breadcrumb: str) -> dict[str, Any]:
        if breadcrumb not in self._metadata:
            self._metadata[breadcrumb] = {}
            self.entry["metadata"].append({"breadcrumb": breadcrumb, "metadata": self._metadata[breadcrumb]})
        metadata: dict[str, Any] = self._metadata[breadcrumb]
        return metadata

    @property
    def replication_key(self) -> str:
        """The field that the tap follows unless it is told another."""
        offered = list_names(self.about.get("valid-replication-keys"))
        named = list_names([self.entry.get("replication_key"), self.about.get("replication-key")])
        return next(iter(named or (offered if len(offered) == 1 else [])), "")

    @property
    def forced_method(self) -> str:
        return next(iter(list_names(self.about.get("forced-replication-method"))), "")

    @property
    def has_bookmark(self) -> bool:
        if self.forced_method:
            return self.forced_method != FULL_TABLE
        return bool(self.replication_key) or self._find_method() != FULL_TABLE

    def _find_method(self) -> str:
        stated = list_names([self.about.get("replication-method"), self.entry.get("replication_method")])
        return self.forced_method or next(iter(stated), FULL_TABLE)

    def deselect(self) -> None:
        self.about["selected"] = self.schema["selected"] = False

    def select(self, fields: Sequence[str] = (), *, is_incremental: bool = False, follow: str = "") -> None:
        self.about["selected"] = self.schema["selected"] = True
        for name in (*fields, *filter(None, [follow])):
            if name not in self.properties:
                advice = suggest(name, list(self.properties))
                raise StepError(
                    "missing_column", f"The stream {self.id} has no field `{name}`. {advice}".strip()
                )
        method, key = self._find_method(), follow or self.replication_key
        offered = list_names(self.about.get("valid-replication-keys"))
        if follow and (self.forced_method == FULL_TABLE or (offered and follow not in offered)):
            advice = f"Use {' or '.join(offered)}." if offered else "Remove `replication_key`."
            raise StepError("bad_source", f"The tap cannot follow {follow} in {self.id}. {advice}")
        # LOG_BASED is never chosen: a tap that consumes a log would lose records to a failed run.
        if is_incremental and key and not self.forced_method and (follow or method == FULL_TABLE):
            method = INCREMENTAL
        self.about["replication-method"] = self.entry["replication_method"] = method
        if method == INCREMENTAL and key:
            self.about["replication-key"] = self.entry["replication_key"] = key
        for name, schema in self.properties.items():
            about = self._find_metadata("properties", name)
            is_wanted = name in fields if fields else about.get("selected-by-default") is not False
            is_needed = about.get("inclusion") == "automatic" or name in (*self.key, key)
            about["selected"] = about.get("inclusion") != "unsupported" and (is_wanted or is_needed)
            if isinstance(schema, dict):
                schema["selected"] = about["selected"]
            if not about["selected"]:
                self.unselected.append(name)


class Catalog:
    def __init__(self, tap: str, document: dict[str, Any]) -> None:
        self.tap, self.document = tap, document
        self.entries = {entry.id: entry for entry in map(CatalogEntry, document["streams"])}

    def find(self, name: str) -> CatalogEntry:
        if name in self.entries:
            return self.entries[name]
        found = [entry for entry in self.entries.values() if name in entry.aliases]
        if len(found) == 1:
            return found[0]
        advice = suggest(name, [entry.id for entry in found] or list(self.entries))
        raise StepError("unknown_stream", f"{self.tap} has no stream `{name}`. {advice}".strip())

    def with_only(self, name: str, parents: Sequence[str]) -> "Catalog":
        """Return a copy in which nothing is selected but the stream's parents.

        The other streams stay, since a tap may take one that is missing for selected.
        """
        copy = Catalog(self.tap, deepcopy(self.document))
        for entry in copy.entries.values():
            entry.deselect()
        needed = [copy.find(name), *map(copy.find, parents)]
        for entry in needed:  # It grows, by each one's own parent.
            if (parent := copy.entries.get(entry.parent or "")) and parent not in needed:
                needed.append(parent)
        for entry in needed[1:]:
            entry.select()
        return copy


def discover(process: TapProcess) -> Catalog:
    output = bytearray()

    def take(chunk: bytes) -> None:
        output.extend(chunk)
        if len(output) > MAX_BYTES:
            message = f"The catalog of {process.name} is over the limit of {MAX_BYTES:,} bytes."
            raise StepError("bad_tap_output", f"{message} Narrow it with the tap's settings.")

    process.run(["--discover"], {}, take)
    text = output.decode(errors="replace").lstrip("\ufeff")
    # Some taps print other lines before the catalog, or after it.
    for start, _ in zip(re.finditer(r"(?m)^\s?\{", text), range(MAX_FALSE_STARTS), strict=False):
        with suppress(ValueError, RecursionError, LookupError, TypeError, AttributeError):
            catalog = Catalog(process.name, json.JSONDecoder().raw_decode(text, start.end() - 1)[0])
            if all(isinstance(name, str) for name in catalog.entries):
                return catalog
    raise StepError(
        "bad_tap_output",
        f"{process.name} printed no catalog for --discover. If it has no discovery, ask a site admin to "
        'give it `catalog_option = ""`.',
    )
