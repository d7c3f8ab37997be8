"""The connector of a Singer tap. It runs the tap to its end, and only then offers the records."""

import json
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from apps.engine.columns import Column, fold_name
from apps.engine.connectors.base import Connector
from apps.engine.connectors.singer.catalog import Catalog, CatalogEntry, discover
from apps.engine.connectors.singer.messages import Messages
from apps.engine.connectors.singer.nested import flatten_fields, list_objects
from apps.engine.connectors.singer.process import TapProcess
from apps.engine.connectors.singer.reader import StreamReader
from apps.engine.connectors.singer.records import RecordSpool
from apps.engine.connectors.singer.repeats import Repeats
from apps.engine.connectors.singer.types import add_fields, choose_type
from apps.engine.definition.copy import SourceSpec
from apps.engine.definition.incremental import IncrementalSpec
from apps.engine.endpoints import Endpoint
from apps.engine.errors import StepError
from apps.engine.formats.read.flatten import Flattener
from apps.engine.formats.read.source import MAX_COLUMNS
from apps.engine.monitor import Monitor
from apps.engine.programs.transcript import Transcript

# From a preview's start. With no record by then, it shows only the columns.
SAMPLE_SECONDS = 10
STRAY_LINES = 200
NAMES_SHOWN = 5


class _Enough(Exception):
    """A preview has its records."""


@dataclass(frozen=True)
class Sync:
    """What one run of the tap gave for the stream."""

    entry: CatalogEntry
    messages: Messages
    reader: StreamReader
    was_resumed: bool  # the tap was given a state
    undeclared: dict[str, list[str]]  # the fields that no schema has, with the JSON types of their values


class TapSource(Connector):
    source_key = "stream"

    def __init__(self, endpoint: Endpoint, monitor: Monitor) -> None:
        super().__init__(endpoint, monitor)
        self._closing = ExitStack()

    @cached_property
    def process(self) -> TapProcess:
        return TapProcess(self.endpoint, self.monitor)

    @cached_property
    def catalog(self) -> Catalog | None:
        return discover(self.process) if self.process.tap.catalog_option else None

    def describe(self) -> str:
        if not self.catalog:
            return f"The site offers {self.process.name}. It has no discovery, so it was not run"
        count = len(self.catalog.entries)
        return f"The Singer tap {self.process.name}, with {count:,} stream{'s' * (count != 1)}"

    def list_sources(self) -> list[str]:
        return list(self.catalog.entries) if self.catalog else []

    def read(self, source: SourceSpec, parameters: Mapping[str, Any]) -> StreamReader:
        return self.sync(source).reader

    def read_sample(self, source: SourceSpec, rows: int) -> StreamReader:
        return self.sync(source, sample_rows=rows).reader

    def sync(
        self,
        source: SourceSpec,
        incremental: IncrementalSpec | None = None,
        state: str | None = None,
        undeclared: Mapping[str, Sequence[str]] | None = None,
        *,
        finds_deletions: bool = False,
        sample_rows: int = 0,
    ) -> Sync:
        """Run the tap. `undeclared` has the fields outside the schema that earlier runs found."""
        deadline = time.monotonic() + SAMPLE_SECONDS
        entry, files = self._select(source, incremental)
        if finds_deletions and self.catalog and not entry.has_bookmark:
            state = None  # Only then is it certain that the tap sends the whole stream.
        others = self.catalog.entries.keys() - {entry.id} if self.catalog else set()
        flattener = Flattener(source, entry.id) if source.flatten else None
        records = self._closing.enter_context(closing(RecordSpool(entry.id, flattener)))
        strays = Transcript(self.monitor, self.process.mask, STRAY_LINES)
        messages = Messages(self.process.name, entry.aliases - others, records, strays)

        def take(chunk: bytes) -> None:
            self.monitor.counts.bytes += len(chunk)
            messages.add(chunk)

        def tick() -> None:
            if sample_rows and (records.count > sample_rows or time.monotonic() > deadline):
                raise _Enough

        with closing(strays), suppress(_Enough):
            self.process.run([], files if state is None else {**files, "--state": state}, take, tick)
            messages.finish()
            self._check_stream_came(entry, messages, is_first=state is None)
        records.flush()
        reader, found = self._open(
            entry, messages, undeclared or {}, source.hints.known, is_sample=bool(sample_rows)
        )
        return Sync(entry, messages, reader, state is not None, found)

    def _select(
        self, source: SourceSpec, incremental: IncrementalSpec | None
    ) -> tuple[CatalogEntry, dict[str, str]]:
        if source.stream is None:
            message = f"Connection {self.endpoint.name} is a Singer tap. Give the `stream` to read."
            raise StepError("bad_source", message)
        follow = (incremental and incremental.replication_key) or ""
        if not self.catalog:
            if source.fields or source.parent_streams or follow:
                message = f"{self.process.name} has no catalog. Remove the keys that choose from one."
                raise StepError("bad_source", message)
            return CatalogEntry({"stream": source.stream}), {}
        catalog = self.catalog.with_only(source.stream, source.parent_streams)
        entry = catalog.find(source.stream)
        entry.select(source.fields, is_incremental=bool(incremental), follow=follow)
        if entry.unselected and not source.fields:
            self.monitor.log(
                f"Not selected by the tap: {', '.join(entry.unselected)}. `fields` can ask for more."
            )
        if incremental and not entry.has_bookmark:
            self.monitor.log(
                f"The catalog names no bookmark for {entry.id}, so the tap may send all of it on every run. "
                "If it can follow a field, name that as `replication_key`."
            )
        return entry, {self.process.tap.catalog_option: json.dumps(catalog.document)}

    def _check_stream_came(self, entry: CatalogEntry, messages: Messages, *, is_first: bool) -> None:
        """Never let the state pass records that were not recognised as the stream's."""
        tap, others = self.process.name, +messages.other_streams
        if others:
            self.monitor.log(
                f"Left out {others.total():,} record(s) of {', '.join(list(others)[:NAMES_SHOWN])}."
            )
        if messages.records.count:
            return
        listed = (
            {name for one in self.catalog.entries.values() for name in one.aliases} if self.catalog else ()
        )
        unknown = [name for name in others if name not in listed]
        if unknown and (self.catalog or (is_first and messages.fields is None)):
            advice = "Remove the setting that renames it." if self.catalog else "Check the stream's name."
            raise StepError(
                "unknown_stream",
                f"{tap} sent records of {', '.join(unknown[:NAMES_SHOWN])}, and none of {entry.id}. {advice}",
            )
        if messages.fields is not None or not is_first:
            return
        causes = "Its parent may be empty, or need naming in `parent_streams`"
        if not messages.has_any:
            causes = 'An older tap needs `catalog_option = "--properties"`, which a site admin can set'
            raise StepError("bad_tap_output", f"{tap} ended without sending any message. {causes}.")
        self.monitor.warn(f"{tap} sent no schema and no record for {entry.id}. {causes}.")

    def _open(
        self,
        entry: CatalogEntry,
        messages: Messages,
        earlier: Mapping[str, Sequence[str]],
        loaded: Sequence[str],
        *,
        is_sample: bool,
    ) -> tuple[StreamReader, dict[str, list[str]]]:
        """Return the reader, and the fields that no schema has. `loaded` are the columns of earlier loads."""
        records, fields = messages.records, dict(messages.fields or {})
        schema = messages.schema or entry.schema
        if messages.fields is None and (records.count or is_sample):
            add_fields(fields, schema, schema)
        for name in entry.unselected:
            if name not in records.types:
                fields.pop(name, None)
        names = [*earlier, *records.types]
        if flattener := records.flattener:
            fields = dict(flatten_fields(fields, schema, flattener))
            objects = flattener.objects | {one for name in earlier for one in list_objects(name)}
            # An object that is null makes no column, but one that had a column keeps it.
            names = [one for one in names if records.types.get(one) or fold_name(one) not in objects]
            names += [one for one in (*earlier, *loaded) if fold_name(one) in objects]
        # One that no record has this time is NULL, and not a column that the source has lost.
        undeclared = {
            name: sorted({*earlier.get(name, ()), *records.types.get(name, ())})
            for name in names
            if name not in fields
        }
        if new := [name for name in undeclared if name not in earlier]:
            self.monitor.log(f"Not in the schema of {entry.id}, so typed by their values: {', '.join(new)}.")
        if fields or records.count:
            fields |= {name: [{"type": one} for one in types] for name, types in undeclared.items()}
        if len(fields) > MAX_COLUMNS:
            raise records.refuse_wide()
        if records.count and not fields:
            message = f"No record of {entry.id} has a field that can be read, so nothing was loaded."
            raise StepError("bad_tap_output", message)
        types = {name: choose_type(name, alternatives) for name, alternatives in fields.items()}
        key = messages.key or entry.key
        reader = StreamReader(records, types, key if set(key) <= types.keys() else [], self.monitor)
        return reader, undeclared

    def find_repeats(self, records: RecordSpool, key: Sequence[str]) -> Repeats:
        repeats = self._closing.enter_context(closing(Repeats(self.monitor)))
        repeats.find(records.read([Column(name) for name in key]))
        return repeats

    def close(self) -> None:
        self._closing.close()
