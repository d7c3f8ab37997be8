"""Decompresses gzip within a size limit, since a few kilobytes can expand to gigabytes."""

import gzip
import io
import zlib
from collections.abc import Callable
from typing import IO, Any


class BadGzip(OSError):
    """The gzip data is damaged or incomplete."""


class NotGzip(BadGzip):
    """The data does not start as gzip does."""


class GunzipReader(io.RawIOBase):
    """A decompressed stream. `check_size` gets the bytes produced so far, and raises if they are too many."""

    def __init__(self, compressed: IO[bytes], check_size: Callable[[int], None]) -> None:
        self._stream = gzip.GzipFile(fileobj=compressed, mode="rb")
        self._check_size = check_size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count = self._stream.readinto(buffer)
        except gzip.BadGzipFile:
            raise (BadGzip if self._stream.tell() else NotGzip) from None
        except (EOFError, zlib.error):
            raise BadGzip from None
        self._check_size(self._stream.tell())
        return count
