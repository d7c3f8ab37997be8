"""Writes CSV and TSV. NULL is a bare empty field, and empty text is a quoted one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from tempfile import TemporaryFile
from typing import BinaryIO

import pyarrow.compute as pc

from apps.engine.columns import Batch, Column, Kind, fold_name
from apps.engine.definition.files import FileOptions, find_format
from apps.engine.errors import StepError
from apps.engine.files.body import find_first_cells
from apps.engine.files.delimited import open_delimited
from apps.engine.files.dialect import SEPARATORS, Dialect
from apps.engine.files.quoting import quote_fields, spell_header
from apps.engine.files.source import open_bytes
from apps.engine.files.text import TextFile
from apps.engine.filing.writer import Writer, spell_booleans, write_lines

# The kinds whose values may be blank without being NULL.
LOOSE = (Kind.TEXT, Kind.OTHER)


class DelimitedWriter(Writer):
    @cached_property
    def _top(self) -> str:
        """The old file's first row."""
        if not self.old:
            return ""
        with open_bytes(self.old) as stream:
            text = TextFile(stream, self.path, "utf-8-sig")
            lines = [text.read()]
            while sum(line.count('"') for line in lines) % 2 and len(lines) < 100:
                lines.append(text.read())
        return "".join(lines)

    def _split_top(self, separator: str) -> list[str]:
        rows = Dialect(separator).sample(self._top.splitlines(keepends=True), 1)
        return next((list(row.cells) for row in rows), [])

    @cached_property
    def _separator(self) -> str:
        usual = "\t" if (self.options.format or find_format(self.path)) == "tsv" else ","
        wanted = set(map(fold_name, self.names))
        return self.options.separator or max(
            usual + SEPARATORS, key=lambda mark: len(wanted & set(map(fold_name, self._split_top(mark))))
        )

    def want(self) -> list[Column | None]:
        return [Column(name) for name in self.names]

    def write(self, stream: BinaryIO, batches: Iterator[Batch], columns: Sequence[Column]) -> None:
        newline = "\r\n" if self._top.endswith("\r\n") else "\n"
        names = self._split_top(self._separator) if self.old else self.names
        places = self.match(names)
        may_mark = not self._check_old()
        plain, marked = (
            spell_header(names, self._separator, marked=mark) + newline for mark in (False, True)
        )
        if not may_mark or any(not column.nullable and column.kind not in LOOSE for column in columns):
            with self._starting(stream, plain, plain, newline) as text:
                self._write_rows(text, batches, columns, places, newline)
            return
        # The header depends on the rows, so they wait in a temporary file.
        with TemporaryFile() as rows:
            has_empty_rows = self._write_rows(rows, batches, columns, places, newline)
            rows.seek(0)
            with self._starting(stream, plain, marked if has_empty_rows else plain, newline) as text:
                while piece := rows.read(1 << 20):
                    self.check()
                    text.write(piece)

    @contextmanager
    def _starting(self, stream: BinaryIO, plain: str, header: str, newline: str) -> Iterator[BinaryIO]:
        change = (plain.encode(), header.encode()) if self._top == plain else (b"", b"")
        with self.continuing(stream, newline.encode(), change) as text:
            if not self.old:
                text.write(header.encode())
            yield text

    def _write_rows(
        self,
        text: BinaryIO,
        batches: Iterator[Batch],
        columns: Sequence[Column],
        places: Sequence[int | None],
        newline: str,
    ) -> bool:
        """Say whether any of the rows looks empty."""
        has_empty_rows = False
        for batch in batches:
            has_empty_rows = has_empty_rows or bool(find_first_cells(batch).null_count)
            fields = [
                quote_fields(
                    spell_booleans(values) if column.kind is Kind.BOOLEAN else values, self._separator
                )
                for values, column in zip(batch.data.columns, columns, strict=True)
            ]
            ordered = ["" if place is None else fields[place] for place in places]
            lines = pc.binary_join_element_wise(*ordered, self._separator, null_handling="replace")
            write_lines(text, lines, newline)
        return has_empty_rows

    def write_empty(self, stream: BinaryIO) -> None:
        with self.packing(stream) as text:
            text.write(self._top.encode())

    def _check_old(self) -> int:
        """Count the old file's empty rows that are not data, and make sure that it is well formed.

        New rows would be lost inside a quote that is never closed, or garbled in another encoding.
        """
        if not self.old:
            return 0
        options = FileOptions(separator=self._separator, header_line=1, skip_rows=0, footer_rows=0)
        skipped = 0
        try:
            with open_delimited(self.old, options, lambda text: None) as sheet:
                for batch in sheet.batches:
                    self.check()
                    skipped += batch.skipped
        except StepError as error:
            message = f"Rows can be appended only to a well-formed UTF-8 file. {error.message}"
            raise StepError(error.code, message) from None
        return skipped
