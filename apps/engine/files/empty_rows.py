"""Remembers the CSV files whose empty rows are data.

A row of only NULLs is written like the empty rows that spreadsheets leave, and nothing in the file can tell
the two apart. So a store keeps a note of each file with such rows that Towpath wrote there.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from posixpath import basename
from typing import TYPE_CHECKING

from apps.engine.errors import StepError
from apps.engine.files.source import SourceFile

if TYPE_CHECKING:
    from apps.engine.connectors.store import FileStore

_NOTES = ".towpath/empty-rows"


def note_empty_rows(store: "FileStore", size: int, digest: str) -> None:
    store.put_if_absent(f"{_NOTES}/{size}-{digest}", b"")


def recall_empty_rows(store: "FileStore", files: Sequence[SourceFile]) -> list[SourceFile]:
    """A file is known by its content, so it may have been renamed."""
    notes: set[str] = set()
    # A connection that only reads may be kept out of that folder.
    with suppress(OSError, StepError):
        notes = set(map(basename, store.glob(f"{_NOTES}/*")))
    sizes = {note.partition("-")[0] for note in notes}
    return [
        replace(file, empty_rows_are_data=True)
        if str(file.size) in sizes and f"{file.size}-{file.digest()}" in notes
        else file
        for file in files
    ]
