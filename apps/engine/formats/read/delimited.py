"""CSV and TSV files. A bare empty field is NULL, and a quoted one is empty text."""

import csv
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice, takewhile

import pyarrow as pa

from apps.engine.columns import Batch, Reject
from apps.engine.definition.files import FileOptions
from apps.engine.errors import StepError
from apps.engine.formats.read.blocks import split_block
from apps.engine.formats.read.body import Body
from apps.engine.formats.read.cells import Row
from apps.engine.formats.read.dialect import SEPARATOR_LINE, SEPARATORS, Dialect, find_dialect
from apps.engine.formats.read.header import Layout, find_layout, refuse_ambiguous_header
from apps.engine.formats.read.preamble import (
    MAX_PREAMBLE_ROWS,
    check_not_all_comments,
    find_late_header,
    may_have_preamble,
)
from apps.engine.formats.read.source import (
    MAX_ROW_CHARACTERS,
    Log,
    ParsedFile,
    SourceFile,
    open_bytes,
    refuse_wide,
)
from apps.engine.formats.read.text import TextFile, refuse_long_row
from apps.engine.formats.read.titles import is_comment
from apps.engine.formats.read.value_formats.numbers import shows_fractions

BLOCK_CHARACTERS = 2_000_000
# Each column of a batch has a fixed cost, so a block grows with the file's width, up to this many times.
BLOCK_COLUMNS, MAX_BLOCK_GROWTH = 200, 5
SAMPLE_LINES = 200
# The strict reader creates Python objects, which take far more memory than Arrow's strings.
STRICT_BATCH_CELLS = 100_000

Record = tuple[int, list[str], str]  # its first line, its fields and its text


@dataclass(frozen=True)
class _Head:
    """What a file's first lines show."""

    dialect: Dialect
    layout: Layout
    has_titles: bool
    suggests_decimal_comma: bool


@contextmanager
def open_delimited(file: SourceFile, options: FileOptions, log: Log) -> Iterator[ParsedFile]:
    with open_bytes(file) as stream:
        text = TextFile(stream, file.path, options.encoding)
        scanned_with, head = file.scans.get("head", (None, None))
        if scanned_with is options:
            top = _read_lines(text, 1)
            top += [text.read() for _ in range(len(top) + 1, head.layout.first_line)]
        else:
            head, top = _read_head(text, options)
            file.scans["head"] = options, _share(head)
        dialect, layout = head.dialect, head.layout
        if head.has_titles:
            log(f"{file.path}: the header is on line {layout.header[0].line}. The lines above are left out.")

        def read_batches() -> Iterator[Batch]:
            above, below = (
                "".join(part) for part in (top[: layout.first_line - 1], top[layout.first_line - 1 :])
            )
            is_data = options.empty_rows is None and file.has_empty_data(above)
            chosen = options.model_copy(update={"empty_rows": "load"}) if is_data else options
            batches = _Parser(text, dialect).read(below, layout.first_line, layout.names)
            yield from Body(layout, chosen, file.path, log).clean(batches)

        names = [name for name in layout.names if name]
        is_close = not options.separator and set("".join(names)) & set(SEPARATORS) - {dialect.separator}
        yield ParsedFile(
            names,
            read_batches(),
            head.suggests_decimal_comma,
            close_separator=dialect.separator if is_close and dialect.separator in SEPARATORS else "",
        )


@lru_cache(maxsize=8)
def _share(head: _Head) -> _Head:
    """Return one object for equal heads, so that thousands of like files take no more memory than one."""
    return head


def _read_head(text: TextFile, options: FileOptions) -> tuple[_Head, list[str]]:
    """Detect the file's dialect and layout. Return them, and the lines that were read."""
    path = text.path
    top = _read_lines(text, SAMPLE_LINES + (options.header_line or 0) + (options.skip_rows or 0))
    declared = SEPARATOR_LINE.fullmatch(top[0]) if top else None
    start = max(options.header_line or 1, 2 if declared else 1)
    separator = declared[1] if declared else "\t" if options.format == "tsv" else None
    dialect = find_dialect(top[start - 1 :], options, path, declared=separator)
    rows = list(dialect.sample(top[start - 1 :], start))
    if rows and "\0" in "".join(rows[0].cells):
        raise text.refuse_encoding(f"line {rows[0].line}")
    first_line = rows[0].line if rows else start
    preamble: list[Row] = []
    if options.header_line is None and may_have_preamble(rows):
        top += _read_lines(text, MAX_PREAMBLE_ROWS)
        # If one separator splits every line into equally many fields, the others are part of values.
        widths = {len(row.cells) for row in dialect.sample(top[start - 1 :], start)}
        is_sure = options.separator or separator or (len(widths) == 1 and widths != {1})
        if late := _find_late_header(top, start, dialect.separator if is_sure else None, options, path):
            options = options.model_copy(update={"header_line": late})
            sample = top[late - 1 :][: SAMPLE_LINES + (options.skip_rows or 0)]
            dialect = find_dialect(sample, options, path, declared=separator)
            rows = list(dialect.sample(sample, late))
            # Line by line, since a quote in a comment opens no field.
            preamble = [row for at in range(start, late) for row in dialect.sample([top[at - 1]], at)]
    layout = find_layout(rows, options, path, preamble)
    is_guessed = options.header_line is None and not (options.separator or separator)
    is_one_column = is_guessed and len(layout.header[-1].cells) == 1
    if is_one_column and (wide := [row for row in rows if len(row.cells) > 1]):
        # The separator appears only in later lines, which are either values or the real table.
        raise refuse_ambiguous_header(layout.header[0], wide[0], path)
    for row in takewhile(lambda row: row.line < layout.first_line, rows):
        _Parser(text, dialect).check_quotes(row, top)
    has_titles = bool(layout.header) and layout.header[0].line > first_line
    return _Head(dialect, layout, has_titles, _suggests_decimal_comma(rows, dialect)), top


def _read_lines(text: TextFile, wanted: int) -> list[str]:
    """Read the lines from which the layout is detected. Blank lines and leading comments do not count."""
    lines: list[str] = []
    size, is_past_comments = 0, False
    while wanted and size < BLOCK_CHARACTERS and (line := text.read()):
        lines.append(line.lstrip("\ufeff") if text.line <= 2 and not size else line)
        size += len(line) + 100  # a blank line takes memory too
        if lines[-1].strip(",;|\t \r\n") and (is_past_comments or not is_comment(lines[-1])):
            wanted, is_past_comments = wanted - 1, True
    return lines


def _find_late_header(
    top: Sequence[str], start: int, separator: str | None, options: FileOptions, path: str
) -> int | None:
    # A comment follows no CSV rules, so a quote in it opens no field.
    comments = sum(1 for _ in takewhile(is_comment, top[start - 1 :]))
    lines = [line.replace('"', "") if at < comments else line for at, line in enumerate(top[start - 1 :])]
    for mark in separator or SEPARATORS:
        if any(mark in line for line in lines):
            rows = list(Dialect(mark, options.quoting).sample(lines, start))
            if late := find_late_header(rows, path):
                return late
    check_not_all_comments(lines, path)
    return None


def _suggests_decimal_comma(rows: Sequence[Row], dialect: Dialect) -> bool:
    cells = list(chain.from_iterable(row.cells for row in rows))
    return shows_fractions(cells, ",") or (dialect.separator == ";" and not shows_fractions(cells, "."))


class _Parser:
    def __init__(self, text: TextFile, dialect: Dialect) -> None:
        self._text = text
        self._dialect = dialect

    def check_quotes(self, row: Row, top: Sequence[str]) -> None:
        """Make sure that a row above the data has not swallowed others through a stray quote."""
        if row.last_line > row.line:
            list(self._read_records("".join(top[row.line - 1 : row.last_line]), row.line, read_on=False))

    def read(self, block: str, line: int, names: Sequence[str]) -> Iterator[Batch]:
        size = BLOCK_CHARACTERS * min(1 + len(names) // BLOCK_COLUMNS, MAX_BLOCK_GROWTH)
        block += self._text.read(size)
        while block:
            block = self._close_quotes(block)
            lines = range(line, self._text.line + (not block.endswith(("\n", "\r"))))
            # With one column, an empty line is a row. With more columns, it is ignored.
            filled = len(names) == 1 or not block.isspace() or self._dialect.separator in block
            if filled and (split := split_block(block, lines, names, self._dialect)):
                rows, starts, ragged = split
                odd = [record for at, row in ragged for record in self._read_records(row, at, read_on=False)]
                rejects = self._make_batch(odd, names).rejects if odd else ()
                yield Batch(rows, starts, self._text.path, rejects)
            elif filled:
                records = self._read_records(block, line)
                while some := list(islice(records, STRICT_BATCH_CELLS // max(len(names), 10))):
                    yield self._make_batch(some, names)
            line = self._text.line
            block = self._text.read(size)

    def _close_quotes(self, block: str) -> str:
        """Extend a block that ends inside a quoted field, which would otherwise need the strict reader."""
        parts = [block]
        quotes = block.count('"') if self._dialect.quoting and '"' in block else 0
        size = 0
        while quotes % 2 and size < BLOCK_CHARACTERS // 100 and (line := self._text.read()):
            parts.append(line)
            quotes += line.count('"')
            size += len(line)
        return "".join(parts)

    def _read_records(self, block: str, line: int, *, read_on: bool = True) -> Iterator[Record]:
        """Parse a block strictly, and read further into the file only to finish the block's last row."""
        taken: list[str] = []
        size = 0

        def feed() -> Iterator[str]:
            nonlocal size
            lines = io.StringIO(block, newline="")
            while text := lines.readline() or (self._text.read() if taken and read_on else ""):
                size += len(text)
                if size > MAX_ROW_CHARACTERS:
                    raise refuse_long_row(self._text.path, line)
                if not taken and self._dialect.cut_wide(text) is not text:
                    raise refuse_wide(f"Line {line} of {self._text.path}")
                taken.append(text)
                yield text

        try:
            for fields in self._dialect.split(feed(), strict=True):
                yield line, fields, "".join(taken)
                line += len(taken)
                taken.clear()
                size = 0
        except csv.Error:
            raise StepError(
                "unclosed_quote",
                f"A quoted field in the row on line {line} of {self._text.path} is never closed, or has text "
                "after its closing quote. Fix the line, or set `quoting: false` if quotes are just text.",
            ) from None

    def _make_batch(self, records: Sequence[Record], names: Sequence[str]) -> Batch:
        rows, lines, rejects = [], [], []
        for line, fields, text in records:
            if not fields and len(names) == 1:
                fields = [""]
            if len(fields) == len(names):
                quoted_empty = self._dialect.quoting and '""' in text and "" in fields
                rows.append(self._mark_nulls(fields, text) if quoted_empty else [f or None for f in fields])
                lines.append(line)
            elif "".join(fields).strip(" \t\x1a"):
                reason = f"The row has {len(fields):,} fields where {len(names):,} are expected."
                row = {name: field or None for name, field in zip(names, fields, strict=False) if name}
                rejects.append(
                    Reject("ragged_row", reason, "", text.rstrip("\r\n"), self._text.path, line, row)
                )
        columns = zip(*rows, strict=True) if rows else [()] * len(names)
        data = pa.record_batch([pa.array(column, pa.string()) for column in columns], names=names)
        return Batch(data, pa.array(lines, pa.int64()), self._text.path, tuple(rejects))

    def _mark_nulls(self, fields: Sequence[str], text: str) -> list[str | None]:
        """Turn unquoted empty fields into NULL. The csv module hides quoting, so `text` is searched."""
        marked: list[str | None] = []
        at = 0
        for field in fields:
            while self._dialect.spaced and text.startswith(" ", at):
                at += 1
            quoted = text.startswith('"', at)
            marked.append(field if quoted else field or None)
            at += len(field) + 1 + (2 + field.count('"') if quoted else 0)
        return marked
