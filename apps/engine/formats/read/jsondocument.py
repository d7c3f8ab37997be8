"""A JSON document that holds an array of records. Only one record is in memory at a time."""

import io
import re
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import ijson

from apps.engine.columns import fold_name
from apps.engine.definition.files import FileOptions
from apps.engine.errors import StepError
from apps.engine.formats.read.records import MAX_NESTING, JsonObject, Record, check_record, parse_records
from apps.engine.formats.read.source import MAX_ROW_CHARACTERS, Log, ParsedFile, SourceFile, open_bytes
from apps.engine.formats.read.text import refuse_encoding, refuse_long_row

CHUNK_CHARACTERS = 65_536
# Keys, values and brackets. Each takes far more time and memory than its few characters.
MAX_RECORD_TOKENS = 1_500_000
# As the value of `records`, this means that each top-level value is a record.
TOP = "."
_STARTS, _ENDS = ("start_map", "start_array"), ("end_map", "end_array")
# The parser would turn half of a surrogate pair into a question mark.
_ESCAPE = re.compile(r"\\ud[89ab]..\\ud[c-f]..|\\(ud[89a-f]..)|\\.", re.IGNORECASE)


@contextmanager
def open_json(file: SourceFile, options: FileOptions, log: Log) -> Iterator[ParsedFile]:
    with ExitStack() as stack:
        variant = "json", options.encoding, options.records
        if (variant, "key") not in file.scans:
            file.scans[variant, "key"] = options.records or _find_records(_Document(file, options))
        key = file.scans[variant, "key"]

        def read() -> Iterator[Record]:
            return stack.enter_context(closing(_read(_Document(file, options), key)))

        parsed = parse_records(file, options, variant, read)
        yield replace(parsed, is_empty_list=not parsed.names and next(read(), None) is None)


class _Document:
    def __init__(self, file: SourceFile, options: FileOptions) -> None:
        self._file = file
        self._encoding = options.encoding
        self.path = file.path
        self.line = 1
        self.position = 0  # in characters
        # Where the record that is being read began, or else the last thing that was read.
        self.start = 0
        self.in_record = False

    def _read_chunks(self) -> Iterator[bytes]:
        """Yield the file in chunks that never span two lines, so that every record's line is known."""
        with open_bytes(self._file) as stream:
            text = io.TextIOWrapper(stream, encoding=self._encoding, errors="surrogateescape")
            try:
                while chunk := text.readline(CHUNK_CHARACTERS):
                    while "\\" in chunk[-11:] and chunk[-1] != "\n" and len(chunk) < 2 * CHUNK_CHARACTERS:
                        if not (more := text.readline(12)):
                            break
                        chunk += more
                    self._file.check()
                    self.position += len(chunk)
                    if self.position - self.start > MAX_ROW_CHARACTERS + 4 * CHUNK_CHARACTERS:
                        raise refuse_long_row(self.path, self.line)
                    whole = len(chunk) < 2 * CHUNK_CHARACTERS
                    if whole and "\\u" in chunk and any(_ESCAPE.findall(chunk)):
                        raise self._refuse_syntax()
                    yield chunk.encode()
                    self.line += chunk[-1] == "\n"
            except UnicodeError:
                raise refuse_encoding(self.path, self._encoding, f"line {self.line}") from None

    def _refuse_syntax(self) -> StepError:
        return StepError(
            "invalid_json",
            f"{self.path} is not valid JSON at line {self.line}. Check that it was written in full, and look "
            "for a comment, a spare comma, single quotes or NaN. If it is not JSON, set `format`.",
        )

    def read_events(self) -> Generator[tuple[str, Any, int], None, None]:
        """Yield each parser event with its value and its nesting depth."""
        events = ijson.sendable_list()
        parser = ijson.basic_parse_coro(events, multiple_values=True)
        depth = tokens = start = 0
        try:
            for chunk in chain(self._read_chunks(), [b" "]):
                parser.send(chunk)
                for event, value in events:
                    depth -= event in _ENDS
                    if not self.in_record:
                        self.start = self.position
                    yield event, value, depth
                    depth += event in _STARTS
                    if depth > MAX_NESTING:
                        raise StepError(
                            "too_deep",
                            f"Line {self.line} of {self.path} is nested deeper than the limit of "
                            f"{MAX_NESTING} levels. Flatten it first.",
                        )
                tokens, start = tokens + len(events) if start == self.start else 0, self.start
                if tokens > MAX_RECORD_TOKENS:
                    message = f"The record on line {self.line} of {self.path} is past the limit of"
                    advice = "If it holds the records, set `records` to their key."
                    raise StepError("row_too_long", f"{message} {MAX_RECORD_TOKENS:,} JSON tokens. {advice}")
                events.clear()
            parser.close()
        except (ijson.JSONError, ValueError, ArithmeticError):
            raise self._refuse_syntax() from None
        finally:
            with suppress(ijson.JSONError):
                parser.close()


def _find_records(document: _Document) -> str:
    """Return the key of the records, or "" if they are in a top-level array."""
    keys: list[str] = []
    arrays: list[str] = []
    others = False
    last = ""
    with closing(document.read_events()) as events:
        for event, value, depth in events:
            if not depth and event != "end_map" and (last or event != "start_map"):
                return TOP if last else ""
            if event == "map_key":
                keys[depth - 1 :] = [value]
            elif event == "start_array":
                keys[depth:] = ["[]"]
            elif last == "start_array" and event in ("start_map", "end_array") and "[]" not in keys[:-1]:
                arrays = [*arrays[:10], ".".join(keys[:-1])]
            elif event not in _STARTS + _ENDS and "[]" not in keys[:depth]:
                others = True
            last = event
    if len(arrays) == 1 and not others:
        return arrays[0]
    if others and not arrays:
        return TOP
    choices = " or ".join(f"`{key[:100]}`" for key in arrays) or "the key of an array of records"
    raise StepError(
        "ambiguous_records",
        f'{document.path} holds an object, not an array. Set `records` to {choices}, or to "{TOP}" if the '
        "whole object is one record.",
    )


def _read(document: _Document, key: str) -> Generator[Record, None, None]:
    keys: list[str] = []
    found = key == TOP
    level = 0 if found else None  # the depth of the records, while they are being read
    with closing(document.read_events()) as events:
        for event, value, depth in events:
            if depth == level:
                line, document.in_record = document.line, True
                record = check_record(_build(event, value, events), document.path, line)
                document.in_record = False
                yield line, document.position - document.start, record
            elif event == "map_key":
                keys[depth - 1 :] = [value]
            elif event == "start_array":
                if fold_name(".".join(keys[:depth])) == fold_name(key):
                    found, level = True, depth + 1
                keys[depth:] = ["[]"]
            elif event == "end_array":
                level = None
            elif not depth and not key:
                message = f"Line {document.line} of {document.path} is outside the array of records."
                raise StepError("invalid_json", f"{message} Move it inside, or remove it.")
    if not found:
        raise StepError("missing_records", f"{document.path} has no array at `{key}`. Check `records`.")


def _build(event: str, value: Any, events: Iterator[tuple[str, Any, int]]) -> Any:
    if event not in _STARTS:
        return value
    built: list[Any] = JsonObject() if event == "start_map" else []
    for event, value, _ in events:
        if event in _ENDS:
            break
        if event == "map_key":
            built.append((value, _build(*next(events)[:2], events)))
        else:
            built.append(_build(event, value, events))
    return built
