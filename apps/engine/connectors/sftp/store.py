"""The protocol's own rename never replaces a file, and OpenSSH's extension does so in one step."""

import errno
import io
import posixpath
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cached_property
from operator import methodcaller
from stat import S_IMODE, S_ISDIR, S_ISLNK, S_ISREG
from tempfile import TemporaryFile
from typing import Any, BinaryIO, TypeVar
from uuid import uuid4

import paramiko
from paramiko.sftp import CMD_EXTENDED

from apps.engine.connectors.files.remote import ANSWER_SECONDS, Entry, RemoteStore
from apps.engine.connectors.sftp.connect import sign_in
from apps.engine.connectors.store import OWN_FOLDER, FileInfo, refuse_changed
from apps.engine.errors import StepError

LOST = (paramiko.SSHException, paramiko.SFTPError, EOFError, TimeoutError, ConnectionError)
REQUEST_BYTES = 32_768
KEEPALIVE_SECONDS = 30

T = TypeVar("T")


class SFTP(RemoteStore):
    _renames_safely = False
    _client: Any = None

    @property
    def has_own_clock(self) -> bool:
        return True

    def _connect(self) -> Any:
        try:
            transport = paramiko.Transport(self.dial(self.find_addresses()))
            self._closing.callback(transport.close)
            with self.stoppable():
                sign_in(self.endpoint, transport)
                client: Any = paramiko.SFTPClient.from_transport(transport)
            transport.set_keepalive(KEEPALIVE_SECONDS)
            client.get_channel().settimeout(ANSWER_SECONDS)
        except (*LOST, OSError) as error:
            self.monitor.check()
            raise self.refuse_lost(error) from None
        return client

    def _ask(self, request: Callable[[Any], T]) -> T:
        """Make a request that changes nothing, and repeat it on a new connection if the old one was cut.

        Servers and firewalls cut a connection that is idle while a step works on its other end. Every change
        begins with such a request, and is itself never repeated.
        """
        was_connected = self._client is not None
        try:
            with self._talking() as client:
                return request(client)
        except StepError as error:
            if error.code != "connection_failed" or not was_connected or self.monitor.stopped.is_set():
                raise
        self._client.get_channel().get_transport().close()
        self._client = self._connect()
        self.monitor.log(f"Connection {self.endpoint.name} was cut, and has signed in again.")
        with self._talking() as client:
            return request(client)

    @contextmanager
    def _talking(self) -> Iterator[Any]:
        client = self._client = self._client or self._connect()
        try:
            yield client
        except UnicodeError:
            raise OSError(errno.EILSEQ, "A name in that folder is not in UTF-8") from None
        except (*LOST, OSError) as error:
            if isinstance(error, LOST) or client.get_channel().closed:
                raise self.refuse_lost(error) from None
            if isinstance(error, OSError) and not error.strerror:
                raise OSError(errno.EIO, f"The server refused ({str(error)[:100]})") from None
            raise

    @cached_property
    def _root(self) -> str:
        folder = self.endpoint.database
        is_home = folder.partition("/")[0] in ("", "~")
        with suppress(OSError):
            asked = "." + folder.removeprefix("~") if is_home else f"/{folder}"
            root: str = self._ask(lambda client: client.normalize(asked))
            if S_ISDIR(self._ask(lambda client: client.stat(root)).st_mode):
                return root
        message = f"Connection {self.endpoint.name} does not lead to a folder. Create it, or fix the URL."
        raise StepError("missing_folder", message)

    def _find(self, name: str) -> str:
        """The real path. It is asked at every use, since a file may have become a link since the last."""
        path, missing = posixpath.normpath(posixpath.join(self._root, self.tidy(name))), []
        with self.calling(name):
            while path != self._root:
                with suppress(FileNotFoundError):
                    path = self._ask(methodcaller("normalize", path))
                    break
                path, last = posixpath.split(path)
                missing.append(last)
        if not f"{path}/".startswith(self._root.rstrip("/") + "/"):
            raise self.refuse_outside(name)
        return posixpath.join(path, *reversed(missing))

    def _look(self, path: str) -> Any:
        with suppress(FileNotFoundError):
            # A link that is left here is one that the server would not resolve, and may lead anywhere.
            return self._ask(methodcaller("lstat", path))
        return None

    def describe(self) -> str:
        with self.calling("its folder"):
            entries = len(self._ask(methodcaller("listdir", self._root)))
        return f"An SFTP folder with {entries:,} {'entry' if entries == 1 else 'entries'}"

    def resolve(self, name: str) -> str:
        return posixpath.relpath(self._find(name), self._root)

    def address(self, name: str) -> str:
        # Without the user, so that two accounts on one server share their locks.
        return f"sftp://{self.endpoint.host.lower()}:{self.port}{self._find(name)}"

    def stat(self, name: str) -> FileInfo | None:
        return _to_info(self._look(self._find(name)))

    def walk(
        self, folder: str, start: str, enter: Callable[[str], bool], depth: int | None
    ) -> Iterator[Entry]:
        folders = [folder]
        while folders:
            path, entries = self._find(folder := folders.pop()), []
            with suppress(FileNotFoundError):
                entries = self._ask(methodcaller("listdir_attr", path))
            for entry in entries:
                name = posixpath.join(folder, entry.filename)
                if S_ISDIR(entry.st_mode or 0) and enter(name):
                    folders.append(name)
                if S_ISLNK(entry.st_mode or 0):
                    # A link that leaves the folder is listed too, so that it is refused and not passed over.
                    yield name, _to_info(self._follow(name))
                else:
                    yield name, _to_info(entry)

    def _follow(self, name: str) -> Any:
        with suppress(OSError):
            return self._ask(methodcaller("stat", posixpath.join(self._root, name)))
        return None

    def open(self, name: str) -> BinaryIO:
        path = self._find(name)
        file = self._ask(methodcaller("open", path, "rb"))
        with self._talking():
            opened = file.stat()

        def read(client: Any, offset: int, length: int) -> bytes:
            nonlocal file
            if file.sftp is not client:
                try:
                    file = client.open(path, "rb")
                except FileNotFoundError:
                    raise refuse_changed(name) from None
            if _to_info(file.stat()) != _to_info(opened):
                raise refuse_changed(name)
            if length > REQUEST_BYTES:
                _request_ahead(file, offset, offset + length)
            file.seek(offset)
            return bytes(file.read(length))

        def fetch(offset: int, length: int) -> bytes:
            return self._ask(lambda client: read(client, offset, length))

        def close() -> None:
            with self._talking():
                file.close()

        return self.open_pieces(name, opened.st_size, fetch, close)

    def _make_folder(self, path: str) -> None:
        if not self._look(path):
            self._make_folder(posixpath.dirname(path))
            try:
                with self._talking() as client:
                    client.mkdir(path)
            except OSError:
                if not self._look(path):
                    raise

    @contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        # The writers want more of a file than the library's offers.
        with TemporaryFile() as scratch:
            yield scratch
            scratch.seek(0)
            # A Stop leaves the line up, so that what was sent can be removed.
            self._send(self._find(name), scratch, self.monitor.check)

    def _send(self, path: str, content: BinaryIO, check: Callable[[], None] = lambda: None) -> None:
        self._make_folder(posixpath.dirname(path))
        with self._talking() as client, client.open(path, "wxb") as file:
            file.set_pipelined()
            while piece := content.read(REQUEST_BYTES):
                check()
                file.write(piece)
            file.flush()
            # The library drops the errors of writes that it did not wait for.
            while file._reqs:
                client._read_response(file._reqs.popleft())
            with suppress(OSError):  # Only OpenSSH offers it.
                client._request(CMD_EXTENDED, "fsync@openssh.com", file.handle)
            if file.stat().st_size != content.tell():
                raise OSError(errno.ENOSPC, "The server kept only part of it. Its disk may be full")

    def put_if_absent(self, name: str, content: bytes) -> bool:
        self._check_renames()
        draft = f"{self._find(name)}.{uuid4().hex}.draft"
        self._send(draft, io.BytesIO(content))
        if not (won := self._rename(draft, self._find(name))):
            self._unlink(draft)
        return won

    def _rename(self, old: str, new: str) -> bool:
        try:
            with self._talking() as client:
                client.rename(old, new)
        except OSError:
            if self._look(new) and self._look(old):
                return False
            raise
        return True

    def _check_renames(self) -> None:
        if self._renames_safely:
            return
        first, second = (self._find(f"{OWN_FOLDER}/probe.{uuid4().hex}") for _ in range(2))
        for path in (first, second):
            self._send(path, io.BytesIO())
        if not self._rename(first, second):
            with suppress(OSError), self._talking() as client:
                client.posix_rename(first, second)
                self._renames_safely = True
        for path in (first, second):
            self._unlink(path)
        if not self._renames_safely:
            raise StepError(
                "unsafe_target",
                f"The server of connection {self.endpoint.name} cannot rename files as OpenSSH does, so rows "
                "could be lost or doubled there. Write to a folder, then send the file with a `file` step.",
            )

    def prepare_destination(self, name: str) -> None:
        if (found := self._look(path := self._find(name))) and not _to_info(found):
            raise OSError(errno.EISDIR, "It is not an ordinary file")
        self._make_folder(posixpath.dirname(path))

    def move(self, name: str, destination: str) -> None:
        old, new = self._find(name), self._find(destination)
        self._make_folder(posixpath.dirname(new))
        if not (found := self._look(new)) and self.move_if_absent(name, destination):
            return
        with self._talking() as client:
            if found:
                # A file that was private must not become public by being replaced.
                with suppress(PermissionError):
                    client.chmod(old, S_IMODE(found.st_mode))
            client.posix_rename(old, new)

    def move_if_absent(self, name: str, destination: str) -> bool:
        old, new = self._find(name), self._find(destination)
        self._make_folder(posixpath.dirname(new))
        if self._look(new):
            return False
        try:
            return self._rename(old, new)
        except PermissionError:
            # OpenSSH renames by making a link, which Linux refuses for another user's file.
            with self._talking() as client:
                client.posix_rename(old, new)
            return True

    def remove(self, name: str) -> None:
        self._unlink(self._find(name))

    def remove_folder(self, name: str) -> None:
        path = self._find(name)
        with suppress(OSError), self._talking() as client:
            client.rmdir(path)

    def _unlink(self, path: str) -> None:
        with self._talking() as client, suppress(FileNotFoundError):
            client.remove(path)


def _request_ahead(file: Any, start: int, end: int) -> None:
    """As `readv` does, but not in a thread of its own, where a cut connection would print a traceback.

    The requests for one piece take a few kB, so sending them never waits for their answers to be read.
    """
    file._prefetching, file._prefetch_done = True, False
    requests = [(at, min(REQUEST_BYTES, end - at)) for at in range(start, end, REQUEST_BYTES)]
    file._prefetch_thread(requests, None)


def _to_info(found: Any) -> FileInfo | None:
    if not found or not S_ISREG(found.st_mode or 0):
        return None
    return FileInfo(found.st_size, datetime.fromtimestamp(found.st_mtime or 0, UTC))
