"""Writes JSON Lines. Numbers keep every digit, and JSON values stay nested."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Batch, Column, Kind, fold_name
from apps.engine.connectors.sql.nested import format_scalars
from apps.engine.errors import StepError
from apps.engine.formats.read.source import open_bytes
from apps.engine.formats.read.text import TextFile
from apps.engine.formats.write.writer import Writer, write_lines
from apps.engine.values.arrays import join


def _format(values: pa.StringArray, kind: Kind) -> pa.StringArray:
    if kind is Kind.JSON:
        # In valid JSON a line break can only be spacing.
        values = pc.replace_substring_regex(values, r"[\r\n]", " ")
    return format_scalars(values, kind).fill_null("null")


class JsonLinesWriter(Writer):
    def list_target_columns(self) -> list[Column | None]:
        return [None] * len(self.names)

    def list_json_arrays(self, columns: Sequence[Column]) -> list[str]:
        arrays = [column.name for column in columns if column.element and column.kind is Kind.OTHER]
        return [name for name in arrays if not self._holds_text(name)]

    def _read_old_lines(self) -> Iterator[str]:
        if self.old:
            with open_bytes(self.old) as stream:
                yield from filter(str.strip, iter(TextFile(stream, self.path, "utf-8-sig").read, ""))

    def _holds_text(self, name: str) -> bool:
        """Whether the old file's first value under a key is a string."""
        for line in self._read_old_lines():
            self.check()
            with suppress(ValueError, AttributeError, RecursionError):
                for key, value in json.loads(line).items():
                    if value is not None and fold_name(key) == fold_name(name):
                        return isinstance(value, str)
        return False

    def _read_keys(self) -> dict[str, str]:
        """Return the keys of the old file's first record, by their folded names."""
        line = next(self._read_old_lines(), "{}")
        try:
            return {fold_name(key): key for key in json.loads(line).keys()}  # noqa: SIM118
        except (ValueError, AttributeError, RecursionError):
            message = f"{self.path} does not start with a line of JSON, so the rows cannot be appended."
            raise StepError("invalid_json", f"{message} Write to a new file.") from None

    def write(self, stream: BinaryIO, batches: Iterator[Batch], columns: Sequence[Column]) -> None:
        variants = self._read_keys()
        keys = [json.dumps(variants.get(fold_name(name), name), ensure_ascii=False) for name in self.names]
        with self.appending_to_old(stream) as text:
            for batch in batches:
                parts: list[pa.StringArray | str] = []
                for key, values, column in zip(keys, batch.data.columns, columns, strict=True):
                    parts += [f"{', ' if parts else '{'}{key}: ", _format(values, column.kind)]
                write_lines(text, join(*parts, "}"))

    def write_empty(self, stream: BinaryIO) -> None:
        with self.compressing(stream):
            pass
