"""Files in a folder on the worker's machine."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from apps.engine import guard
from apps.engine.connectors.base import Connector
from apps.engine.connectors.reader import Reader
from apps.engine.definition.copy import SourceSpec
from apps.engine.errors import StepError
from apps.engine.files import SourceFile, open_files

MAX_FILES = 100_000


class Folder(Connector):
    @cached_property
    def _readers(self) -> ExitStack:
        return ExitStack()

    def close(self) -> None:
        self._readers.close()

    def describe(self) -> str:
        with self._calling("its folder"):
            entries = sum(1 for _ in self._find_root().iterdir())
        return f"A folder with {entries:,} {'entry' if entries == 1 else 'entries'}"

    def read(self, source: SourceSpec, parameters: Mapping[str, Any]) -> Reader:
        if source.path is None:
            raise StepError(
                "bad_source",
                f"Connection {self.endpoint.name} is a folder. Read a `path`, not a `table` or a `query`.",
            )
        with self._calling(source.path):
            files = self._find_files(source.path)
        return self._readers.enter_context(
            open_files(files, source, self.monitor, connection=self.endpoint.name)
        )

    @contextmanager
    def _calling(self, what: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StepError(
                "unreadable_file", f"Connection {self.endpoint.name} cannot read {what}: {error.strerror}."
            ) from None

    def _find_root(self) -> Path:
        root = guard.resolve_path(self.endpoint)
        if not root.is_dir():
            raise StepError(
                "missing_folder",
                f"Connection {self.endpoint.name} does not lead to a folder. Create it, or mend the URL.",
            )
        return root

    def _find_files(self, pattern: str) -> list[SourceFile]:
        root = self._find_root()
        # A name that is really there wins, so that "report [final].csv" is no wildcard.
        literal = guard.resolve_inside(self.endpoint, pattern)
        names = [pattern] if literal.is_file() else self._match(root, pattern)
        if not names:
            raise StepError(
                "missing_file",
                f"No file in connection {self.endpoint.name} matches {pattern}. "
                "Check the name and its letter case, and that the file has arrived.",
            )
        # A file and a link to it must not both be loaded.
        paths = {guard.resolve_inside(self.endpoint, name): name for name in sorted(names)}
        return [
            SourceFile(name, path.stat().st_size, partial(self._open, name)) for path, name in paths.items()
        ]

    def _match(self, root: Path, pattern: str) -> list[str]:
        parts = PurePosixPath(pattern).parts
        if not parts or parts[0] == "/" or any(part == ".." or ("**" in part != "**") for part in parts):
            raise StepError(
                "bad_path",
                f"{pattern} names no file. Give a path relative to the folder of connection "
                f"{self.endpoint.name}, such as orders.csv, in/*.csv or **/*.csv.",
            )
        # Uploads under way and editors' lock files have such names.
        hidden = tuple(mark for mark in (".", "~$") if not any(part.startswith(mark) for part in parts))
        names = []
        for path in root.glob(pattern):
            self.monitor.check()
            relative = path.relative_to(root)
            if path.is_file() and not any(part.startswith(hidden) for part in relative.parts):
                names.append(str(relative))
            if len(names) > MAX_FILES:
                raise StepError("too_many_files", f"{pattern} matches over {MAX_FILES:,} files. Narrow it.")
        return names

    def _open(self, name: str) -> BinaryIO:
        # Asked again, since the file may have become a link since it was listed.
        path = guard.resolve_inside(self.endpoint, name)
        with self._calling(name):
            return open(path, "rb", opener=lambda path, flags: os.open(path, flags | os.O_NOFOLLOW))
