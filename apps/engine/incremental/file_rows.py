"""Tracks a cursor column through files.

How a file's values are parsed depends on their target columns. So the files are read twice in parallel: once
as they were written, to select rows, and once for the target.
"""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Batch, Column, Kind
from apps.engine.connectors import connect
from apps.engine.connectors.base import Connector
from apps.engine.connectors.reader import SAMPLE_ROWS, CursorReader, Reader
from apps.engine.connectors.web.service import WebService
from apps.engine.definition.copy import SourceSpec
from apps.engine.errors import StepError
from apps.engine.formats.read.arrival import list_arrived
from apps.engine.formats.read.reader import FileReader
from apps.engine.incremental.files import as_store
from apps.engine.incremental.scales import BY_KIND
from apps.engine.incremental.selection import make_quiet_monitor


class FileRows(CursorReader):
    def __init__(self, source: Connector, spec: SourceSpec) -> None:
        self.source, self.spec = source, spec
        if isinstance(source, WebService):
            self.files = source.fetch(spec)
            self.reader = source.read_fetched(self.files, spec, source.monitor)
        else:
            store = as_store(source, spec)
            self.files = list_arrived(store, spec.path or "", spec)
            self.reader = store.read_files(self.files, spec)
        self.names = self.reader.names
        self.folder_names = self.reader.folder_names if isinstance(self.reader, FileReader) else []
        self.cursor = Column("")

    def sample(self, name: str, expected: Kind | None) -> tuple[Column, pa.StringArray]:
        if expected is None:
            with self._read_quietly() as reader:
                [guessed] = reader.select({name: None})
            expected = BY_KIND[guessed.kind].kind if guessed.kind in BY_KIND else Kind.TEXT
        self.cursor = Column(name, expected)
        for batch in self._read_as_written():
            if len(values := batch.data[name].drop_null()):
                if expected is Kind.TEXT and any(values.to_pylist()):
                    raise StepError(
                        "bad_cursor",
                        f"Not every value of {name} is a time, or a number, so it cannot say which rows are "
                        "new. Fix the file, name another column, or use `files: true`.",
                    )
                return self.cursor, values.filter(pc.not_equal(values, ""))[:SAMPLE_ROWS]
        return self.cursor, pa.array([], pa.string())

    def narrow(self, name: str, kind: Kind, lowest: str) -> None:
        """Do nothing, since a file is always read whole."""

    def scan(self) -> Iterator[pa.RecordBatch]:
        return (batch.data for batch in self._read_as_written())

    def select(self, wanted: Mapping[str, Column | None]) -> list[Column]:
        return self.reader.select(wanted)

    def batches(self) -> Iterator[Batch]:
        order: dict[str, int] = {}
        reached = (-1, 0)
        unwanted: list[tuple[str, pa.Array]] = []
        with closing(self._classify()) as outcomes:  # type: ignore[type-var]
            for batch in self.reader.batches():
                lines = [pc.max(batch.lines).as_py() or 0, *(reject.line or 0 for reject in batch.rejects)]
                last = (order.setdefault(batch.file, len(order)), max(lines))
                while reached < last and (outcome := next(outcomes, None)):
                    file, line, old = outcome
                    reached = (order.setdefault(file, len(order)), line)
                    unwanted.append((file, old))
                here = [old for file, old in unwanted if file == batch.file]
                yield _drop_lines(batch, pa.chunked_array(here, pa.int64()).combine_chunks())
                unwanted = [
                    (f, old) for f, old in unwanted if len(old) and (order[f], old[-1].as_py()) > last
                ]

    def _classify(self) -> Iterator[tuple[str, int, pa.Array]]:
        """Yield each batch's file, its last line, and the lines to skip."""
        assert self.sift
        for batch in self._read_as_written():
            if len(pc.unique(batch.lines)) < len(batch.lines):
                message = (
                    f"{batch.file} has several rows on a line. Use `files: true` in the place of `column`."
                )
                raise StepError("bad_cursor", message)
            old = batch.lines.filter(pc.invert(self.sift(batch.data)))
            yield batch.file, pc.max(batch.lines).as_py() or 0, old

    def _read_as_written(self) -> Iterator[Batch]:
        with self._read_quietly() as reader:
            assert isinstance(reader, FileReader)
            reader.rejects_cells = False
            reader.select({name: Column(name) for name in self.names} | {self.cursor.name: self.cursor})
            yield from reader.batches()

    @contextmanager
    def _read_quietly(self) -> Iterator[Reader]:
        monitor = make_quiet_monitor(self.source.monitor)
        with connect(self.source.endpoint, monitor) as again:
            if isinstance(again, WebService):
                yield again.read_fetched(self.files, self.spec, monitor)
            else:
                yield as_store(again, self.spec).read_files(self.files, self.spec)


def _drop_lines(batch: Batch, lines: pa.Array) -> Batch:
    kept = pc.invert(pc.is_in(batch.lines, lines))
    gone = set(lines.to_pylist()) if batch.rejects else set()
    rejects = tuple(reject for reject in batch.rejects if reject.line not in gone)
    return Batch(batch.data.filter(kept), batch.lines.filter(kept), batch.file, rejects)
