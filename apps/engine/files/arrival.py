"""Tells the files that have arrived whole from those that are still on their way."""

import os
import posixpath
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache
from typing import TYPE_CHECKING

from apps.engine.definition.arrival import ArrivalOptions
from apps.engine.definition.flow import to_seconds
from apps.engine.errors import FileAwaited
from apps.engine.files.source import SourceFile

if TYPE_CHECKING:
    from apps.engine.connectors.store import FileStore

# A worker watches a file for this long at most. For a longer wait it is set free.
WATCH_SECONDS = 1.0
# A file that was seen to grow is an upload, and uploads stall.
UPLOAD_QUIET_SECONDS = 10.0
# Where nothing tells whether its sender still has it open, a stall must be sat out.
UNSEEN_QUIET_SECONDS = 30.0
# After this long, a file that is open or ends in the middle of a line has merely been left so.
STALL_SECONDS = 300.0
# An upload stalls between two writes, and none writes less at a time.
SMALLEST_WRITE_BYTES = 4096
SEALED_FORMATS = ("json", "parquet", "xlsx")
# A marker that is older than its file by more than this was left by an earlier delivery.
MARKER_LEAD_SECONDS = 60.0


def list_arrived(
    store: "FileStore",
    pattern: str,
    options: ArrivalOptions,
    *,
    missing_ok: bool = False,
    singly: bool = False,
    awaited: str = "",
) -> list[SourceFile]:
    """The files that match, once they are complete. Until then it raises FileAwaited.

    With `singly`, a file that has no marker yet is left for a later run, and holds up no other.
    `awaited` is what the step waited for the last time that it looked.
    """
    files = store.list_files(pattern, missing_ok=True)
    doubtful = files
    if options.marker:
        files = [file for file in files if not _is_marker(file.path, options.marker)]
        leads = _measure_leads(store, files, options.marker)
        if unmarked := [file.path for file in files if file.path not in leads]:
            if not singly or not (leads or (missing_ok and not options.waits)):
                marker = _name_markers(unmarked[0], options.marker)[0]
                message = f"{unmarked[0]} is there, but its marker {marker} is missing or older than it."
                raise FileAwaited("missing_marker", f"{message} Check that it was sent in full.", marker)
            store.monitor.log(
                f"Left for later, with no marker yet: {len(unmarked):,}, such as {unmarked[0]}."
            )
        files = [file for file in files if file.path in leads]
        doubtful = [file for file in files if leads[file.path] > 0]
    if not files and (options.waits or not missing_ok):
        raise store.refuse_missing(pattern)
    _check_quiet(store, pattern, doubtful, options, awaited)
    return files


def _is_marker(path: str, marker: str) -> bool:
    name, (before, star, after) = posixpath.basename(path), marker.partition("*")
    return name.startswith(before) and name.endswith(after) if star else name == marker


def _name_markers(path: str, marker: str) -> list[str]:
    """Senders mark a.csv with either a.csv.done or a.done."""
    folder, name = posixpath.split(path)
    stems = name, posixpath.splitext(name.removesuffix(".gz"))[0]
    return [posixpath.join(folder, marker.replace("*", stem)) for stem in stems]


def _measure_leads(store: "FileStore", files: Sequence[SourceFile], marker: str) -> dict[str, float]:
    """For each file that is marked, how many seconds its marker is older than it."""
    stat, leads = cache(store.stat), {}
    for file in files:
        store.monitor.check()
        with store.calling(file.path):
            for found in filter(None, map(stat, _name_markers(file.path, marker))):
                if (lead := (file.modified - found.modified).total_seconds()) <= MARKER_LEAD_SECONDS:
                    leads[file.path] = lead
                    break
    return leads


def _check_quiet(
    store: "FileStore", pattern: str, files: Sequence[SourceFile], options: ArrivalOptions, awaited: str
) -> None:
    if store.files_appear_whole and not options.quiet_for:
        return
    site_wide = os.environ.get("TOWPATH_FILE_QUIET_SECONDS")
    quiet = to_seconds(options.quiet_for) if options.quiet_for else float(site_wide or WATCH_SECONDS)
    now, watch = datetime.now(UTC), 0.0
    for file in files if quiet else ():
        age, growing = (now - file.modified).total_seconds(), _refuse_growing(file)
        needed = max(quiet, UPLOAD_QUIET_SECONDS) if growing.what == awaited else quiet
        if not options.quiet_for and abs(age) < STALL_SECONDS:
            if is_open := store.is_being_written(file.path):
                raise growing
            if is_open is None and not site_wide:
                needed = STALL_SECONDS if _looks_cut(store, file) else UNSEEN_QUIET_SECONDS
        # A date far in the future says nothing about the file, so it can only be watched.
        if abs(age) < needed and needed > WATCH_SECONDS:
            raise growing
        watch = max(watch, min(quiet + store.clock_doubt_seconds - age, quiet, WATCH_SECONDS))
    if watch:
        store.monitor.stopped.wait(watch)
        store.monitor.check()
        if changed := store.find_changed(pattern, files):
            raise _refuse_growing(changed)


def _looks_cut(store: "FileStore", file: SourceFile) -> bool:
    """Only a file of lines can be cut short and still be read. The other formats' readers notice."""
    if not file.size:
        return True
    if file.size < SMALLEST_WRITE_BYTES or file.packed or file.extension in SEALED_FORMATS:
        return False
    with store.calling(file.path), store.open(file.path) as stream:
        stream.seek(file.size - 2)
        # In UTF-16 a line's end has a zero byte after it.
        return not stream.read(2).rstrip(b"\0").endswith((b"\n", b"\r"))


def _refuse_growing(file: SourceFile) -> FileAwaited:
    message = f"{file.path} seems to be still being written, so it was left alone. Run again later."
    return FileAwaited("file_growing", message, f"{file.path} to stop growing", is_under_way=True)
