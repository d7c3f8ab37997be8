"""Matches the columns of several files by name."""

from collections.abc import Sequence
from dataclasses import replace

from apps.engine.columns import Column, fold_name
from apps.engine.definition.files import SEPARATOR, ReadHints
from apps.engine.errors import StepError
from apps.engine.formats.read.source import ParsedFile
from apps.engine.formats.read.stored_types import merge_stated_types


def refuse_missing(name: str, path: str) -> StepError:
    return StepError("missing_column", f"Column `{name}` is missing from {path}. Check the header row.")


class ColumnNames:
    """The columns that the files declare, known before any row is read."""

    def __init__(self, case_sensitive: frozenset[str] = frozenset()) -> None:
        # Letter case is ignored, except in these folded names, which some file has in two cases.
        self.case_sensitive = case_sensitive
        self.alike: set[str] = set()  # such names, in the files added so far
        self._names: dict[str, str] = {}
        self._in_folders: dict[str, str] = {}
        # For each set of columns, the first file that has it.
        self._headers: dict[frozenset[str], str] = {}
        # The column type that each file states, or None.
        self._stated: dict[str, set[Column | None]] = {}
        self._quoted: set[str] = set()
        self._filled: set[str] = set()  # the columns that hold a value in some file
        self._objects: set[str] = set()  # the JSON objects that were flattened

    def identify(self, name: str) -> str:
        return name if fold_name(name) in self.case_sensitive else fold_name(name)

    def add(self, parsed: ParsedFile, path: str, folder_names: Sequence[str]) -> None:
        seen: set[str] = set()
        for name in parsed.names:
            (self.alike if fold_name(name) in seen else seen).add(fold_name(name))
            self._names.setdefault(self.identify(name), name)
            stated = replace(parsed.columns[name], name="") if name in parsed.columns else None
            self._stated.setdefault(self.identify(name), set()).add(stated)
        self._quoted.update(map(self.identify, parsed.quoted))
        self._filled.update(self.identify(name) for name in parsed.names if name not in parsed.blank)
        self._objects.update(parsed.objects)
        in_folders = [name for name in folder_names if parsed.names and fold_name(name) not in seen]
        for name in in_folders:
            self._in_folders.setdefault(self.identify(name), name)
            self._stated.setdefault(self.identify(name), set()).add(None)
        if not parsed.sparse:
            self._headers.setdefault(frozenset(map(self.identify, [*parsed.names, *in_folders])), path)

    def follow_hints(self, hints: ReadHints, *, is_flattened: bool) -> None:
        """Keep the columns of JSON records the same, whichever of their objects happen to be null."""
        known = {self.identify(name): name for name in hints.known}
        nested = {key for key in known if is_flattened and SEPARATOR in key}
        objects = self._objects | {
            SEPARATOR.join(keys[:end])
            for keys in (fold_name(key).split(SEPARATOR) for key in nested)
            for end in range(1, len(keys))
        }
        if hints.pads_all or self._names:
            for key, name in known.items():
                if key not in self._stated and (hints.pads_all or key in nested or key in objects):
                    self._names[key], self._stated[key] = name, {None}
        for key in objects - self._filled - known.keys():
            self._names.pop(key, None)

    @property
    def in_files(self) -> list[str]:
        return list(self._names.values())

    @property
    def in_folders(self) -> list[str]:
        """The partition columns, which appear only in folder names."""
        return [name for key, name in self._in_folders.items() if key not in self._names]

    def require(self, name: str, first_path: str) -> None:
        key = self.identify(name)
        if key in self._in_folders and key not in self._names:
            return  # NULL for a file outside such folders
        for header, path in self._headers.items():
            if key not in header:
                raise refuse_missing(name, path)
        if key not in self._stated:
            raise refuse_missing(name, first_path)

    def find_stated(self, name: str) -> Column | None:
        return merge_stated_types(self._stated.get(self.identify(name), set()))

    def is_quoted(self, name: str) -> bool:
        return self.identify(name) in self._quoted
