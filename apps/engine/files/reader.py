"""Reads some files as one table."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from pkgutil import resolve_name

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Batch, Column, Kind, fold_name
from apps.engine.connectors.reader import Reader
from apps.engine.definition.files import FileOptions
from apps.engine.errors import StepError
from apps.engine.files.body import reject_rows
from apps.engine.files.guess import Guess, guessed_column
from apps.engine.files.source import FAULTY, CellBatch, Log, Sheet, SourceFile
from apps.engine.files.spellings.dates import DateSpeller, TimeSpeller
from apps.engine.files.spellings.numbers import BooleanSpeller, NumberSpeller
from apps.engine.files.spellings.speller import Readings, Speller
from apps.engine.files.stated import agree, split_exact
from apps.engine.monitor import FileEvent, Monitor
from apps.engine.values.arrays import keep, positions
from apps.engine.values.casts import cast

Format = Callable[[SourceFile, FileOptions, Log], AbstractContextManager[Sheet]]

# Named and not imported, so that a library is loaded only when a file needs it.
FORMATS = {
    "csv": "apps.engine.files.delimited:open_delimited",
    "jsonl": "apps.engine.files.jsonlines:open_json_lines",
    "json": "apps.engine.files.jsondocument:open_json",
    "parquet": "apps.engine.files.parquet:open_parquet",
    "xlsx": "apps.engine.files.workbook:open_workbook",
}
# Delimited text goes by many names, so any file but these is taken to be that.
OTHER_FORMATS = {"xls", "xlsb", "ods", "xml", "zip", "bz2", "xz", "zst", "avro", "orc", "pdf"}
DATE_KINDS = {Kind.DATE, Kind.TIME, Kind.TIMESTAMP, Kind.TIMESTAMPTZ}


@contextmanager
def open_files(
    files: Sequence[SourceFile],
    options: FileOptions,
    monitor: Monitor,
    *,
    connection: str,
    verify: Callable[[], None] = lambda: None,
) -> Iterator[Reader]:
    """`verify` is called after the last row, and may still fail the read."""
    with ExitStack() as stack:
        yield _FileReader(files, options, monitor, connection, stack, verify)


class _FileReader:
    key: Sequence[str] = ()

    def __init__(
        self,
        files: Sequence[SourceFile],
        options: FileOptions,
        monitor: Monitor,
        connection: str,
        stack: ExitStack,
        verify: Callable[[], None],
    ) -> None:
        self._files = files
        self._options = options
        self._monitor = monitor
        self._connection = connection
        self._stack = stack
        self._verify = verify
        self._columns: list[Column] = []
        self._read_as: dict[str, Kind] = {}
        self._typed: set[str] = set()
        # For each set of folded names, the first file that has it.
        self._headers: dict[frozenset[str], str] = {}
        names: dict[str, str] = {}
        # For each folded name, the column that each file states, or None.
        self._stated: dict[str, set[Column | None]] = {}
        self._quoted: set[str] = set()
        blank = []
        for file in files:
            with self._open(file) as sheet:
                if not sheet.is_empty_list:
                    blank.append(file.path)
                if not sheet.sparse:
                    self._headers.setdefault(frozenset(map(fold_name, sheet.names)), file.path)
                self._quoted.update(map(fold_name, sheet.quoted))
                for name in sheet.names:
                    names.setdefault(fold_name(name), name)
                    stated = replace(sheet.columns[name], name="") if name in sheet.columns else None
                    self._stated.setdefault(fold_name(name), set()).add(stated)
        if blank and not names:
            raise StepError("empty_file", f"{blank[0]} holds no records. Check that it was written in full.")
        self.names: Sequence[str] = list(names.values())

    def select(self, wanted: Mapping[str, Column | None]) -> list[Column]:
        for header, path in self._headers.items():
            for name in wanted:
                if fold_name(name) not in header:
                    raise _refuse_missing(name, path)
        for name in wanted:
            if self._files and fold_name(name) not in self._stated:
                raise _refuse_missing(name, self._files[0].path)
        stated = {
            name: found for name in wanted if (found := agree(self._stated.get(fold_name(name), set())))
        }
        self._typed = {name for name, column in stated.items() if column.kind is not Kind.TEXT}
        guessed = self._guess([name for name, target in wanted.items() if not target and name not in stated])
        self._columns = [
            replace(stated[name], name=name)
            if name in stated
            else guessed_column(name, guessed.get(name, Kind.TEXT))
            for name in wanted
        ]
        self._read_as = {column.name: (wanted[column.name] or column).kind for column in self._columns}
        return list(self._columns)

    def batches(self) -> Iterator[Batch]:
        # Leaving the reader closes the file, even if its batches were not all taken.
        return self._stack.enter_context(closing(self._read_files()))

    def _open(self, file: SourceFile, log: Log = lambda text: None) -> AbstractContextManager[Sheet]:
        self._monitor.check()
        name = self._options.format or file.extension
        if name in OTHER_FORMATS:
            message = f"{file.path} is in a format that cannot be read. Save it as CSV, or set `format`."
            raise StepError("unknown_format", message)
        opener: Format = resolve_name(FORMATS.get(name, FORMATS["csv"]))
        return opener(file, self._options, log)

    def _pick(self, sheet: Sheet, path: str, names: Sequence[str]) -> Iterator[Batch]:
        """The sheet's batches with just these columns, under these spellings."""
        places = {fold_name(name): index for index, name in enumerate(sheet.names)}
        for name in names:
            if fold_name(name) not in places and not sheet.sparse:
                raise _refuse_missing(name, path)
        chosen = [places.get(fold_name(name)) for name in names]
        nulls = pa.array(self._options.null_values or [], pa.string())
        for batch in sheet.batches:
            self._monitor.check()
            absent = pa.nulls(len(batch.lines), pa.string())
            columns = [absent if place is None else batch.data.column(place) for place in chosen]
            if len(nulls):
                columns = [keep(column, pc.invert(pc.is_in(column, nulls))) for column in columns]
            data = pa.record_batch(columns, names) if names else batch.data.select([])
            if isinstance(batch, CellBatch):
                origins = [
                    absent.cast(pa.int8()) if place is None else batch.origins[sheet.names[place]]
                    for place in chosen
                ]
                yield _reject_faulty(replace(batch, data=data, origins=pa.record_batch(origins, names)))
            else:
                yield replace(batch, data=data)

    def _make_spellers(self, sheet: Sheet, path: str, name: str) -> dict[Kind, Speller]:
        place = self._options, path, name
        numbers = NumberSpeller(*place, hints_decimal_comma=sheet.hints_decimal_comma)
        return {
            **dict.fromkeys((Kind.INTEGER, Kind.DECIMAL, Kind.FLOAT), numbers),
            **dict.fromkeys((Kind.DATE, Kind.TIMESTAMP, Kind.TIMESTAMPTZ), DateSpeller(*place)),
            **dict.fromkeys((Kind.UUID, Kind.BINARY), Speller(*place)),
            Kind.TIME: TimeSpeller(*place),
            Kind.BOOLEAN: BooleanSpeller(*place),
        }

    def _guess(self, names: Sequence[str]) -> dict[str, Kind]:
        guesses = {name: Guess() for name in names}
        for name in names:
            if fold_name(name) in self._quoted:
                guesses[name].kinds &= DATE_KINDS
        for file in self._files:
            if not any(guess.kinds for guess in guesses.values()):
                break
            with self._open(file) as sheet:
                for name, guess in guesses.items():
                    guess.start_file(self._make_spellers(sheet, file.path, name))
                for batch in self._pick(sheet, file.path, names):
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
            with self._open(file, self._monitor.log) as sheet:
                spellers = {
                    name: speller
                    for name, kind in self._read_as.items()
                    if name not in self._typed
                    and (speller := self._make_spellers(sheet, file.path, name).get(kind))
                }
                for batch in self._pick(sheet, file.path, list(self._read_as)):
                    rows += len(batch.lines) + len(batch.rejects) + batch.skipped
                    yield self._respell(batch, spellers, file)
            self._monitor.counts.files += 1
            self._monitor.counts.bytes += file.size
            self._monitor.file_events.append(FileEvent("read", self._connection, file.path, file.size, rows))
        self._verify()

    def _respell(self, batch: Batch, spellers: Mapping[str, Speller], file: SourceFile) -> Batch:
        for name, speller in spellers.items():
            reason = "The value is not a number with the `decimal_mark` that was set."
            batch = reject_rows(
                batch, speller.find_misread(split_exact(batch, name)[0]), "invalid_number", reason, name
            )
        readings = {name: _read_cells(speller, batch, name) for name, speller in spellers.items()}
        if doubtful := {name: speller for name, speller in spellers.items() if speller.needs_evidence}:
            self._look_ahead(file, doubtful)
        data = batch.data
        for index, column in enumerate(self._columns):
            values = data.column(index)
            if column.name in self._typed:
                if column.kind is Kind.BOOLEAN:
                    values = pc.utf8_slice_codeunits(keep(values, pc.not_equal(values, "")), 0, 1)
            elif column.name in spellers:
                values = readings[column.name][spellers[column.name].choose()]
                if isinstance(batch, CellBatch):
                    values = pc.coalesce(split_exact(batch, column.name)[1], values)
            elif self._read_as[column.name] is not Kind.TEXT:
                values = keep(values, pc.not_equal(values, ""))
            if column.kind is not Kind.TEXT and column.name not in self._typed:
                # A guessed kind is a promise that the values are canonical.
                made = cast(values, Column(column.name), column)
                if made.problems:
                    message = f"{file.path} changed while it was being read. Run again when it is complete."
                    raise StepError("file_changed", message, transient=True)
                values = made.values
            data = data.set_column(index, column.name, values)
        return Batch(data, batch.lines, batch.file, batch.rejects, skipped=batch.skipped)

    def _look_ahead(self, file: SourceFile, spellers: Mapping[str, Speller]) -> None:
        """Read the file again, only as far as it takes to find what settles each column."""
        with self._open(file) as sheet:
            for batch in self._pick(sheet, file.path, list(spellers)):
                for name, speller in spellers.items():
                    if speller.needs_evidence:
                        _read_cells(speller, batch, name)
                if not any(speller.needs_evidence for speller in spellers.values()):
                    return
        for speller in spellers.values():
            speller.seen_all = True


def _read_cells(speller: Speller, batch: Batch, name: str) -> Readings:
    written, typed = split_exact(batch, name)
    speller.note_typed(typed)
    return speller.read(written, batch.lines)


def _reject_faulty(batch: Batch) -> Batch:
    for name in batch.data.schema.names:
        assert isinstance(batch, CellBatch)
        faulty = positions(pc.and_(pc.equal(batch.origins[name], FAULTY), batch.data[name].is_valid()))
        reason = "The cell holds a formula's error. Mend it, or list the error in `null_values`."
        batch = reject_rows(batch, faulty, "cell_error", reason, name)
    return batch


def _refuse_missing(name: str, path: str) -> StepError:
    return StepError("missing_column", f"Column `{name}` is missing from {path}. Check the header row.")
