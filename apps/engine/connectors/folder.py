"""Files in a folder on the worker's machine."""

import errno
import fcntl
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cache, cached_property
from glob import has_magic
from pathlib import Path, PurePosixPath
from stat import S_IMODE, S_ISREG
from typing import BinaryIO
from uuid import uuid4

from apps.engine import guard
from apps.engine.connectors.files.descriptors import (
    enter_folder,
    look_up,
    open_new,
    open_to_read,
    sync_folder,
)
from apps.engine.connectors.files.wildcards import is_ignored
from apps.engine.connectors.store import FileInfo, FileStore
from apps.engine.errors import StepError


def _is_on_network(path: Path) -> bool:
    mounts = [
        line.split()[1:3] for line in Path("/proc/self/mounts").read_text(errors="replace").splitlines()
    ]
    return any(
        kind.startswith(("nfs", "cifs", "smb", "fuse.", "ceph", "9p", "virtiofs"))
        and path.is_relative_to(place.replace("\\040", " "))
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
                f"Connection {self.endpoint.name} does not lead to a folder. Create it, or fix the URL.",
            )
        return root

    def _resolve_path(self, name: str) -> Path:
        # Resolved on every use, since the file may have been replaced by a link.
        self._find_root()
        return guard.resolve_inside(self.endpoint, name)

    @contextmanager
    def _parent(self, name: str, *, create: bool = False) -> Iterator[tuple[int, str]]:
        """Yield the descriptor of a file's folder, and the file's name in that folder."""
        path = self._resolve_path(name)
        with enter_folder(path.parent, create=create) as folder:
            yield folder, path.name

    def resolve(self, name: str) -> str:
        root = str(self._find_root())
        return str(guard.resolve_inside(self.endpoint, name)).removeprefix(root).lstrip("/") or "."

    def address(self, name: str) -> str:
        return f"file://{self._resolve_path(name)}"

    def stat(self, name: str) -> FileInfo | None:
        with suppress(FileNotFoundError, NotADirectoryError), self._parent(name) as place:
            if (found := look_up(*place)) and S_ISREG(found.st_mode):
                return FileInfo(found.st_size, datetime.fromtimestamp(found.st_mtime, UTC))
        return None

    @cached_property
    def _root(self) -> Path:
        return self._find_root()

    @cached_property
    def has_own_clock(self) -> bool:
        return sys.platform == "linux" and _is_on_network(self._root)

    def find_last_change(self, name: str) -> datetime | None:
        with suppress(OSError):
            # Towpath sets the date of files that it stages itself, such as a listener's body, to 1970.
            if (found := (self._root / name).stat()).st_mtime:
                return datetime.fromtimestamp(found.st_ctime, UTC)
        return None

    def is_being_written(self, name: str) -> bool | None:
        # Linux refuses a read lease on a file that is open for writing. Only its owner and root may ask.
        if sys.platform != "linux" or _is_on_network(self._resolve_path(name)):
            return None
        try:
            with self.open(name) as stream:
                # The usual signal for a broken lease would end this process.
                fcntl.fcntl(stream, fcntl.F_SETSIG, signal.SIGURG)
                fcntl.fcntl(stream, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError as error:
            return True if error.errno == errno.EAGAIN else None
        return False

    def glob(self, pattern: str) -> Iterator[str]:
        root = self._find_root()

        @cache
        def may_list(folder: Path) -> bool:
            # Even an error message would reveal the names of the files behind a link.
            try:
                guard.resolve_inside(self.endpoint, str(folder.relative_to(root)))
            except StepError:
                return False
            return True

        # pathlib silently skips a folder that it may not list, which would leave files out unnoticed.
        parts = PurePosixPath(pattern).parts
        for depth in (depth for depth, part in enumerate(parts) if has_magic(part)):
            for folder in root.glob("/".join(parts[:depth])) if depth else [root]:
                if folder.is_dir() and not os.access(folder, os.R_OK | os.X_OK, effective_ids=True):
                    name = "/".join(folder.relative_to(root).parts)
                    if may_list(folder) and not is_ignored(name, parts):
                        raise OSError(errno.EACCES, f"The worker may not list the folder /{name}")
        found = (path for path in root.glob(pattern) if may_list(path.parent) and path.is_file())
        return (str(path.relative_to(root)) for path in found)

    def open(self, name: str) -> BinaryIO:
        with self._parent(name) as place:
            return open_to_read(*place)

    @contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        with self._parent(name, create=True) as (folder, new):
            with open_new(folder, new) as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            sync_folder(folder)

    def put_if_absent(self, name: str, content: bytes) -> bool:
        with self._parent(name, create=True) as (folder, new):
            draft = f"{new}.{uuid4().hex}.draft"
            try:
                with open_new(folder, draft) as stream:
                    stream.write(content)
                    stream.flush()
                    os.fsync(stream.fileno())
                # Unlike a rename, a link never replaces what is there.
                os.link(draft, new, src_dir_fd=folder, dst_dir_fd=folder, follow_symlinks=False)
            except FileExistsError:
                return False
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(draft, dir_fd=folder)
            sync_folder(folder)
        return True

    def prepare_destination(self, name: str) -> None:
        with self._parent(name, create=True) as (folder, new):
            if (found := look_up(folder, new)) and not S_ISREG(found.st_mode):
                raise OSError(errno.EISDIR, "It is not an ordinary file")
            if not os.access(".", os.W_OK | os.X_OK, dir_fd=folder):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))
            if os.fstat(folder).st_dev != self._find_root().stat().st_dev:
                raise OSError(errno.EXDEV, "It is on another disk, and needs a connection of its own")

    def move(self, name: str, destination: str) -> None:
        with self._parent(name) as (here, old), self._parent(destination, create=True) as (there, new):
            if (replaced := look_up(there, new)) and S_ISREG(replaced.st_mode):
                # A file that was private must not become public by being replaced.
                with open_to_read(here, old) as stream:
                    os.fchmod(stream.fileno(), S_IMODE(replaced.st_mode))
            os.replace(old, new, src_dir_fd=here, dst_dir_fd=there)
            sync_folder(there)

    def move_if_absent(self, name: str, destination: str) -> bool:
        with self._parent(name) as (here, old), self._parent(destination, create=True) as (there, new):
            try:
                os.link(old, new, src_dir_fd=here, dst_dir_fd=there, follow_symlinks=False)
            except FileExistsError:
                return False
            except PermissionError:
                # Linux refuses a link to another user's file, such as an upload. Rely on the step's lock.
                if look_up(there, new):
                    return False
                os.rename(old, new, src_dir_fd=here, dst_dir_fd=there)
                sync_folder(there)
                return True
            sync_folder(there)
            try:
                os.unlink(old, dir_fd=here)
            except PermissionError:
                os.unlink(new, dir_fd=there)
                raise
        return True

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError), self._parent(name) as (folder, old):
            os.unlink(old, dir_fd=folder)

    def remove_folder(self, name: str) -> None:
        with suppress(OSError), self._parent(name) as (folder, old):
            os.rmdir(old, dir_fd=folder)
