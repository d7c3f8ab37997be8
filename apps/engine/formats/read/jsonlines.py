"""JSON Lines: one record on each line. A line that cannot be parsed is rejected alone."""

import io
import json
import re
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from decimal import Decimal
from itertools import accumulate

from apps.engine.columns import Reject
from apps.engine.definition.files import FileOptions
from apps.engine.formats.read.jsondocument import open_json
from apps.engine.formats.read.records import (
    MAX_NESTING,
    JsonObject,
    Record,
    check_record,
    dump,
    parse_records,
)
from apps.engine.formats.read.source import Log, ParsedFile, SourceFile, open_bytes
from apps.engine.formats.read.text import TextFile

BLOCK_CHARACTERS = 500_000
decode = json.JSONDecoder(parse_float=Decimal, parse_constant=Decimal, object_pairs_hook=JsonObject).decode
_ARRAY_OF_RECORDS = re.compile(rb"(?:\xef\xbb\xbf)?\s*\[\s*\{")
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


@contextmanager
def open_json_lines(file: SourceFile, options: FileOptions, log: Log) -> Iterator[ParsedFile]:
    with ExitStack() as stack:
        with open_bytes(file) as stream:
            is_array = _ARRAY_OF_RECORDS.match(stream.read(1000))
        if is_array:
            yield stack.enter_context(open_json(file, options, log))
            return
        yield parse_records(
            file,
            options,
            ("jsonl", options.encoding),
            lambda: stack.enter_context(closing(_read(file, options))),
        )


def _read(file: SourceFile, options: FileOptions) -> Generator[Record, None, None]:
    with open_bytes(file) as stream:
        text = TextFile(stream, file.path, options.encoding)
        number = 0
        while block := text.read(BLOCK_CHARACTERS):
            file.check()
            for line in io.StringIO(block, newline=""):
                number += 1
                if line := line.strip(" \t\r\n\ufeff\x1a\x1e"):
                    yield number, len(line), parse_line(line, file.path, number)


def is_too_deep(line: str) -> bool:
    if line.count("{") + line.count("[") <= MAX_NESTING:
        return False
    brackets = re.finditer(r"[][{}]", _STRING.sub("", line))
    return any(depth > MAX_NESTING for depth in accumulate(1 if b[0] in "[{" else -1 for b in brackets))


def parse_line(line: str, path: str, number: int) -> JsonObject | Reject:
    if is_too_deep(line):
        reason = f"The record is nested deeper than the limit of {MAX_NESTING} levels."
        return Reject("too_deep", reason, "", line, path, number)
    try:
        value = decode(line)
        if _SURROGATE.search(line):
            dump(value).encode()  # A lone surrogate cannot be encoded.
    except (ValueError, ArithmeticError):
        reason = "The line is not valid JSON. If records span several lines, set `format: json`."
        return Reject("invalid_json", reason, "", line, path, number)
    return check_record(value, path, number)
