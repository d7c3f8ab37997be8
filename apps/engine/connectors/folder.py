"""Files in a folder on the worker's machine."""

import errno
import fcntl
import os
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

from apps.engine import guard
from apps.engine.connectors.store import FileInfo, FileStore
from apps.engine.errors import StepError


def _sync_folder(folder: Path) -> None:
    """Without this, a new name may not survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _is_on_network(path: Path) -> bool:
    mounts = [
        line.split()[1:3] for line in Path("/proc/self/mounts").read_text(errors="replace").splitlines()
    ]
    return any(
        kind.startswith(("nfs", "cifs", "smb")) and path.is_relative_to(place.replace("\\040", " "))
        for place, kind in mounts
    )


class Folder(FileStore):
    def describe(self) -> str:
        with self.calling("its folder"):
            entries = sum(1 for _ in self._find_root().iterdir())
        return f"A folder with {entries:,} {'entry' if entries == 1 else 'entries'}"

    def _find_root(self) -> Path:
        root = guard.resolve_path(self.endpoint)
        if not root.is_dir():
            raise StepError(
                "missing_folder",
                f"Connection {self.endpoint.name} does not lead to a folder. Create it, or mend the URL.",
            )
        return root

    def _find(self, name: str) -> Path:
        # Asked at every use, since a file may have become a link since the last.
        self._find_root()
        return guard.resolve_inside(self.endpoint, name)

    def resolve(self, name: str) -> str:
        return str(self._find(name).relative_to(self._find_root()))

    def address(self, name: str) -> str:
        return f"file://{self._find(name)}"

    def stat(self, name: str) -> FileInfo | None:
        if not (path := self._find(name)).is_file():
            return None
        found = path.stat()
        return FileInfo(found.st_size, datetime.fromtimestamp(found.st_mtime, UTC))

    def is_being_written(self, name: str) -> bool:
        # Linux refuses a lease on such a file. It answers only the file's owner, and root.
        if sys.platform == "linux":
            try:
                with self.open(name) as stream:
                    # The usual signal for a broken lease would end this process.
                    fcntl.fcntl(stream, fcntl.F_SETSIG, signal.SIGURG)
                    fcntl.fcntl(stream, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            except OSError as error:
                # A network disk may refuse every lease in the same words.
                return error.errno == errno.EAGAIN and not _is_on_network(self._find(name))
        return False

    def glob(self, pattern: str) -> Iterator[str]:
        root = self._find_root()

        @cache
        def may_list(folder: Path) -> bool:
            # Even a refusal would tell what the files behind a link are called.
            try:
                guard.resolve_inside(self.endpoint, str(folder.relative_to(root)))
            except StepError:
                return False
            return True

        found = (path for path in root.glob(pattern) if may_list(path.parent) and path.is_file())
        return (str(path.relative_to(root)) for path in found)

    def open(self, name: str) -> BinaryIO:
        return open(self._find(name), "rb", opener=lambda path, flags: os.open(path, flags | os.O_NOFOLLOW))

    @contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        path = self._find(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        _sync_folder(path.parent)

    def put_if_absent(self, name: str, content: bytes) -> bool:
        draft = f"{name}.{uuid4().hex}.draft"
        try:
            with self.create(draft) as stream:
                stream.write(content)
            # Unlike a rename, a link never replaces what is there.
            os.link(self._find(draft), self._find(name))
        except FileExistsError:
            return False
        finally:
            self.remove(draft)
        _sync_folder(self._find(name).parent)
        return True

    def prepare_destination(self, name: str) -> None:
        path = self._find(name)
        if path.exists() and not path.is_file():
            raise OSError(errno.EISDIR, "It is not an ordinary file")
        path.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(path.parent, os.W_OK | os.X_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        if path.parent.stat().st_dev != self._find_root().stat().st_dev:
            raise OSError(errno.EXDEV, "It is on another disk, and needs a connection of its own")

    def move(self, name: str, destination: str) -> None:
        old, new = self._find(name), self._find(destination)
        new.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            # A file that was private must not become public by being replaced.
            shutil.copymode(new, old)
        old.replace(new)
        _sync_folder(new.parent)

    def move_if_absent(self, name: str, destination: str) -> bool:
        old, new = self._find(name), self._find(destination)
        new.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(old, new)
        except FileExistsError:
            return False
        except PermissionError:
            # Linux refuses a link to another user's file, such as an upload. The step's lock must do here.
            if new.exists():
                return False
            old.rename(new)
            _sync_folder(new.parent)
            return True
        _sync_folder(new.parent)
        try:
            old.unlink()
        except PermissionError:
            new.unlink()
            raise
        return True

    def remove(self, name: str) -> None:
        self._find(name).unlink(missing_ok=True)
