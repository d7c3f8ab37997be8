"""A text file, read in whole lines."""

import io
from typing import BinaryIO

from apps.engine.errors import StepError
from apps.engine.formats.read.source import MAX_ROW_CHARACTERS


def count_breaks(text: str) -> int:
    count = text.count("\n")
    return count + text.count("\r") - text.count("\r\n") if "\r" in text else count


def refuse_long_row(path: str, line: int) -> StepError:
    return StepError(
        "row_too_long",
        f"The row on line {line} of {path} is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. "
        "Check it for a quote that is never closed.",
    )


def refuse_encoding(path: str, encoding: str, where: str) -> StepError:
    return StepError(
        "undecodable_file",
        f"{path} is not {encoding.removesuffix('-sig')} text at {where}. "
        "Set `encoding` to the one that it was saved in, such as cp1252 or utf-16.",
    )


class TextFile:
    def __init__(self, stream: BinaryIO, path: str, encoding: str) -> None:
        # Bytes that cannot be decoded are carried as surrogates, so that their line can be named.
        self._text = io.TextIOWrapper(stream, encoding=encoding, errors="surrogateescape", newline="")
        self._encoding = encoding
        self.path = path
        self.line = 1  # the number of the next line

    def read(self, characters: int = 0) -> str:
        """Read that many characters, then to the end of the line. Return "" at the end of the file."""
        try:
            text = self._text.read(characters)
            rest = self._text.readline(MAX_ROW_CHARACTERS + 1)
        except UnicodeError:
            raise self.refuse_encoding(f"line {self.line} or soon after") from None
        if len(rest) > MAX_ROW_CHARACTERS:
            raise refuse_long_row(self.path, self.line + count_breaks(text))
        text += rest
        if not text.isascii():
            try:
                text.encode()
            except UnicodeEncodeError as error:
                raise self.refuse_encoding(f"line {self.line + count_breaks(text[: error.start])}") from None
        self.line += count_breaks(text)
        return text

    def refuse_encoding(self, where: str) -> StepError:
        return refuse_encoding(self.path, self._encoding, where)
