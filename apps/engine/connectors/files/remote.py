"""The base of remote file stores: sockets, wildcard matching and ranged reads."""

import io
import posixpath
import re
import socket
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import PurePosixPath
from typing import Any, BinaryIO
from weakref import WeakSet

from apps.engine import guard
from apps.engine.connectors.files.wildcards import is_ignored, matches
from apps.engine.connectors.store import OWN_FOLDER, FileInfo, FileStore
from apps.engine.endpoints import Endpoint
from apps.engine.errors import StepError
from apps.engine.formats.read.source import refuse_changed
from apps.engine.monitor import Monitor

CONNECT_SECONDS = 10
RESPONSE_SECONDS = 60
# Most passes read only a file's header, so chunks start small and grow.
FIRST_CHUNK_BYTES, LARGEST_CHUNK_BYTES = 256 * 1024, 8 * 1024 * 1024
MAX_ENTRIES = 1_000_000

# A name with its FileInfo, which is None for a folder.
Entry = tuple[str, FileInfo | None]


class RemoteStore(FileStore):
    def __init__(self, endpoint: Endpoint, monitor: Monitor) -> None:
        super().__init__(endpoint, monitor)
        self.port = endpoint.port or endpoint.kind.port or 0
        self._sockets: WeakSet[socket.socket] = WeakSet()
        self._listed: dict[str, FileInfo] = {}

    @abstractmethod
    def walk(
        self, folder: str, start: str, enter: Callable[[str], bool], depth: int | None
    ) -> Iterator[Entry]:
        """Yield at least the files that begin with `start`, in the subfolders that `enter` accepts."""

    def glob(self, pattern: str) -> Iterator[str]:
        self._listed = {}
        yield from self.find_matches(pattern, PurePosixPath(pattern).parts)

    def find_matches(self, pattern: str, parts: Sequence[str]) -> Iterator[str]:
        fixed = tuple(takewhile(lambda part: not re.search(r"[*?[]", part), parts[:-1]))
        start = re.split(r"[*?[]", parts[len(fixed)])[0]
        is_own = parts[0] == OWN_FOLDER

        def enter(folder: str) -> bool:
            names = folder.split("/")
            if not is_own and (OWN_FOLDER in names or is_ignored(folder, parts)):
                return False
            return any(matches(names, parts[:end]) for end in range(len(parts)))

        depth = None if "**" in parts else len(parts) - len(fixed)
        for count, (name, info) in enumerate(self.walk("/".join(fixed), start, enter, depth)):
            if not is_own:  # Publishing must continue after a Stop.
                self.monitor.check()
            if count > MAX_ENTRIES:
                message = f"{pattern} has over {MAX_ENTRIES:,} names to look through. Narrow it."
                raise StepError("too_many_files", message)
            if info and name not in self._listed and matches(name.split("/"), parts):
                self._listed[name] = info
                yield name

    def stat_listed(self, name: str) -> FileInfo | None:
        return self._listed.get(name)

    def normalize_name(self, name: str) -> str:
        normalized = posixpath.normpath(name)
        if "\0" in name or normalized.startswith("/") or normalized.split("/")[0] == "..":
            raise guard.refuse_outside(self.endpoint, name)
        return normalized

    def refuse_lost(self, error: Exception) -> StepError:
        return StepError(
            "connection_failed",
            f"Connection {self.endpoint.name} got no answer from {self.endpoint.host}:{self.port} "
            f"({type(error).__name__}). Check the host and port, and that the server is up.",
            transient=True,
        )

    def find_addresses(self) -> list[str]:
        if addresses := guard.resolve_server(self.endpoint):
            return addresses
        raise StepError("bad_url", f"Connection {self.endpoint.name} needs a host, not a socket.")

    def open_socket(self, addresses: Sequence[str]) -> socket.socket:
        for address in addresses[:-1]:
            with suppress(OSError):
                return self.open_socket([address])
        sock = socket.create_connection((addresses[-1], self.port), CONNECT_SECONDS)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.track_socket(sock)
        return sock

    def track_socket(self, sock: socket.socket) -> None:
        self._sockets.add(sock)

    def cancel(self) -> None:
        for sock in list(self._sockets):
            with suppress(OSError):
                socket.socket.shutdown(sock, socket.SHUT_RDWR)

    @contextmanager
    def stoppable(self) -> Iterator[None]:
        """Let a Stop close the sockets. Never use this around a commit, whose outcome must stay known."""
        try:
            with self.monitor.cancelling(self.cancel):
                yield
        except (OSError, StepError):
            self.monitor.check()
            raise

    def open_chunks(
        self,
        name: str,
        size: int,
        fetch: Callable[[int, int], bytes],
        close: Callable[[], None] = lambda: None,
    ) -> BinaryIO:
        """Return a seekable stream that reads by calling `fetch(offset, length)`."""

        def fetch_whole(offset: int, length: int) -> bytes:
            with self.stoppable(), self.calling(name):
                chunk = fetch(offset, length)
                if len(chunk) != length:
                    raise refuse_changed(name)
                return chunk

        return io.BufferedReader(_ChunkReader(size, fetch_whole, close))


class _ChunkReader(io.RawIOBase):
    def __init__(self, size: int, fetch: Callable[[int, int], bytes], close: Callable[[], None]) -> None:
        self._size, self._fetch, self._close = size, fetch, close
        self._position = self._start = 0
        self._chunk = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError("A position before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        if not 0 <= (at := self._position - self._start) < len(self._chunk):
            grown = 2 * len(self._chunk) if at == len(self._chunk) else 0
            length = min(max(grown, len(buffer), FIRST_CHUNK_BYTES), LARGEST_CHUNK_BYTES)
            self._chunk = self._fetch(self._position, min(length, self._size - self._position))
            self._start, at = self._position, 0
        taken = memoryview(self._chunk)[at : at + len(buffer)]
        buffer[: len(taken)] = taken
        self._position += len(taken)
        return len(taken)

    def close(self) -> None:
        if not self.closed:
            super().close()
            with suppress(OSError, StepError):
                self._close()
