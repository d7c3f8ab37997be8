"""The base class of file stores. A subclass implements only a few primitives.

Names are relative to the connection's folder. Primitives raise OSError, or StepError for a name they refuse.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, partial
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, BinaryIO
from uuid import UUID

from apps.engine import guard
from apps.engine.connectors.base import Connector
from apps.engine.connectors.files.delta import check_not_replaced
from apps.engine.connectors.files.wildcards import is_ignored
from apps.engine.connectors.reader import Reader
from apps.engine.definition.copy import SourceSpec
from apps.engine.errors import FileAwaited, StepError
from apps.engine.formats.read import SourceFile, open_files
from apps.engine.formats.read.arrival import list_arrived
from apps.engine.formats.read.empty_rows import attach_empty_row_notes
from apps.engine.formats.read.source import keep_small, refuse_changed
from apps.engine.job import Table

if TYPE_CHECKING:
    from apps.engine.connectors.files.ledger import FileLedger

MAX_FILES = 100_000
# Holds the ledger, and files that are not yet published.
OWN_FOLDER = ".towpath"


@dataclass(frozen=True)
class FileInfo:
    size: int
    modified: datetime
    version: str = ""


class FileStore(Connector):
    source_key = "path"
    files_appear_whole = False

    @property
    def has_own_clock(self) -> bool:
        """Whether file dates come from another machine's clock, which may be wrong."""
        return False

    @abstractmethod
    def resolve(self, name: str) -> str:
        """Return a file's canonical name, which is the same for every path and link that leads to it."""

    @abstractmethod
    def address(self, name: str) -> str:
        """Return a file's URL without credentials, which is the same through every connection."""

    @abstractmethod
    def stat(self, name: str) -> FileInfo | None:
        """Return a file's size and date, or None if there is no regular file of that name."""

    @abstractmethod
    def glob(self, pattern: str) -> Iterator[str]:
        """Yield the names of the files that match a wildcard."""

    @abstractmethod
    def open(self, name: str) -> BinaryIO:
        """Open a file for reading and seeking."""

    @abstractmethod
    def create(self, name: str) -> AbstractContextManager[BinaryIO]:
        """Write a new file, which is durable once the block ends."""

    @abstractmethod
    def put_if_absent(self, name: str, content: bytes) -> bool:
        """Create a small file atomically. Of all callers that try one name, exactly one gets True."""

    @abstractmethod
    def move(self, name: str, destination: str) -> None:
        """Replace the destination atomically. Raises FileNotFoundError if the file has moved already."""

    @abstractmethod
    def move_if_absent(self, name: str, destination: str) -> bool:
        """Move a file. If the destination exists, change nothing and return False."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Delete a file, if it is there."""

    def create_copy(self, name: str, source: "FileStore", original: str) -> AbstractContextManager[BinaryIO]:
        """Like `create`, for the draft of a copy. The draft keeps the original's metadata."""
        return self.create(name)

    def create_replacement(self, name: str, replaced: str) -> AbstractContextManager[BinaryIO]:
        """Like `create`, for a draft that will replace the file `replaced`, if that exists."""
        return self.create(name)

    def prepare_destination(self, name: str) -> None:
        """Raise now if a later `move` to this name could not work."""

    def remove_folder(self, name: str) -> None:
        """Delete a folder, if it is empty and the store has folders."""

    def is_being_written(self, name: str) -> bool | None:
        """Whether a program has the file open for writing, or None if the store cannot tell."""
        return None

    def find_last_change(self, name: str) -> datetime | None:
        """Return when a listed file last changed, if the store keeps a date that a sender cannot set."""
        return None

    def stat_listed(self, name: str) -> FileInfo | None:
        """Like `stat`, for a name that `glob` has just returned."""
        return self.stat(name)

    @cached_property
    def _closing(self) -> ExitStack:
        return ExitStack()

    @cached_property
    def _ledger(self) -> "FileLedger":
        # Imported here, because the ledger is built on this module.
        from apps.engine.connectors.files.ledger import FileLedger

        return FileLedger(self)

    def open_ledger(self) -> "FileLedger":
        return self._ledger

    def begin_test_run(self, claim: UUID) -> None:
        self._ledger.is_test_run = True

    def close(self) -> None:
        with self._closing:
            # Close the ledger first, while the connection is still open.
            if "_ledger" in vars(self):
                self._ledger.close()

    @contextmanager
    def calling(self, what: str, *, writing: bool = False) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            code, verb = ("unwritable_file", "write") if writing else ("unreadable_file", "read")
            cause = error.strerror or type(error).__name__
            raise StepError(code, f"Connection {self.endpoint.name} cannot {verb} {what}: {cause}.") from None

    def locate(self, path: str) -> str:
        """Return the canonical name of a user's path, and refuse one in the ledger's folder."""
        name = self.resolve(path)
        if OWN_FOLDER in PurePosixPath(name.lower()).parts:
            message = f"{path} is in {OWN_FOLDER}, where Towpath keeps its ledger. Name another folder."
            raise StepError("path_refused", message)
        return name

    def identify(self, path: str) -> Table:
        """Return what a step must lock to write a file."""
        address = self.endpoint.qualify(self.address(self.locate(path)))
        return Table(address, f"{self.endpoint.name}: {path}", address)

    def read(self, source: SourceSpec, parameters: Mapping[str, Any]) -> Reader:
        return self.read_files(list_arrived(self, self._get_path(source), source), source)

    def read_sample(self, source: SourceSpec, rows: int) -> Reader:
        return self.read_files(self.list_files(self._get_path(source)), source)

    def _get_path(self, source: SourceSpec) -> str:
        if source.path is None:
            raise StepError(
                "bad_source",
                f"Connection {self.endpoint.name} is a folder. Read a `path`, not a `table` or a `query`.",
            )
        return source.path

    def list_sources(self) -> list[str]:
        with self.calling("its folder"):
            return self._match("**/*")

    def read_files(self, files: Sequence[SourceFile], source: SourceSpec) -> Reader:
        def verify() -> None:
            if changed := self.find_changed(self._get_path(source), files):
                raise refuse_changed(changed.path)

        check_not_replaced(self, (file.path for file in files if file.path != source.path))
        known, name = attach_empty_row_notes(self, keep_small(files)), self.endpoint.name
        return self._closing.enter_context(
            open_files(known, source, self.monitor, connection=name, verify=verify, partitioned=True)
        )

    def find_changed(self, pattern: str, files: Sequence[SourceFile]) -> SourceFile | None:
        """Return the first of the files that has changed since it was listed."""
        stamps = {file.path: file.stamp for file in self.list_files(pattern, missing_ok=True)}
        return next((file for file in files if stamps.get(file.path) != file.stamp), None)

    def list_files(self, pattern: str, *, missing_ok: bool = False) -> list[SourceFile]:
        """Return the files that match a name or a wildcard, sorted by name."""
        with self.calling(pattern), guard.following_folders_once():
            # An existing name wins, so that "report [final].csv" is not read as a wildcard.
            exact = self.stat(self.locate(pattern))
            names = [pattern] if exact else self._match(pattern)
            # A file and a link to it must not both be loaded.
            distinct = {self.locate(name): name for name in sorted(names)}
            files = [
                SourceFile(
                    name,
                    info.size,
                    partial(self._open_listed, name, info),
                    info.modified,
                    self.monitor.check,
                    version=info.version,
                )
                for name in distinct.values()
                if (info := exact or self.stat_listed(name))
            ]
        if not files and not missing_ok:
            raise self.refuse_missing(pattern)
        return files

    def refuse_missing(self, pattern: str) -> FileAwaited:
        return FileAwaited(
            "missing_file",
            f"No file in connection {self.endpoint.name} matches {pattern}. "
            "Check the name and its letter case, and that the file has arrived.",
            pattern,
        )

    def _match(self, pattern: str) -> list[str]:
        parts = PurePosixPath(pattern).parts
        if not parts or parts[0] == "/" or any(part == ".." or ("**" in part != "**") for part in parts):
            raise StepError(
                "bad_path",
                f"{pattern} names no file. Give a path relative to the folder of connection "
                f"{self.endpoint.name}, such as orders.csv, in/*.csv or **/*.csv.",
            )
        names = []
        for name in self.glob(pattern):
            self.monitor.check()
            if OWN_FOLDER not in name.split("/") and not is_ignored(name, parts):
                names.append(name)
            if len(names) > MAX_FILES:
                raise StepError("too_many_files", f"{pattern} matches over {MAX_FILES:,} files. Narrow it.")
        return names

    def _open_listed(self, name: str, listed: FileInfo) -> BinaryIO:
        with self.calling(name), guard.following_folders_once():
            if self.stat(real := self.locate(name)) != listed:
                raise refuse_changed(name)
            return self.open(real)
