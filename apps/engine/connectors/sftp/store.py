"""The SFTP file store. SFTP's rename never replaces a file; OpenSSH's posix-rename does so atomically."""

import errno
import io
import posixpath
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cached_property, partial
from operator import methodcaller
from stat import S_IMODE, S_ISDIR, S_ISLNK, S_ISREG
from tempfile import TemporaryFile
from typing import Any, BinaryIO, TypeVar
from uuid import uuid4

import paramiko
from paramiko.sftp import CMD_EXTENDED

from apps.engine import guard
from apps.engine.connectors.files.remote import RESPONSE_SECONDS, Entry, RemoteStore
from apps.engine.connectors.store import OWN_FOLDER, FileInfo
from apps.engine.errors import StepError
from apps.engine.formats.read.source import refuse_changed
from apps.engine.ssh import tunnel
from apps.engine.ssh.login import Login, sign_in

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
        at = self.endpoint
        secrets = {name: at.secrets.get(name, "") for name in ("private_key", "passphrase", "password")}
        host_key = at.options.get("host_key", "")
        # With no host, each of the keys counts. A server's next key often comes under another name.
        login = Login(f"connection {at.name}", "", self.port, at.username, host_key, **secrets)
        try:
            with self.stoppable():
                transport = sign_in(login, self._open_transport)
                client: Any = paramiko.SFTPClient.from_transport(transport)
            transport.set_keepalive(KEEPALIVE_SECONDS)
            client.get_channel().settimeout(RESPONSE_SECONDS)
        except (*LOST, OSError) as error:
            self.monitor.check()
            raise self.refuse_lost(error) from None
        return client

    def _open_transport(self) -> paramiko.Transport:
        if self.endpoint.bastion:
            opened = self.monitor.connect(partial(tunnel.open_socket, self.endpoint))
            self.track_socket(opened)
        else:
            opened = self.open_socket(self.find_addresses())
        transport = paramiko.Transport(opened)
        self._closing.callback(transport.close)
        return transport

    def refuse_lost(self, error: Exception) -> StepError:
        return tunnel.blame_hop(self.endpoint, super().refuse_lost(error))

    def _request(self, request: Callable[[Any], T]) -> T:
        """Make a read-only request, and retry it on a new connection if the old one was dropped.

        Servers and firewalls drop a connection that is idle while the step works on its other side. Every
        write begins with a read-only request, and is itself never retried.
        """
        was_connected = self._client is not None
        try:
            with self._using_client() as client:
                return request(client)
        except StepError as error:
            is_lost = error.code in ("connection_failed", "bastion_failed")
            if not (is_lost and was_connected) or self.monitor.stopped.is_set():
                raise
        self._client.get_channel().get_transport().close()
        self._client = self._connect()
        self.monitor.log(f"Connection {self.endpoint.name} was dropped, and has reconnected.")
        with self._using_client() as client:
            return request(client)

    @contextmanager
    def _using_client(self) -> Iterator[Any]:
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
            request = "." + folder.removeprefix("~") if is_home else f"/{folder}"
            root: str = self._request(lambda client: client.normalize(request))
            if S_ISDIR(self._request(lambda client: client.stat(root)).st_mode):
                return root
        message = f"Connection {self.endpoint.name} does not lead to a folder. Create it, or fix the URL."
        raise StepError("missing_folder", message)

    def _resolve_path(self, name: str) -> str:
        """Return the real path, resolved on every use since a link may have replaced the file."""
        path, missing = posixpath.normpath(posixpath.join(self._root, self.normalize_name(name))), []
        with self.calling(name):
            while path != self._root:
                with suppress(FileNotFoundError):
                    path = self._request(methodcaller("normalize", path))
                    break
                path, last = posixpath.split(path)
                missing.append(last)
        if not f"{path}/".startswith(self._root.rstrip("/") + "/"):
            raise guard.refuse_outside(self.endpoint, name)
        return posixpath.join(path, *reversed(missing))

    def _lstat(self, path: str) -> Any:
        with suppress(FileNotFoundError):
            # A link that remains here is one that the server would not resolve, so it may lead anywhere.
            return self._request(methodcaller("lstat", path))
        return None

    def describe(self) -> str:
        with self.calling("its folder"):
            entries = len(self._request(methodcaller("listdir", self._root)))
        return f"An SFTP folder with {entries:,} {'entry' if entries == 1 else 'entries'}"

    def resolve(self, name: str) -> str:
        return posixpath.relpath(self._resolve_path(name), self._root)

    def address(self, name: str) -> str:
        # Without the user, so that two accounts on one server share their locks.
        server = f"{self.endpoint.host.lower()}:{self.port}{self.endpoint.via}"
        return f"sftp://{server}{self._resolve_path(name)}"

    def stat(self, name: str) -> FileInfo | None:
        return _to_info(self._lstat(self._resolve_path(name)))

    def walk(
        self, folder: str, start: str, enter: Callable[[str], bool], depth: int | None
    ) -> Iterator[Entry]:
        folders = [folder]
        while folders:
            path, entries = self._resolve_path(folder := folders.pop()), []
            with suppress(FileNotFoundError):
                entries = self._request(methodcaller("listdir_attr", path))
            for entry in entries:
                name = posixpath.join(folder, entry.filename)
                if S_ISDIR(entry.st_mode or 0) and enter(name):
                    folders.append(name)
                if S_ISLNK(entry.st_mode or 0):
                    # List a link that leaves the folder too, so that it is refused and not silently skipped.
                    yield name, _to_info(self._follow(name))
                else:
                    yield name, _to_info(entry)

    def _follow(self, name: str) -> Any:
        with suppress(OSError):
            return self._request(methodcaller("stat", posixpath.join(self._root, name)))
        return None

    def open(self, name: str) -> BinaryIO:
        path = self._resolve_path(name)
        file = self._request(methodcaller("open", path, "rb"))
        with self._using_client():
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
                _prefetch(file, offset, offset + length)
            file.seek(offset)
            return bytes(file.read(length))

        def fetch(offset: int, length: int) -> bytes:
            return self._request(lambda client: read(client, offset, length))

        def close() -> None:
            with self._using_client():
                file.close()

        return self.open_chunks(name, opened.st_size, fetch, close)

    def _make_folder(self, path: str) -> None:
        if not self._lstat(path):
            self._make_folder(posixpath.dirname(path))
            try:
                with self._using_client() as client:
                    client.mkdir(path)
            except OSError:
                if not self._lstat(path):
                    raise

    @contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        # The format writers need more file methods than paramiko's file object has.
        with TemporaryFile() as scratch:
            yield scratch
            scratch.seek(0)
            # A Stop leaves the connection open, so that the partial upload can be removed.
            self._send(self._resolve_path(name), scratch, self.monitor.check)

    def _send(self, path: str, content: BinaryIO, check: Callable[[], None] = lambda: None) -> None:
        self._make_folder(posixpath.dirname(path))
        with self._using_client() as client, client.open(path, "wxb") as file:
            file.set_pipelined()
            while chunk := content.read(REQUEST_BYTES):
                check()
                file.write(chunk)
            file.flush()
            # paramiko drops the errors of pipelined writes unless their responses are read.
            while file._reqs:
                client._read_response(file._reqs.popleft())
            with suppress(OSError):  # Only OpenSSH offers it.
                client._request(CMD_EXTENDED, "fsync@openssh.com", file.handle)
            if file.stat().st_size != content.tell():
                raise OSError(errno.ENOSPC, "The server kept only part of it. Its disk may be full")

    def put_if_absent(self, name: str, content: bytes) -> bool:
        self._check_renames()
        draft = f"{self._resolve_path(name)}.{uuid4().hex}.draft"
        self._send(draft, io.BytesIO(content))
        if not (won := self._rename(draft, self._resolve_path(name))):
            self._unlink(draft)
        return won

    def _rename(self, old: str, new: str) -> bool:
        try:
            with self._using_client() as client:
                client.rename(old, new)
        except OSError:
            if self._lstat(new) and self._lstat(old):
                return False
            raise
        return True

    def _check_renames(self) -> None:
        if self._renames_safely:
            return
        first, second = (self._resolve_path(f"{OWN_FOLDER}/probe.{uuid4().hex}") for _ in range(2))
        for path in (first, second):
            self._send(path, io.BytesIO())
        if not self._rename(first, second):
            with suppress(OSError), self._using_client() as client:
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
        if (found := self._lstat(path := self._resolve_path(name))) and not _to_info(found):
            raise OSError(errno.EISDIR, "It is not an ordinary file")
        self._make_folder(posixpath.dirname(path))

    def move(self, name: str, destination: str) -> None:
        old, new = self._resolve_path(name), self._resolve_path(destination)
        self._make_folder(posixpath.dirname(new))
        if not (found := self._lstat(new)) and self.move_if_absent(name, destination):
            return
        with self._using_client() as client:
            if found:
                # A file that was private must not become public by being replaced.
                with suppress(PermissionError):
                    client.chmod(old, S_IMODE(found.st_mode))
            client.posix_rename(old, new)

    def move_if_absent(self, name: str, destination: str) -> bool:
        old, new = self._resolve_path(name), self._resolve_path(destination)
        self._make_folder(posixpath.dirname(new))
        if self._lstat(new):
            return False
        try:
            return self._rename(old, new)
        except PermissionError:
            # OpenSSH renames by making a link, which Linux refuses for another user's file.
            with self._using_client() as client:
                client.posix_rename(old, new)
            return True

    def remove(self, name: str) -> None:
        self._unlink(self._resolve_path(name))

    def remove_folder(self, name: str) -> None:
        path = self._resolve_path(name)
        with suppress(OSError), self._using_client() as client:
            client.rmdir(path)

    def _unlink(self, path: str) -> None:
        with self._using_client() as client, suppress(FileNotFoundError):
            client.remove(path)


def _prefetch(file: Any, start: int, end: int) -> None:
    """Prefetch a range as `readv` does, but without its thread, which prints a traceback on a disconnect.

    The requests for one chunk take a few kB, so sending them never blocks on unread responses.
    """
    # After a short read, paramiko fetches the rest of a range again and never frees what it had prefetched.
    file._prefetch_data.clear()
    file._prefetching, file._prefetch_done = True, False
    requests = [(at, min(REQUEST_BYTES, end - at)) for at in range(start, end, REQUEST_BYTES)]
    file._prefetch_thread(requests, None)


def _to_info(found: Any) -> FileInfo | None:
    if not found or not S_ISREG(found.st_mode or 0):
        return None
    return FileInfo(found.st_size, datetime.fromtimestamp(found.st_mtime or 0, UTC))
