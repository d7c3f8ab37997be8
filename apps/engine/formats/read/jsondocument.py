"""A JSON document that holds an array of records. Only a block of records is in memory at a time."""

from collections.abc import Generator, Iterator

import numpy as np

from apps.engine.columns import fold_name
from apps.engine.definition.files import FileOptions
from apps.engine.errors import StepError
from apps.engine.formats.read.json_records import BATCH_ROWS, BLOCK_BYTES, Records, split_records
from apps.engine.formats.read.json_stream import JsonStream, Run
from apps.engine.formats.read.records import parse_records
from apps.engine.formats.read.source import ParsedFile, SourceFile, open_bytes
from apps.engine.formats.read.spool import Spool
from apps.engine.values.json_marks import pack_texts

# As the value of `records`, this means that each top-level value is a record.
TOP = "."
MAX_CHOICES = 10


def open_json(file: SourceFile, options: FileOptions, spool: Spool) -> ParsedFile:
    variant = "json", options.encoding, options.records
    if (variant, "key") not in file.scans:
        with open_bytes(file) as stream:
            document = JsonStream(stream, file, options.encoding)
            file.scans[variant, "key"] = options.records or _find_records(document, file.path)

    def read() -> Generator[Records, None, None]:
        with open_bytes(file) as stream:
            document = JsonStream(stream, file, options.encoding)
            for texts, lines in _join(_read(document, file.scans[variant, "key"], file.path)):
                yield split_records(pack_texts(texts), np.array(lines), file.path)

    return parse_records(file, options, spool, variant, read)


def _join(runs: Iterator[Run]) -> Iterator[Run]:
    """Put short runs together, until they fill at least half a batch."""
    texts: list[bytes] = []
    lines: list[int] = []
    size = 0
    for more_texts, more_lines in runs:
        texts += more_texts
        lines += more_lines
        size += sum(map(len, more_texts))
        if 2 * len(texts) >= BATCH_ROWS or 2 * size >= BLOCK_BYTES:
            yield texts, lines
            texts, lines, size = [], [], 0
    if texts:
        yield texts, lines


def _find_records(document: JsonStream, path: str) -> str:
    """Return the key of the records, or "" if they are in a top-level array."""
    if document.peek() != b"{":
        return ""
    arrays: list[str] = []
    others = False
    for keys in _walk_objects(document):
        if document.peek() != b"[":
            others = True
            document.skip()
        elif document.skip_array() in (b"{", b""):
            arrays = [*arrays[:MAX_CHOICES], ".".join(keys)]
    if document.peek() or (others and not arrays):
        return TOP
    if len(arrays) == 1 and not others:
        return arrays[0]
    choices = " or ".join(f"`{key[:100]}`" for key in arrays) or "the key of an array of records"
    raise StepError(
        "ambiguous_records",
        f'{path} holds an object, not an array. Set `records` to {choices}, or to "{TOP}" if the '
        "whole object is one record.",
    )


def _walk_objects(document: JsonStream, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """Go into the next value, and yield the keys of each array or scalar, which the caller takes."""
    if document.peek() != b"{":
        yield keys
        return
    for key in document.enter_object():
        yield from _walk_objects(document, (*keys, key))


def _read(document: JsonStream, key: str, path: str) -> Iterator[Run]:
    if not document.peek():
        raise document.refuse_syntax()
    wanted, found = fold_name(key), key == TOP

    def search(keys: tuple[str, ...]) -> Iterator[Run]:
        nonlocal found
        first, name = document.peek(), fold_name(".".join(keys))
        if first == b"[" and name == wanted:
            found = True
            yield from document.take_array()
        elif first == b"[" and wanted.startswith(fold_name(".".join((*keys, "[]")))):
            for _ in document.enter_array():
                yield from search((*keys, "[]"))
        elif first == b"{" and wanted.startswith(name):
            for inner in document.enter_object():
                yield from search((*keys, inner))
        else:
            document.skip()

    while first := document.peek():
        if key == TOP:
            yield document.take_run()
        elif key or first == b"[":
            yield from search(())
        else:
            if first != b"{":
                document.skip()  # It may not be JSON at all.
            message = f"Line {document.line} of {path} is outside the array of records."
            raise StepError("invalid_json", f"{message} Move it inside, or remove it.")
    if not found:
        raise StepError("missing_records", f"{path} has no array at `{key}`. Check `records`.")
