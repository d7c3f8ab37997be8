"""The connector through which workflows read a tenant's uploads."""

import tempfile
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

from apps.engine.connectors.store import FileInfo, FileStore
from apps.engine.errors import StepError
from apps.engine.job import StoredFile, Uploads
from apps.engine.monitor import Monitor

CHUNK_BYTES = 1024 * 1024


def download(file: BinaryIO, path: Path, monitor: Monitor) -> None:
    """Copy a file that the portal stores, and close it. `path` exists only once it is whole."""
    part = path.with_name(f".{path.name}")
    with file, part.open("wb") as copy:
        while chunk := file.read(CHUNK_BYTES):
            monitor.check()
            copy.write(chunk)
    part.rename(path)


class UploadStore(FileStore):
    files_appear_whole = True

    @property
    def _portal(self) -> Uploads:
        if self.monitor.uploads is None:
            message = (
                f"The portal stores the files of {self.endpoint.name}, so only a step can read them here."
            )
            raise StepError("not_on_agent", message)
        return self.monitor.uploads

    @cached_property
    def _uploads(self) -> dict[str, StoredFile]:
        """Read once, so that all passes over a file see the same version of it."""
        return {one.name: one for one in self._portal.list_uploads()}

    @cached_property
    def _downloads(self) -> Path:
        return Path(self._closing.enter_context(tempfile.TemporaryDirectory(prefix="towpath-uploads-")))

    def describe(self) -> str:
        return f"{len(self._uploads):,} uploaded {'file' if len(self._uploads) == 1 else 'files'}"

    def resolve(self, name: str) -> str:
        return name.removeprefix("./")

    def address(self, name: str) -> str:
        return f"uploads://{self.endpoint.database}/{name}"

    def stat(self, name: str) -> FileInfo | None:
        upload = self._uploads.get(name)
        return FileInfo(upload.size, upload.uploaded_at) if upload else None

    def glob(self, pattern: str) -> Iterator[str]:
        return (name for name in self._uploads if fnmatchcase(name, pattern.removeprefix("**/")))

    def open(self, name: str) -> BinaryIO:
        key = self._uploads[name].key
        if "_downloads" not in vars(self) or not (self._downloads / Path(key).name).exists():
            file = self._portal.open_upload(key)
            if file.seekable():
                return file
            download(file, self._downloads / Path(key).name, self.monitor)
        return (self._downloads / Path(key).name).open("rb")

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        message = f"Connection {self.endpoint.name} holds uploads, which workflows can only read."
        raise StepError("read_only", f"{message} Write to another.")

    open_ledger = begin_test_run = prepare_destination = _refuse
    create = put_if_absent = move = move_if_absent = remove = _refuse
