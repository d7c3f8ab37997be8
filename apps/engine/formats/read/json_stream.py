"""Walks through a JSON document of any size, and checks its syntax. An array's values are taken in runs."""

import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import BinaryIO

import numpy as np

from apps.engine.errors import StepError
from apps.engine.formats.read.json_records import BATCH_ROWS, BLOCK_BYTES
from apps.engine.formats.read.source import MAX_ROW_CHARACTERS, SourceFile
from apps.engine.formats.read.text import refuse_encoding, refuse_long_row
from apps.engine.values.json_marks import COMMA, Marks, find_marks
from apps.engine.values.json_text import MAX_NESTING, TOO_DEEP, decode, find_invalid, find_syntax_error

# A run is looked for in a window that starts small, since most arrays are, and then grows.
FIRST_WINDOW_BYTES = 4_096
# Looking for a run costs more than taking so many values one by one.
WALKED_VALUES = 10
# Keys, values and brackets. Each takes far more time and memory than its few characters.
MAX_RECORD_TOKENS = 1_500_000
_SPACING = re.compile(rb"[ \t\n]*")
_SCALAR = re.compile(rb'"(?:[^"\\]++|\\.?)*+"?|[^ \t\n,:{}\[\]"]*', re.DOTALL)

# The JSON of some values, and the line on which each starts.
Run = tuple[list[bytes], list[int]]


class JsonStream:
    def __init__(self, stream: BinaryIO, file: SourceFile, encoding: str) -> None:
        # Bytes that cannot be decoded are carried as surrogates, so that their line can be named.
        self._text = io.TextIOWrapper(stream, encoding=encoding, errors="surrogateescape")
        self._file, self._encoding = file, encoding
        self._data, self._at = b"", 0
        self._depth = 0
        self._window = FIRST_WINDOW_BYTES
        self.line = 1

    def peek(self) -> bytes:
        """Skip any spacing, and return the next byte, or nothing at the end."""
        while True:
            self._advance(self._match(_SPACING))
            if self._at < len(self._data) or not self._read_more():
                return self._data[self._at : self._at + 1]

    def enter_object(self) -> Iterator[str]:
        """Yield each key of the object that comes next. The caller takes its value."""
        for _ in self._enter(b"}"):
            if self.peek() != b'"':
                raise self.refuse_syntax()
            key = decode(self._take_scalar().decode())
            self._expect(b":")
            yield key

    def enter_array(self) -> Iterator[None]:
        """Yield while the array that comes next has more values. The caller takes one, or a run of them."""
        return self._enter(b"]")

    def skip(self) -> None:
        if self._take_short():
            return
        if (first := self.peek()) == b"{":
            for _ in self.enter_object():
                self.skip()
        elif first == b"[":
            self.skip_array()
        else:
            self._take_scalar()

    def skip_array(self) -> bytes:
        """Return the byte with which the first value starts, or nothing if the array is empty."""
        first = b""
        for number, _ in enumerate(self.enter_array()):
            first = first or self.peek()
            if number < WALKED_VALUES or not self._take_whole(self._look(self._window)):
                self.skip()
        return first

    def take_array(self) -> Iterator[Run]:
        for number, _ in enumerate(self.enter_array()):
            yield (number < WALKED_VALUES and self._take_short()) or self.take_run()

    def take_run(self) -> Run:
        """Take one or more values of an array, or of the top level."""
        if self.peek() not in b"{[" and not self._depth:
            return [self._take_scalar()], [self.line]
        size = self._window
        while not (run := self._take_whole(window := self._look(size))):
            self._check_unfinished(window, is_last=len(window) < size)
            size += min(size, BLOCK_BYTES // 2)
        return run

    def refuse_syntax(self, offset: int = 0) -> StepError:
        return StepError(
            "invalid_json",
            f"{self._file.path} is not valid JSON at line {self._find_line(offset)}. Check that it was "
            "written in full, and look for a comment, a spare comma, single quotes or NaN. If it is not "
            "JSON, set `format`.",
        )

    def _enter(self, closing: bytes) -> Iterator[None]:
        if self._depth == MAX_NESTING:
            raise self._refuse_depth(0)
        self._advance(1)
        self._depth += 1
        outer_window, self._window = self._window, FIRST_WINDOW_BYTES
        if self.peek() != closing:
            yield
            while self.peek() == b",":
                self._advance(1)
                yield
        self._expect(closing)
        self._depth -= 1
        self._window = outer_window

    def _expect(self, mark: bytes) -> None:
        if self.peek() != mark:
            raise self.refuse_syntax()
        self._advance(1)

    def _take_scalar(self) -> bytes:
        while self._at + (size := self._match(_SCALAR)) == len(self._data):
            self._check_length(self._look(size))
            if not self._read_more():
                break
        if (error := find_syntax_error(text := self._look(size))) is not None:
            raise self.refuse_syntax(min(error, len(text.partition(b"\n")[0])))
        self._advance(size)
        return text

    def _take_short(self) -> Run | None:
        """Take the next value, if it is a valid object or array that is short and has few brackets."""
        if self.peek() not in (b"{", b"["):
            return None
        window, line = self._look(FIRST_WINDOW_BYTES), self.line
        with suppress(RecursionError):
            # To the checker, whatever follows a value is an error.
            text = window[: (find_syntax_error(window) or 0) - 1]
            is_shallow = self._depth + text.count(b"{") + text.count(b"[") <= MAX_NESTING
            if is_shallow and find_syntax_error(text) is None:
                self._advance(len(text))
                return [text], [line]
        return None

    def _take_whole(self, window: bytes) -> Run | None:
        """Take the values that end within the window, up to the first that is not valid."""
        data = np.frombuffer(window, np.uint8)
        ends = self._find_ends(find_marks(data))
        gap = bool(self._depth)  # a comma
        texts = [window[start + gap : end].lstrip(b" \t\n") for start, end in pairwise([-gap, *ends])]
        self._window = min(4 * self._window, BLOCK_BYTES, 8 * (ends or [len(window)])[-1] + 1)
        if (bad := next(find_invalid(texts), None)) == 0:
            # Without room after it, half a surrogate pair would look like the end of the text.
            raise self.refuse_syntax(min(find_syntax_error(window[: ends[0]] + b" " * 12) or 0, ends[0]))
        if not (texts := texts[:bad]):
            return None
        starts = np.array(ends[: len(texts)]) - np.fromiter(map(len, texts), np.intp, len(texts))
        lines = self.line + np.flatnonzero(data == ord("\n")).searchsorted(starts)
        self._advance(ends[len(texts) - 1])
        return texts, lines.tolist()

    def _find_ends(self, marks: Marks) -> list[int]:
        """Return where each value ends, as far as the array goes and its values are not nested too deeply."""
        depths = marks.depths
        stops = np.flatnonzero((depths < 0) | (depths > MAX_NESTING - self._depth))
        depths = depths[: stops[0] + 1] if len(stops) else depths
        outer = np.flatnonzero(depths <= 0)
        if self._depth:
            ends = marks.places[outer[(marks.characters[outer] == COMMA) | (depths[outer] < 0)]]
        else:
            ends = marks.places[outer[marks.steps[outer] < 0]] + 1
        return list(ends[:BATCH_ROWS].tolist())

    def _check_unfinished(self, window: bytes, *, is_last: bool) -> None:
        """Refuse a record that does not end within the window, unless a larger window may hold it."""
        marks = find_marks(np.frombuffer(window, np.uint8))
        deep = marks.places[marks.depths > MAX_NESTING - self._depth]
        start = window[: deep[0]] if len(deep) else window
        if (error := find_syntax_error(start)) is not None and error < len(start):
            raise self.refuse_syntax(error)
        if len(deep):
            raise self._refuse_depth(len(start))
        if is_last:
            raise self.refuse_syntax(len(window))
        self._check_length(window)
        if np.count_nonzero(marks.steps >= 0) > MAX_RECORD_TOKENS:
            message = f"The record on line {self.line} of {self._file.path} is past the limit of"
            advice = "If it holds the records, set `records` to their key."
            raise StepError("row_too_long", f"{message} {MAX_RECORD_TOKENS:,} JSON tokens. {advice}")

    def _check_length(self, text: bytes) -> None:
        if len(text) > MAX_ROW_CHARACTERS and len(text.decode(errors="ignore")) > MAX_ROW_CHARACTERS:
            raise refuse_long_row(self._file.path, self.line)

    def _refuse_depth(self, offset: int) -> StepError:
        message = f"Line {self._find_line(offset)} of {self._file.path} is {TOO_DEEP}. Flatten it first."
        return StepError("too_deep", message)

    def _find_line(self, offset: int) -> int:
        return self.line + self._data.count(b"\n", self._at, self._at + offset)

    def _match(self, pattern: re.Pattern[bytes]) -> int:
        found = pattern.match(self._data, self._at)
        return found.end() - self._at if found else 0

    def _advance(self, size: int) -> None:
        self.line, self._at = self._find_line(size), self._at + size

    def _look(self, size: int) -> bytes:
        self._file.check()
        while len(self._data) - self._at < size and self._read_more():
            pass
        return self._data[self._at : self._at + size]

    def _read_more(self) -> bool:
        self._file.check()
        text = ""
        try:
            more = (text := self._text.read(BLOCK_BYTES // 2)).encode()
        except UnicodeError as error:
            before = text[: error.start] if isinstance(error, UnicodeEncodeError) else ""
            line = self._find_line(len(self._data)) + before.count("\n")
            where = f"line {line}" if text else f"line {line} or soon after"
            raise refuse_encoding(self._file.path, self._encoding, where) from None
        self._data, self._at = self._data[self._at :] + more, 0
        return bool(more)
