"""Opens a real path without following links, so a link swapped in after the guard's check is refused."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_ISREG
from typing import BinaryIO

# O_PATH, where there is one, passes through a folder that may not be listed.
FOLDER = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW


@contextmanager
def enter_folder(path: Path, *, create: bool = False) -> Iterator[int]:
    """Yield a folder's descriptor, for use as `dir_fd`. A link anywhere in the path raises OSError."""
    held = os.open(path.anchor, FOLDER)
    try:
        for part in path.parts[1:]:
            above, held = held, _descend(held, part, create)
            os.close(above)
        yield held
    finally:
        os.close(held)


def _descend(folder: int, name: str, create: bool) -> int:
    try:
        return os.open(name, FOLDER, dir_fd=folder)
    except FileNotFoundError:
        if not create:
            raise
    with suppress(FileExistsError):
        os.mkdir(name, dir_fd=folder)
    return os.open(name, FOLDER, dir_fd=folder)


def look_up(folder: int, name: str) -> os.stat_result | None:
    try:
        return os.stat(name, dir_fd=folder, follow_symlinks=False)
    except FileNotFoundError:
        return None


def open_to_read(folder: int, name: str) -> BinaryIO:
    # Opening a named pipe would otherwise wait for a writer.
    descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    if not S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(errno.EISDIR, "It is not an ordinary file")
    os.set_blocking(descriptor, True)
    return os.fdopen(descriptor, "rb")


def open_new(folder: int, name: str) -> BinaryIO:
    return os.fdopen(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder), "wb")


def sync_folder(folder: int) -> None:
    """Flush a folder to disk, so that a new file name in it survives a power cut."""
    descriptor = os.open(".", os.O_RDONLY, dir_fd=folder)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
