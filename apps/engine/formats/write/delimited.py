"""Writes CSV and TSV. NULL is a bare empty field, and empty text is a quoted one."""

import io
from collections.abc import Iterator, Sequence
from functools import cached_property
from hashlib import sha256
from typing import Any, BinaryIO, cast

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Batch, Column, Kind, fold_name
from apps.engine.definition.files import FileOptions, find_format
from apps.engine.errors import StepError
from apps.engine.formats.read.body import find_first_cells
from apps.engine.formats.read.delimited import open_delimited
from apps.engine.formats.read.dialect import SEPARATORS, Dialect
from apps.engine.formats.read.source import open_bytes
from apps.engine.formats.read.text import TextFile
from apps.engine.formats.write.writer import Writer, write_lines
from apps.engine.values.arrays import join, patch
from apps.engine.values.numbers import format_booleans


def _quote_fields(values: pa.StringArray, separator: str) -> pa.StringArray:
    # Other separators are quoted too, so that separator detection cannot go wrong when the file is read.
    marks = rf'["\r\n,;\t|\x{{{ord(separator):x}}}]'
    needed = pc.match_substring_regex(values, rf"{marks}|^$|^[ \x{{feff}}]| $|^\\\.$")
    return patch(values, needed, lambda some: join('"', pc.replace_substring(some, '"', '""'), '"'))


class _Hashed(io.RawIOBase):
    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.digest = sha256()

    def write(self, data: Any) -> int:
        self.digest.update(data)
        self._stream.write(data)
        return len(data)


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

    def list_target_columns(self) -> list[Column | None]:
        return [Column(name) for name in self.names]

    def write(self, stream: BinaryIO, batches: Iterator[Batch], columns: Sequence[Column]) -> None:
        newline = "\r\n" if self._top.endswith("\r\n") else "\n"
        names = self._split_top(self._separator) if self.old else self.names
        places = self.match(names)
        self._check_old()
        hashed = _Hashed(stream)
        with self.appending_to_old(cast(BinaryIO, hashed), newline.encode()) as text:
            if not self.old:
                header = _quote_fields(pa.array(names, pa.string()), self._separator).to_pylist()
                text.write(f"{self._separator.join(header)}{newline}".encode())
            self._write_rows(text, batches, columns, places, newline)
        self.digest = hashed.digest.hexdigest()

    def _write_rows(
        self,
        text: BinaryIO,
        batches: Iterator[Batch],
        columns: Sequence[Column],
        places: Sequence[int | None],
        newline: str,
    ) -> None:
        for batch in batches:
            self.has_empty_rows |= bool(find_first_cells(batch).null_count)
            fields = [
                _quote_fields(
                    format_booleans(values) if column.kind is Kind.BOOLEAN else values, self._separator
                )
                for values, column in zip(batch.data.columns, columns, strict=True)
            ]
            ordered = ["" if place is None else fields[place] for place in places]
            lines = pc.binary_join_element_wise(*ordered, self._separator, null_handling="replace")
            write_lines(text, lines, newline)

    def write_empty(self, stream: BinaryIO) -> None:
        with self.compressing(stream) as text:
            text.write(self._top.encode())

    def _check_old(self) -> None:
        """Check that the old file is well formed, and note its empty rows.

        New rows would be lost inside a quote that is never closed, or garbled in another encoding.
        """
        if not self.old:
            return
        options = FileOptions(separator=self._separator, header_line=1, skip_rows=0, footer_rows=0)
        try:
            with open_delimited(self.old, options, lambda text: None) as parsed:
                for batch in parsed.batches:
                    self.check()
                    self.has_stray_rows |= bool(batch.skipped)
                    self.has_empty_rows |= bool(find_first_cells(batch).null_count)
        except StepError as error:
            message = f"Rows can be appended only to a well-formed UTF-8 file. {error.message}"
            raise StepError(error.code, message) from None
