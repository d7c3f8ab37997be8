"""Tells the files that have arrived whole from those that are still on their way."""

import os
import posixpath
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache
from itertools import pairwise
from typing import TYPE_CHECKING

from apps.engine.definition.arrival import ArrivalOptions
from apps.engine.definition.flow import to_seconds
from apps.engine.errors import FileAwaited
from apps.engine.files.source import SourceFile

if TYPE_CHECKING:
    from apps.engine.connectors.store import FileStore

QUIET_VARIABLE = "TOWPATH_FILE_QUIET_SECONDS"
# A worker watches a file for this long at most. For a longer wait it is set free.
WATCH_SECONDS = 1.0
# A file that was seen to grow is an upload, and uploads stall.
UPLOAD_QUIET_SECONDS = 10.0
# Where nothing tells whether its sender still has it open, a stall must be sat out.
UNSEEN_QUIET_SECONDS = 30.0
# After this long, a file that is open or ends in the middle of a line has merely been left so.
STALL_SECONDS = 300.0
# Files that come this close together leave no quiet moment to wait for.
FLOW_GAP_SECONDS = 60.0
# Time zones differ by multiples of this.
ZONE_STEP_SECONDS = 900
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

    With `singly`, a file that has no marker yet, or is the last of a steady flow, is left for a later run.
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
    if (quiet := _choose_quiet(store, options)) and doubtful:
        if unfinished := _list_unfinished(store, doubtful, quiet, options, awaited):
            if not (singly and _keep_coming(files)):
                raise _refuse_growing(next(file for file in files if file.path in unfinished))
            store.monitor.log(
                f"Left for later, as still arriving: {len(unfinished):,}, such as {min(unfinished)}."
            )
            files, doubtful = (
                [file for file in some if file.path not in unfinished] for some in (files, doubtful)
            )
        _watch(store, pattern, doubtful, quiet)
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


def _choose_quiet(store: "FileStore", options: ArrivalOptions) -> float:
    if options.quiet_for:
        return to_seconds(options.quiet_for)
    return 0 if store.files_appear_whole else float(os.environ.get(QUIET_VARIABLE) or WATCH_SECONDS)


def _measure_age(file: SourceFile) -> float:
    return (datetime.now(UTC) - file.modified).total_seconds()


def _list_unfinished(
    store: "FileStore", files: Sequence[SourceFile], quiet: float, options: ArrivalOptions, awaited: str
) -> set[str]:
    newest = max(files, key=lambda file: file.modified)

    def is_unfinished(file: SourceFile) -> bool:
        age = _measure_age(file)
        if file is newest and STALL_SECONDS < -age < store.clock_doubt_seconds:
            age %= ZONE_STEP_SECONDS  # The server gives its local time.
        needed = max(quiet, UPLOAD_QUIET_SECONDS) if _refuse_growing(file).what == awaited else quiet
        if not options.quiet_for and abs(age) < STALL_SECONDS:
            if is_open := store.is_being_written(file.path):
                return True
            if is_open is None and not os.environ.get(QUIET_VARIABLE):
                needed = STALL_SECONDS if _looks_cut(store, file) else UNSEEN_QUIET_SECONDS
        # A date far in the future says nothing about the file, so it can only be watched.
        return abs(age) < needed and needed > WATCH_SECONDS

    return {file.path for file in files if is_unfinished(file)}


def _keep_coming(files: Sequence[SourceFile]) -> bool:
    """Whether they have come without a break for longer than one delivery takes."""
    for younger, older in pairwise(sorted(map(_measure_age, files))):
        if older - younger > FLOW_GAP_SECONDS:
            return False
        if older > STALL_SECONDS:
            return True
    return False


def _watch(store: "FileStore", pattern: str, files: Sequence[SourceFile], quiet: float) -> None:
    doubts = (quiet + store.clock_doubt_seconds - _measure_age(file) for file in files)
    if (seconds := min(max(doubts, default=0), quiet, WATCH_SECONDS)) > 0:
        store.monitor.stopped.wait(seconds)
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
