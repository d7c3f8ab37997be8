"""A temporary folder for each process, so that what a killed one leaves behind is found and removed.

A process holds a lock on its folder, which the kernel gives up when the process dies.
"""

import atexit
import fcntl
import os
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from apps.engine.guard import SCRATCH_PREFIX


def claim_scratch_folder(**signal: object) -> None:
    """Send this process's temporary files to a new folder, and delete the folders of dead processes."""
    delete_abandoned_folders()
    # Another process that is cleaning up may take a new folder before it is locked.
    while _lock(folder := Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=_find_root()))) is None:
        pass
    tempfile.tempdir = str(folder)
    atexit.register(_remove, folder, os.getpid())


def delete_abandoned_folders() -> None:
    for folder in _find_root().glob(f"{SCRATCH_PREFIX}*"):
        if (lock := _lock(folder)) is not None:
            shutil.rmtree(folder, ignore_errors=True)
            os.close(lock)


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child inherits this handler.
        shutil.rmtree(folder, ignore_errors=True)


@cache
def _find_root() -> Path:
    return Path(tempfile.gettempdir())


def _lock(folder: Path) -> int | None:
    """Lock a folder and return the descriptor, or None if the folder is in use, gone or another user's."""
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if folder.exists():
            return descriptor
    os.close(descriptor)
    return None
