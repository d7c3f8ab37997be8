"""Writes a target file as a draft. The store's ledger publishes it when the step commits."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from pkgutil import resolve_name

from apps.engine.columns import Batch, Column, Kind, fold_name
from apps.engine.connectors import connect
from apps.engine.connectors.reader import Reader
from apps.engine.connectors.store import FileStore
from apps.engine.definition.copy import CopySpec, TargetSpec
from apps.engine.definition.files import FileOptions, find_format
from apps.engine.errors import StepError
from apps.engine.formats.read import SourceFile, open_files
from apps.engine.formats.read.empty_rows import attach_empty_row_notes, note_empty_rows
from apps.engine.formats.write.writer import Writer
from apps.engine.job import Job
from apps.engine.load.deletes import refuse_empty_source
from apps.engine.load.fingerprint import Fingerprint
from apps.engine.load.rejects import Rejects
from apps.engine.monitor import FileEvent, Monitor
from apps.engine.transform.reader import TransformedReader

WRITERS = {
    "csv": "apps.engine.formats.write.delimited:DelimitedWriter",
    "tsv": "apps.engine.formats.write.delimited:DelimitedWriter",
    "jsonl": "apps.engine.formats.write.jsonlines:JsonLinesWriter",
    "parquet": "apps.engine.formats.write.parquet:ParquetWriter",
}


def load_file(
    reader: Reader, store: FileStore, spec: CopySpec, job: Job, fingerprint: Fingerprint | None
) -> None:
    """Write a copy's rows to its target file. Call this inside `ledger.writing`."""
    path, counts = spec.target.path, job.monitor.counts
    assert path is not None
    ledger, name = store.open_ledger(), store.locate(path)
    reader = TransformedReader(reader, spec, job)
    if len(set(map(fold_name, reader.names))) < len(reader.names):
        message = "Two of the source's columns have the same name, if letter case is ignored."
        raise StepError("repeated_column", f"{message} `rename` or `exclude` one of them.")
    rejects = Rejects(job, spec.max_error_percent, reader.redact)

    def count(batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            yield batch
            counts.loaded += len(batch.lines)
            counts.inserted += len(batch.lines)

    with store.calling(path, writing=True):
        old = _find_old(store, path)
        appending = spec.target.mode == "append"
        [kept] = attach_empty_row_notes(store, [old]) if old and appending else [None]
        writer = _make_writer(store, spec.target, path, reader.names, kept)
        columns = _select(reader, writer)
        if not old and writer.keeps_types and reader.lacks_types(columns):
            job.monitor.log(f"{spec.source.label} has no rows to infer types from, so {path} is not written.")
            ledger.cancel_change(name)
            return
        with ledger.draft(name) as stream:
            batches = fingerprint.watch(reader, reader.batches()) if fingerprint else reader.batches()
            writer.write(stream, count(rejects.sift(writer.reject_unfit(batches, columns))), columns)
            size = stream.tell()
        rejects.conclude()
        _check_target_is_not_source(rejects.files, store.address(name), spec, job)
        if old and not counts.loaded and not (spec.allow_empty and not appending):
            if not appending and _has_rows(old, spec.target):
                raise refuse_empty_source("the source", path)
            ledger.cancel_change(name)
            return
        if writer.has_empty_rows:
            job.monitor.log(f"{path} has rows with no value. Read it elsewhere with `empty_rows: load`.")
        if (writer.has_empty_rows or writer.has_stray_rows) and not job.is_test_run:
            note_empty_rows(store, size, writer.digest, are_data=not writer.has_stray_rows)
    counts.files += 1
    counts.bytes += size
    ledger.report_on_commit(FileEvent("written", store.endpoint.name, path, size, counts.loaded))


def _select(reader: TransformedReader, writer: Writer) -> list[Column]:
    wanted = dict(zip(reader.names, writer.list_target_columns(), strict=True))
    columns = reader.select(wanted)
    if arrays := writer.list_json_arrays(columns):
        columns = reader.select(wanted | {name: Column(name, Kind.JSON) for name in arrays})
    writer.guessed = set(filter(reader.is_guessed, reader.names))
    return columns


def list_file_columns(store: FileStore, target: TargetSpec) -> list[str] | None:
    """Return a target file's columns, or None if it is missing or unreadable. Needs `ledger.writing`."""
    assert target.path is not None
    with store.calling(target.path):
        if old := _find_old(store, target.path):
            with suppress(StepError), _open_without_detection(old, target) as reader:
                return list(reader.names)
    return None


def empty_file(store: FileStore, target: TargetSpec) -> None:
    """Remove a target file's rows and keep its columns. Call this inside `ledger.writing`."""
    assert target.path is not None
    with store.calling(target.path, writing=True):
        if old := _find_old(store, target.path):
            with store.open_ledger().draft(store.locate(target.path)) as stream:
                _make_writer(store, target, target.path, [], old).write_empty(stream)
                event = FileEvent("written", store.endpoint.name, target.path, stream.tell(), 0)
            store.open_ledger().report_on_commit(event)


def holds_rows(store: FileStore, target: TargetSpec) -> bool:
    assert target.path is not None
    with store.calling(target.path):
        old = _find_old(store, target.path)
        return bool(old and _has_rows(old, target))


def _check_target_is_not_source(read: Collection[str], address: str, spec: CopySpec, job: Job) -> None:
    """Refuse a target that is also a source, as its rows would double, unless it replaces only itself."""
    if not spec.source.path or job.reload or (spec.target.mode == "replace" and len(read) == 1):
        return
    with connect(job.endpoints[spec.source.connection]) as source:
        if isinstance(source, FileStore) and address in map(source.address, filter(None, read)):
            message = f"{spec.target.path} is one of the files being read, so its rows would double."
            raise StepError("target_is_source", f"{message} Write to another folder, or narrow the `path`.")


def _find_old(store: FileStore, path: str) -> SourceFile | None:
    name = store.locate(path)
    found = store.open_ledger().begin_change(name)
    return (
        SourceFile(path, found.size, partial(store.open, name), check=store.monitor.check)
        if found and found.size
        else None
    )


def _make_writer(
    store: FileStore, target: TargetSpec, path: str, names: Sequence[str], old: SourceFile | None
) -> Writer:
    if not (known := WRITERS.get(target.format or find_format(path))):
        message = f"The name {path} says no format. End it with .csv, .tsv, .jsonl or .parquet."
        raise StepError("unknown_format", message)
    writer: Writer = resolve_name(known)(path, target, names, old, store.monitor.check)
    return writer


def _open_without_detection(file: SourceFile, target: TargetSpec) -> AbstractContextManager[Reader]:
    options = FileOptions(
        format=target.format, separator=target.separator, header_line=1, skip_rows=0, footer_rows=0
    )
    return open_files([file], options, Monitor(), connection="")


def _has_rows(file: SourceFile, target: TargetSpec) -> bool:
    try:
        with _open_without_detection(file, target) as reader:
            reader.select({name: Column(name) for name in reader.names})
            return any(len(batch.lines) or batch.rejects for batch in reader.batches())
    except StepError as error:
        return error.code != "empty_file"
