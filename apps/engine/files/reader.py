"""Reads some files as one table."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Batch, Column, Kind, fold_name
from apps.engine.connectors.reader import Reader
from apps.engine.definition.files import FileOptions
from apps.engine.errors import StepError
from apps.engine.files.body import reject_rows
from apps.engine.files.delimited import open_delimited
from apps.engine.files.guess import Guess, guessed_column
from apps.engine.files.source import Sheet, SourceFile
from apps.engine.files.spellings.dates import DateSpeller, TimeSpeller
from apps.engine.files.spellings.numbers import BooleanSpeller, NumberSpeller
from apps.engine.files.spellings.speller import Speller
from apps.engine.monitor import FileEvent, Monitor
from apps.engine.values.arrays import keep
from apps.engine.values.casts import cast

Log = Callable[[str], None]
Format = Callable[[SourceFile, FileOptions, Log], AbstractContextManager[Sheet]]

FORMATS: dict[str, Format] = {"csv": open_delimited, "tsv": open_delimited}
# Delimited text goes by many names, so any other file is taken to be that.
OTHER_FORMATS = {
    "json",
    "jsonl",
    "ndjson",
    "parquet",
    "xlsx",
    "xls",
    "xlsm",
    "ods",
    "xml",
    "zip",
    "bz2",
    "xz",
}


@contextmanager
def open_files(
    files: Sequence[SourceFile], options: FileOptions, monitor: Monitor, *, connection: str
) -> Iterator[Reader]:
    with ExitStack() as stack:
        yield _FileReader(files, options, monitor, connection, stack)


class _FileReader:
    key: Sequence[str] = ()

    def __init__(
        self,
        files: Sequence[SourceFile],
        options: FileOptions,
        monitor: Monitor,
        connection: str,
        stack: ExitStack,
    ) -> None:
        self._files = files
        self._options = options
        self._monitor = monitor
        self._connection = connection
        self._stack = stack
        self._columns: list[Column] = []
        self._read_as: dict[str, Kind] = {}
        # For each set of folded names, the first file that has it.
        self._headers: dict[frozenset[str], str] = {}
        names: dict[str, str] = {}
        for file in files:
            with self._open(file) as sheet:
                self._headers.setdefault(frozenset(map(fold_name, sheet.names)), file.path)
                for name in sheet.names:
                    names.setdefault(fold_name(name), name)
        self.names: Sequence[str] = list(names.values())

    def select(self, wanted: Mapping[str, Column | None]) -> list[Column]:
        for header, path in self._headers.items():
            for name in wanted:
                if fold_name(name) not in header:
                    raise _refuse_missing(name, path)
        guessed = self._guess([name for name, target in wanted.items() if target is None])
        self._read_as = {name: target.kind if target else guessed[name] for name, target in wanted.items()}
        self._columns = [guessed_column(name, guessed.get(name, Kind.TEXT)) for name in wanted]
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
        return FORMATS.get(name, open_delimited)(file, self._options, log)

    def _pick(self, sheet: Sheet, path: str, names: Sequence[str]) -> Iterator[Batch]:
        """The sheet's batches with just these columns, under these spellings."""
        places = {fold_name(name): index for index, name in enumerate(sheet.names)}
        for name in names:
            if fold_name(name) not in places:
                raise _refuse_missing(name, path)
        nulls = pa.array(self._options.null_values or [], pa.string())
        for batch in sheet.batches:
            self._monitor.check()
            data = batch.data.select([places[fold_name(name)] for name in names]).rename_columns(names)
            if len(nulls) and names:
                data = pa.record_batch([keep(c, pc.invert(pc.is_in(c, nulls))) for c in data.columns], names)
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
        for file in self._files:
            if not any(guess.kinds for guess in guesses.values()):
                break
            with self._open(file) as sheet:
                for name, guess in guesses.items():
                    guess.start_file(self._make_spellers(sheet, file.path, name))
                for batch in self._pick(sheet, file.path, names):
                    for name, guess in guesses.items():
                        guess.add(batch.data[name], batch.lines)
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
                    if (speller := self._make_spellers(sheet, file.path, name).get(kind))
                }
                for batch in self._pick(sheet, file.path, list(self._read_as)):
                    rows += len(batch.lines) + len(batch.rejects)
                    yield self._respell(batch, spellers, file)
            self._monitor.counts.files += 1
            self._monitor.counts.bytes += file.size
            self._monitor.file_events.append(FileEvent("read", self._connection, file.path, file.size, rows))

    def _respell(self, batch: Batch, spellers: Mapping[str, Speller], file: SourceFile) -> Batch:
        for name, speller in spellers.items():
            reason = "The value is not a number with the `decimal_mark` that was set."
            batch = reject_rows(batch, speller.find_misread(batch.data[name]), "invalid_number", reason, name)
        readings = {name: speller.read(batch.data[name], batch.lines) for name, speller in spellers.items()}
        if doubtful := {name: speller for name, speller in spellers.items() if speller.needs_evidence}:
            self._look_ahead(file, doubtful)
        data = batch.data
        for index, column in enumerate(self._columns):
            values = data.column(index)
            if column.name in spellers:
                values = readings[column.name][spellers[column.name].choose()]
            elif self._read_as[column.name] is not Kind.TEXT:
                values = keep(values, pc.not_equal(values, ""))
            if column.kind is not Kind.TEXT:
                # A guessed kind is a promise that the values are canonical.
                made = cast(values, Column(column.name), column)
                if made.problems:
                    message = f"{file.path} changed while it was being read. Run again when it is complete."
                    raise StepError("file_changed", message, transient=True)
                values = made.values
            data = data.set_column(index, column.name, values)
        return replace(batch, data=data)

    def _look_ahead(self, file: SourceFile, spellers: Mapping[str, Speller]) -> None:
        """Read the file again, only as far as it takes to find what settles each column."""
        with self._open(file) as sheet:
            for batch in self._pick(sheet, file.path, list(spellers)):
                for name, speller in spellers.items():
                    if speller.needs_evidence:
                        speller.read(batch.data[name], batch.lines)
                if not any(speller.needs_evidence for speller in spellers.values()):
                    return
        for speller in spellers.values():
            speller.seen_all = True


def _refuse_missing(name: str, path: str) -> StepError:
    return StepError("missing_column", f"Column `{name}` is missing from {path}. Check the header row.")
