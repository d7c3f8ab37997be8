"""Reads several files as one table."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pkgutil import resolve_name

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Batch, Column, Kind
from apps.engine.definition.files import FileOptions
from apps.engine.errors import StepError
from apps.engine.formats.read.body import reject_rows
from apps.engine.formats.read.infer_types import TypeGuess, guessed_column
from apps.engine.formats.read.jsondocument import open_json
from apps.engine.formats.read.jsonlines import open_json_lines
from apps.engine.formats.read.names import ColumnNames, refuse_missing
from apps.engine.formats.read.partitions import read_partition
from apps.engine.formats.read.records import parse_records
from apps.engine.formats.read.signatures import find_mismatch
from apps.engine.formats.read.source import (
    CELL_PROBLEMS,
    CellBatch,
    Log,
    Origin,
    ParsedFile,
    SourceFile,
    refuse_changed,
)
from apps.engine.formats.read.spool import Spool
from apps.engine.formats.read.stored_types import drop_float_error, has_nanoseconds, narrow_time, split_exact
from apps.engine.formats.read.value_formats.dates import DateParser, TimeParser
from apps.engine.formats.read.value_formats.detect import Parses, ValueParser
from apps.engine.formats.read.value_formats.numbers import BooleanParser, NumberParser
from apps.engine.monitor import FileEvent, Monitor
from apps.engine.values.arrays import keep, positions
from apps.engine.values.casts import cast
from apps.engine.values.numbers import holds_nan

Format = Callable[[SourceFile, FileOptions, Log], AbstractContextManager[ParsedFile]]

# Imported lazily, so that a library is loaded only when a file needs it.
FORMATS = {
    "csv": "apps.engine.formats.read.delimited:open_delimited",
    "parquet": "apps.engine.formats.read.parquet:open_parquet",
    "xlsx": "apps.engine.formats.read.workbook:open_workbook",
}
JSON_FORMATS = {"jsonl": open_json_lines, "json": open_json}
# Delimited text has many extensions, so any extension but these is read as delimited text.
OTHER_FORMATS = {"xls", "xlsb", "ods", "xml", "zip", "bz2", "xz", "zst", "avro", "orc", "pdf"}
# The errors that can mean that a file was read as the wrong format.
UNREADABLE = {"damaged_file", "undecodable_file", "invalid_json", "unclosed_quote", "unsupported_file"}
# To guess types, delimited files up to this size in all are parsed once, and their rows kept on disk.
MAX_SPOOLED_BYTES = 250_000_000
DATE_KINDS = {Kind.DATE, Kind.TIME, Kind.TIMESTAMP, Kind.TIMESTAMPTZ}


@contextmanager
def open_files(
    files: Sequence[SourceFile],
    options: FileOptions,
    monitor: Monitor,
    *,
    connection: str,
    verify: Callable[[], None] = lambda: None,
    partitioned: bool = False,
) -> Iterator["FileReader"]:
    """Open files as one table. `verify` is called after the last row, and may still fail the read.

    With `partitioned`, a folder such as region=north adds a column.
    """
    with ExitStack() as stack:
        yield FileReader(files, options, monitor, connection, stack, verify, partitioned)


@dataclass(eq=False, repr=False)
class FileReader:
    _files: Sequence[SourceFile]
    _options: FileOptions
    _monitor: Monitor
    _connection: str
    _stack: ExitStack
    _verify: Callable[[], None]
    _partitioned: bool
    key: Sequence[str] = ()
    # If False, a cell such as #DIV/0! is read as text, so that every row that any step can load is seen.
    rejects_cells = True

    def __post_init__(self) -> None:
        self._spool = Spool(self._stack)
        self._columns: list[Column] = []
        self._read_as: dict[str, Column] = {}
        self._typed: set[str] = set()
        # For each option that was not set, the values that were detected in the files or their columns.
        self._detected: dict[str, set[str]] = defaultdict(set)
        self._names = self._read_names(ColumnNames())
        if alike := frozenset(self._names.alike):
            self._files = [replace(file, case_sensitive=alike) for file in self._files]
            self._names = self._read_names(ColumnNames(alike))
        self._names.follow_hints(self._options.hints, is_flattened=bool(self._options.flatten))
        self.folder_names = self._names.in_folders
        self.names: Sequence[str] = [*self._names.in_files, *self.folder_names]

    def _read_names(self, names: ColumnNames) -> ColumnNames:
        blank = []
        for file in self._files:
            with self._explaining(file), self._open(file) as parsed:
                if not parsed.is_empty_list:
                    blank.append(file.path)
                names.add(parsed, file.path, list(self._read_partition(file)))
        if blank and not names.in_files:
            raise StepError("empty_file", f"{blank[0]} holds no records. Check that it was written in full.")
        return names

    @contextmanager
    def _explaining(self, file: SourceFile) -> Iterator[None]:
        try:
            yield
        except StepError as error:
            if error.code not in UNREADABLE:
                raise
            raise find_mismatch(file, self._options.format or file.extension) or error from None

    @property
    def settled_options(self) -> dict[str, str]:
        """The detected options on which all rows so far agree. A later file may be ambiguous without them."""
        return {option: min(values) for option, values in self._detected.items() if len(values) == 1}

    def select(self, wanted: Mapping[str, Column | None]) -> list[Column]:
        for name in wanted if self._files else ():
            self._names.require(name, self._files[0].path)
        stated = {name: found for name in wanted if (found := self._names.find_stated(name))}
        self._typed = {name for name, column in stated.items() if column.kind is not Kind.TEXT}
        unbound = [name for name, target in wanted.items() if not target]
        fine = [name for name in unbound if name in stated and has_nanoseconds(stated[name])]
        stated |= self._narrow_times({name: stated[name] for name in fine})
        guessed = self._guess([name for name in unbound if name not in stated])
        self._columns = [
            replace(stated[name], name=name)
            if name in stated
            else guessed_column(name, guessed.get(name, Kind.TEXT))
            for name in wanted
        ]
        self._read_as = {column.name: wanted[column.name] or column for column in self._columns}
        return list(self._columns)

    def batches(self) -> Iterator[Batch]:
        # Leaving the reader closes the file, even if its batches were not all taken.
        return self._stack.enter_context(closing(self._read_files()))

    def _open(self, file: SourceFile, log: Log = lambda text: None) -> AbstractContextManager[ParsedFile]:
        self._monitor.check()
        if file.path in self._spool:
            return self._spool.replay(file.path, log)
        if file.records:
            parsed = parse_records(file, self._options, self._spool, "records", file.records)
            return nullcontext(replace(parsed, is_empty_list=True))
        name = self._options.format or file.extension
        if name in JSON_FORMATS:
            return nullcontext(JSON_FORMATS[name](file, self._options, self._spool))
        if self._options.flatten:
            message = f"`flatten` applies only to JSON, and {file.path} is not read as that."
            raise StepError("unknown_format", f"{message} Remove it, or set `format`.")
        if name in OTHER_FORMATS:
            message = f"{file.path} is in a format that cannot be read. Save it as CSV, or set `format`."
            raise StepError("unknown_format", message)
        opener: Format = resolve_name(FORMATS.get(name, FORMATS["csv"]))
        return opener(file, self._options, log)

    def _read_partition(self, file: SourceFile) -> dict[str, str | None]:
        return read_partition(file.path) if self._partitioned else {}

    def _pick(self, parsed: ParsedFile, file: SourceFile, names: Sequence[str]) -> Iterator[Batch]:
        """Yield the file's batches with only these columns, under exactly these names."""
        identify = self._names.identify
        own = {identify(name): name for name in parsed.names}
        fixed: dict[str, str | None] = dict.fromkeys(map(identify, self.folder_names))
        fixed |= {identify(name): value for name, value in self._read_partition(file).items()}
        keys = list(map(identify, names))
        for name, key in zip(names, keys, strict=True):
            if key not in own and key not in fixed and not parsed.sparse:
                raise refuse_missing(name, file.path)
        nulls = pa.array(self._options.null_values or [], pa.string())
        chosen = [own[key] for key in keys if key in own]
        for batch in parsed.read_only(chosen) if parsed.read_only else parsed.batches:
            self._monitor.check()
            count = len(batch.lines)
            columns = [
                batch.data[own[key]]
                if key in own
                else pa.repeat(pa.scalar(fixed.get(key), pa.string()), count)
                for key in keys
            ]
            if len(nulls):
                columns = [keep(column, pc.invert(pc.is_in(column, nulls))) for column in columns]
            data = pa.record_batch(columns, names) if names else batch.data.select([])
            if isinstance(batch, CellBatch):
                written = pa.repeat(pa.scalar(Origin.WRITTEN, pa.int8()), count)
                origins = [batch.origins[own[key]] if key in own else written for key in keys]
                marked = pa.record_batch(origins, names) if names else batch.origins.select([])
                picked = replace(batch, data=data, origins=marked)
                yield _reject_bad_cells(picked) if self.rejects_cells else picked
            else:
                yield replace(batch, data=data)

    def _narrow_times(self, columns: Mapping[str, Column]) -> dict[str, Column]:
        """Find nanosecond columns that hold only microseconds, as many do. Few databases keep nanoseconds."""
        left = {name: replace(column, fits_microseconds=True) for name, column in columns.items()}
        for file in self._files:
            if not left:
                break
            with self._open(file) as parsed:
                unusual = replace(parsed, read_only=parsed.read_unusual_times)
                for batch in self._pick(unusual, file, list(left)):
                    narrowed = {name: narrow_time(column, batch.data[name]) for name, column in left.items()}
                    if not (left := {name: column for name, column in narrowed.items() if column}):
                        break
        return left

    def _make_parsers(self, parsed: ParsedFile, path: str, name: str) -> dict[Kind, ValueParser]:
        place = self._options, path, name
        numbers = NumberParser(*place, suggests_decimal_comma=parsed.suggests_decimal_comma)
        return {
            **dict.fromkeys((Kind.INTEGER, Kind.DECIMAL, Kind.FLOAT), numbers),
            **dict.fromkeys((Kind.DATE, Kind.TIMESTAMP, Kind.TIMESTAMPTZ), DateParser(*place)),
            **dict.fromkeys((Kind.UUID, Kind.BINARY), ValueParser(*place)),
            Kind.TIME: TimeParser(*place),
            Kind.BOOLEAN: BooleanParser(*place),
        }

    def _guess(self, names: Sequence[str]) -> dict[str, Kind]:
        guesses = {name: TypeGuess() for name in names}
        for name in names:
            if self._names.is_quoted(name):
                guesses[name].kinds &= DATE_KINDS
        size = sum(file.size * (10 if file.compressed else 1) for file in self._files)
        for file in self._files:
            if not any(guess.kinds for guess in guesses.values()):
                break
            messages: list[str] = []
            with self._open(file, messages.append) as opened:
                is_kept = opened.is_slow or (
                    size <= MAX_SPOOLED_BYTES and not (opened.read_only or opened.sparse)
                )
                parsed = self._spool.record(file.path, opened, messages) if is_kept else opened
                for name, guess in guesses.items():
                    guess.start_file(self._make_parsers(parsed, file.path, name))
                for batch in self._pick(parsed, file, names):
                    for name, guess in guesses.items():
                        written, exact = split_exact(batch, name)
                        guess.add(written, batch.lines)
                        guess.add_exact(exact)
                    if not any(guess.is_open for guess in guesses.values()):
                        break
            for guess in guesses.values():
                guess.end_file()
        return {name: guess.kind for name, guess in guesses.items()}

    def _read_files(self) -> Generator[Batch, None, None]:
        for file in self._files:
            rows = 0
            with self._open(file, self._monitor.log) as parsed:
                parsers = self._choose_parsers(parsed, file.path)
                if parsed.close_separator:
                    self._detected["separator"].add(parsed.close_separator)
                for batch in self._pick(parsed, file, list(self._read_as)):
                    rows += len(batch.lines) + len(batch.rejects) + batch.skipped
                    yield self._normalize(
                        self._round(batch) if parsed.has_float_error else batch, parsers, file
                    )
            self._monitor.counts.files += 1
            self._monitor.counts.bytes += file.size
            self._monitor.file_events.append(FileEvent("read", self._connection, file.path, file.size, rows))
        self._verify()

    def _choose_parsers(self, parsed: ParsedFile, path: str) -> dict[str, ValueParser]:
        parsers = {}
        for name, target in self._read_as.items():
            if name not in self._typed and (
                parser := self._make_parsers(parsed, path, name).get(target.kind)
            ):
                if not holds_nan(target):
                    parser.null_words = (*parser.null_words, "nan")
                parsers[name] = parser
        return parsers

    def _round(self, batch: Batch) -> Batch:
        """Round a spreadsheet's numbers as it displays them, unless the target is text or a 64-bit float."""
        columns = batch.data.columns
        for index, (name, target) in enumerate(self._read_as.items()):
            if target.kind in (Kind.INTEGER, Kind.DECIMAL, Kind.OTHER) or target.bits < 64:
                written, exact = split_exact(batch, name)
                if (shown := drop_float_error(exact)) is not exact:
                    columns[index] = pc.coalesce(shown, written)
        return replace(batch, data=_replace_columns(batch.data, columns))

    def _normalize(self, batch: Batch, parsers: Mapping[str, ValueParser], file: SourceFile) -> Batch:
        for name, parser in parsers.items():
            reason = "The value is not a number with the `decimal_mark` that was set."
            if not parser.chosen:
                reason = "The value looks like an IP address. If it is a number, set `decimal_mark`."
            batch = reject_rows(
                batch, parser.find_misread(split_exact(batch, name)[0]), "invalid_number", reason, name
            )
        parses = {name: _read_cells(parser, batch, name) for name, parser in parsers.items()}
        if ambiguous := {name: parser for name, parser in parsers.items() if parser.needs_evidence}:
            self._look_ahead(file, ambiguous)
        columns = []
        for column, values in zip(self._columns, batch.data.columns, strict=True):
            if column.name in self._typed:
                if column.kind is Kind.BOOLEAN:
                    values = pc.utf8_slice_codeunits(keep(values, pc.not_equal(values, "")), 0, 1)
            elif column.name in parsers:
                parser = parsers[column.name]
                values = parses[column.name][parser.choose()]
                if fmt := parser.find_detected():
                    self._detected[parser.option].add(fmt)
                if (exact := split_exact(batch, column.name)[1]).null_count < len(exact):
                    values = exact if values.null_count == len(values) else pc.coalesce(exact, values)
            elif self._read_as[column.name].kind is not Kind.TEXT:
                values = keep(values, pc.not_equal(values, ""))
            if column.kind is not Kind.TEXT and column.name not in self._typed:
                # Later code trusts the values of an inferred kind to be canonical.
                made = cast(values, Column(column.name), column)
                if made.problems:
                    raise refuse_changed(file.path)
                values = made.values
            columns.append(values)
        data = _replace_columns(batch.data, columns)
        return Batch(data, batch.lines, batch.file, batch.rejects, skipped=batch.skipped)

    def _look_ahead(self, file: SourceFile, parsers: Mapping[str, ValueParser]) -> None:
        """Read the file again, only as far as is needed to resolve each column's ambiguous format."""
        with self._open(file) as parsed:
            for batch in self._pick(parsed, file, list(parsers)):
                for name, parser in parsers.items():
                    if parser.needs_evidence:
                        _read_cells(parser, batch, name)
                if not any(parser.needs_evidence for parser in parsers.values()):
                    return
        for parser in parsers.values():
            parser.seen_all = True


def _replace_columns(data: pa.RecordBatch, columns: list[pa.StringArray]) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays(columns, schema=data.schema) if columns else data


def _read_cells(parser: ValueParser, batch: Batch, name: str) -> Parses:
    written, typed = split_exact(batch, name)
    parser.note_typed(typed)
    return parser.read(written, batch.lines)


def _reject_bad_cells(batch: Batch) -> Batch:
    for name in batch.data.schema.names:
        assert isinstance(batch, CellBatch)
        for origin in pc.unique(batch.origins[name]).to_pylist():
            assert isinstance(batch, CellBatch)
            if problem := CELL_PROBLEMS.get(origin):
                bad = positions(pc.and_(pc.equal(batch.origins[name], origin), batch.data[name].is_valid()))
                batch = reject_rows(batch, bad, problem.code, problem.reason, name)
    return batch
