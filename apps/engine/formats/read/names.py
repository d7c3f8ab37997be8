"""Matches the columns of several files by name."""

from collections.abc import Sequence
from dataclasses import replace

from apps.engine.columns import Column, fold_name
from apps.engine.errors import StepError
from apps.engine.formats.read.source import Sheet
from apps.engine.formats.read.stored_types import agree


def refuse_missing(name: str, path: str) -> StepError:
    return StepError("missing_column", f"Column `{name}` is missing from {path}. Check the header row.")


class Names:
    """What the files say about their columns before any row is read."""

    def __init__(self, case_sensitive: frozenset[str] = frozenset()) -> None:
        # Letter case does not count, except in these folded names: some file has two spellings of each.
        self.case_sensitive = case_sensitive
        self.alike: set[str] = set()  # such names, in the files added so far
        self._spellings: dict[str, str] = {}
        self._in_folders: dict[str, str] = {}
        # For each set of columns, the first file that has it.
        self._headers: dict[frozenset[str], str] = {}
        # The column that each file states, or None.
        self._stated: dict[str, set[Column | None]] = {}
        self._quoted: set[str] = set()

    def identify(self, name: str) -> str:
        return name if fold_name(name) in self.case_sensitive else fold_name(name)

    def add(self, sheet: Sheet, path: str, folder_names: Sequence[str]) -> None:
        seen: set[str] = set()
        for name in sheet.names:
            (self.alike if fold_name(name) in seen else seen).add(fold_name(name))
            self._spellings.setdefault(self.identify(name), name)
            stated = replace(sheet.columns[name], name="") if name in sheet.columns else None
            self._stated.setdefault(self.identify(name), set()).add(stated)
        self._quoted.update(map(self.identify, sheet.quoted))
        in_folders = [name for name in folder_names if sheet.names and fold_name(name) not in seen]
        for name in in_folders:
            self._in_folders.setdefault(self.identify(name), name)
            self._stated.setdefault(self.identify(name), set()).add(None)
        if not sheet.sparse:
            self._headers.setdefault(frozenset(map(self.identify, [*sheet.names, *in_folders])), path)

    @property
    def in_files(self) -> list[str]:
        return list(self._spellings.values())

    @property
    def in_folders(self) -> list[str]:
        """The columns that only folder names hold."""
        return [name for key, name in self._in_folders.items() if key not in self._spellings]

    def require(self, name: str, first_path: str) -> None:
        key = self.identify(name)
        if key in self._in_folders and key not in self._spellings:
            return  # NULL for a file outside such folders
        for header, path in self._headers.items():
            if key not in header:
                raise refuse_missing(name, path)
        if key not in self._stated:
            raise refuse_missing(name, first_path)

    def find_stated(self, name: str) -> Column | None:
        return agree(self._stated.get(self.identify(name), set()))

    def is_quoted(self, name: str) -> bool:
        return self.identify(name) in self._quoted
