"""Remembers the CSV files whose empty rows are data.

A row of only NULLs looks like the empty rows that spreadsheets leave, and nothing in the file tells the
two apart. So the store keeps a note for each file with empty rows that Towpath wrote there.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from posixpath import basename
from typing import TYPE_CHECKING

from apps.engine.errors import StepError
from apps.engine.formats.read.source import SourceFile

if TYPE_CHECKING:
    from apps.engine.connectors.store import FileStore

_NOTES = ".towpath/empty-rows"
_NEEDLESS_QUOTES = re.compile(r'"(?! )[^",;|\t\r\n]+(?<! )"')


def note_empty_rows(store: "FileStore", size: int, digest: str, *, are_data: bool) -> None:
    store.put_if_absent(f"{_NOTES}/{size}-{digest}.{'load' if are_data else 'skip'}", b"")


def attach_empty_row_notes(store: "FileStore", files: Sequence[SourceFile]) -> list[SourceFile]:
    """Attach the store's notes to the files. Notes are matched by content, so they survive a rename."""
    notes: set[str] = set()
    # A read-only connection may have no access to the notes' folder.
    with suppress(OSError, StepError):
        notes = set(map(basename, store.glob(f"{_NOTES}/*")))
    sizes = {note.partition("-")[0] for note in notes}

    def are_data(file: SourceFile, header: str) -> bool:
        if str(file.size) in sizes:
            if (digest := file.scans.get("digest")) is None:
                digest = file.scans["digest"] = file.digest()
            if found := notes & {f"{file.size}-{digest}.load", f"{file.size}-{digest}.skip"}:
                return min(found).endswith("load")
        # Version 0.1.0 kept no notes. It quoted one name in the header of such a file.
        if len(_NEEDLESS_QUOTES.findall(header)) == 1:
            with suppress(OSError, StepError):
                return store.open_ledger().has_written(store.locate(file.path))
        return False

    return [replace(file, has_empty_data=partial(are_data, file)) for file in files]
