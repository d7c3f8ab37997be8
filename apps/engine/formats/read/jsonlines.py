"""JSON Lines: one record on each line. A line that cannot be parsed is rejected alone."""

import re
from collections.abc import Generator
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from apps.engine.columns import Reject
from apps.engine.definition.files import FileOptions
from apps.engine.formats.read.json_records import BATCH_ROWS, BLOCK_BYTES, Records, split_records
from apps.engine.formats.read.jsondocument import open_json
from apps.engine.formats.read.records import parse_records
from apps.engine.formats.read.source import ParsedFile, SourceFile, open_bytes
from apps.engine.formats.read.spool import Spool
from apps.engine.formats.read.text import TextFile
from apps.engine.values.json_marks import is_too_deep, mark_too_deep, pack_texts
from apps.engine.values.json_text import TOO_DEEP, find_invalid, is_python_json

_ARRAY_OF_RECORDS = re.compile(rb"(?:\xef\xbb\xbf)?\s*\[\s*\{")
_PADDING = " \t\ufeff\x1a\x1e"
_REASONS = {
    "too_deep": f"The record is {TOO_DEEP}.",
    "invalid_json": "The line is not valid JSON. If records span several lines, set `format: json`.",
}


def open_json_lines(file: SourceFile, options: FileOptions, spool: Spool) -> ParsedFile:
    if "is array" not in file.scans:
        with open_bytes(file) as stream:
            file.scans["is array"] = bool(_ARRAY_OF_RECORDS.match(stream.read(1000)))
    if file.scans["is array"]:
        return open_json(file, options, spool)
    parsed = parse_records(file, options, spool, ("jsonl", options.encoding), partial(_read, file, options))
    return replace(parsed, is_empty_list=False)  # A file without lines may have been cut short.


def _read(file: SourceFile, options: FileOptions) -> Generator[Records, None, None]:
    with open_bytes(file) as stream:
        text = TextFile(stream, file.path, options.encoding)
        number = 1
        while lines := text.read(BLOCK_BYTES).encode().splitlines():
            for start in range(0, len(lines), BATCH_ROWS):
                file.check()
                yield _parse(lines[start : start + BATCH_ROWS], file.path, number + start)
            number += len(lines)


def _parse(lines: list[bytes], path: str, first_number: int) -> Records:
    numbers = np.arange(len(lines)) + first_number
    if not all(lines):
        numbers, lines = numbers[np.fromiter(map(bool, lines), np.bool_)], list(filter(None, lines))
    is_kept = np.ones(len(lines), np.bool_)
    rejects = []

    def reject(index: int, code: str) -> None:
        if line := lines[index].decode().strip(_PADDING):
            rejects.append(Reject(code, _REASONS[code], "", line, path, int(numbers[index])))
        is_kept[index], lines[index] = False, b""

    for index in find_invalid(lines):
        line = lines[index].decode().strip(_PADDING)
        if line and is_python_json(line):
            lines[index] = line.encode()
        else:
            reject(index, "too_deep" if is_too_deep(lines[index]) else "invalid_json")
    texts = pack_texts(lines)
    for index in np.flatnonzero(mark_too_deep(texts)).tolist():
        reject(index, "too_deep")
    kept = texts if is_kept.all() else texts.filter(pa.array(is_kept))
    return split_records(kept, numbers[is_kept], path, rejects)
