"""The connector through which workflows read a tenant's uploads."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, BinaryIO, NoReturn, cast

from django.core.files.storage import default_storage

from apps.connections.models import Upload
from apps.engine.connectors.store import FileInfo, FileStore
from apps.engine.errors import StepError


class UploadStore(FileStore):
    files_appear_whole = True

    @cached_property
    def _uploads(self) -> dict[str, Upload]:
        """Read once, so that all passes over a file see the same version of it."""
        return {
            one.name: one for one in Upload.objects.filter(connection__tenant=int(self.endpoint.database))
        }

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
        try:
            return cast(BinaryIO, default_storage.open(self._uploads[name].stored_as))
        except FileNotFoundError:
            message = (
                f"{name} was replaced or deleted while it was being read. Run again. If it was not, "
                "ask a site admin whether the workers use the same file storage as the web server."
            )
            raise StepError("file_changed", message, transient=True) from None

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        message = f"Connection {self.endpoint.name} holds uploads, which workflows can only read."
        raise StepError("read_only", f"{message} Write to another.")

    open_ledger = begin_test_run = prepare_destination = _refuse
    create = put_if_absent = move = move_if_absent = remove = _refuse
