"""Decides which files have arrived completely, and which are still being uploaded."""

import os
import posixpath
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache, lru_cache
from itertools import pairwise
from time import monotonic
from typing import TYPE_CHECKING

from apps.engine.definition.arrival import ArrivalOptions
from apps.engine.definition.durations import to_seconds
from apps.engine.errors import FileAwaited
from apps.engine.formats.read.source import SourceFile

if TYPE_CHECKING:
    from apps.engine.connectors.store import FileStore

QUIET_VARIABLE = "TOWPATH_FILE_QUIET_SECONDS"
# A worker watches a file for this long. A longer wait frees the worker.
WATCH_SECONDS = 1.0
# The quiet period for a file that was seen to grow, since it is an upload and uploads stall.
UPLOAD_QUIET_SECONDS = 10.0
# The quiet period where the store cannot tell whether the sender still has the file open.
UNSEEN_QUIET_SECONDS = 30.0
# After this long, a file that is open or looks unfinished is assumed to have been left that way.
STALL_SECONDS = 300.0
# A file with two signs of a broken upload is refused for this long, so that an archive can still be loaded.
BROKEN_SECONDS = 7 * 86_400.0
# Files that arrive this close together are a steady flow, with no quiet period to wait for.
FLOW_GAP_SECONDS = 60.0
# How wrong another machine's clock may be. Some servers report their local time as UTC.
MAX_CLOCK_ERROR_SECONDS = 86_400.0
# Time zones differ by multiples of this, and lie 1 to 12 hours behind UTC or up to 14 ahead.
ZONE_STEP_SECONDS = 900
# A marker that is older than its file by more than this was left by an earlier delivery.
MARKER_LEAD_SECONDS = 60.0
# An upload stalls between two writes, and no program writes less than this at a time.
SMALLEST_WRITE_BYTES = 4096
# Most programs send multiples of the first, and OpenSSH's sftp of the second.
BLOCK_BYTES = (32_768, 261_120)
LINE_FORMATS = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson")
# A zip file's directory ends with a record of this length, unless the file has a comment.
ZIP_END_BYTES = 22


def list_arrived(
    store: "FileStore",
    pattern: str,
    options: ArrivalOptions,
    *,
    missing_ok: bool = False,
    singly: bool = False,
    awaited: str = "",
) -> list[SourceFile]:
    """Return the matching files once they are complete. Until then, raise FileAwaited.

    With `singly`, a file that has no marker yet, or is the last of a steady flow, is left for a later run.
    `awaited` is what the step was waiting for at its previous check.
    """
    files = store.list_files(pattern, missing_ok=True)
    unconfirmed = files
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
        unconfirmed = [file for file in files if leads[file.path] > 0]
    if not files and (options.waits or not missing_ok):
        raise store.refuse_missing(pattern)
    if (quiet := _choose_quiet(store, options)) and unconfirmed:
        detector = _UploadDetector(
            store, options, quiet, awaited, max(unconfirmed, key=lambda file: file.modified)
        )
        if unfinished := {file.path for file in unconfirmed if detector.is_unfinished(file)}:
            if not (singly and _is_steady_flow(files)):
                raise _refuse_growing(next(file for file in files if file.path in unfinished), detector.lag)
            store.monitor.log(
                f"Left for later, as still arriving: {len(unfinished):,}, such as {min(unfinished)}."
            )
            files, unconfirmed = (
                [file for file in some if file.path not in unfinished] for some in (files, unconfirmed)
            )
        detector.watch(pattern, unconfirmed)
    return files


def _is_marker(path: str, marker: str) -> bool:
    name, (before, star, after) = posixpath.basename(path), marker.partition("*")
    return name.startswith(before) and name.endswith(after) if star else name == marker


def _name_markers(path: str, marker: str) -> list[str]:
    """Return the possible names of a file's marker. Senders mark a.csv with a.csv.done or a.done."""
    folder, name = posixpath.split(path)
    stems = name, posixpath.splitext(name.removesuffix(".gz"))[0]
    return [posixpath.join(folder, marker.replace("*", stem)) for stem in stems]


def _measure_leads(store: "FileStore", files: Sequence[SourceFile], marker: str) -> dict[str, float]:
    """Return, for each file that has a marker, how many seconds older than the file the marker is."""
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


def _measure_age(moment: datetime) -> float:
    return (datetime.now(UTC) - moment).total_seconds()


@lru_cache(maxsize=4096)
def _get_first_seen(address: str, stamp: str) -> float:
    return monotonic()


class _UploadDetector:
    """Decides from a file's date, its last bytes and a short watch whether it is still being uploaded."""

    def __init__(
        self, store: "FileStore", options: ArrivalOptions, quiet: float, awaited: str, newest: SourceFile
    ) -> None:
        self.store, self.quiet, self.awaited, self.newest = store, quiet, awaited, newest
        self.has_quiet_for = bool(options.quiet_for)
        self.waits_for_stalls = not self.has_quiet_for and not os.environ.get(QUIET_VARIABLE)
        # The clock lag that an earlier check measured. Only `awaited` is kept between checks.
        found = re.search(r" \(its dates are (-?\d+) s behind\)$", awaited)
        self.lag = int(found[1]) if found else 0

    def is_unfinished(self, file: SourceFile) -> bool:
        age = self._find_age(file)
        if not self.has_quiet_for and self._is_stalled(file, age):
            return True
        was_growing = _refuse_growing(file, self.lag).what == self.awaited
        needed = max(self.quiet, UPLOAD_QUIET_SECONDS) if was_growing else self.quiet
        # A date far in the future says nothing about the file, so it can only be watched.
        return age < needed and needed > WATCH_SECONDS

    def _is_stalled(self, file: SourceFile, age: float) -> bool:
        store = self.store
        if changed := store.find_last_change(file.path):
            age = min(age, abs(_measure_age(changed)))
        if age >= BROKEN_SECONDS:
            return False
        is_fresh = age < STALL_SECONDS
        is_open = store.is_being_written(file.path) if is_fresh or file is self.newest else None
        if is_open and is_fresh:
            return True
        if (is_open or _is_whole_blocks(file)) and _ends_mid_line(store, file):
            if not is_fresh:
                raise _refuse_broken(file)
            return True
        if is_open is None and is_fresh and self.waits_for_stalls:
            return age < UNSEEN_QUIET_SECONDS or _looks_truncated(store, file)
        return False

    def _find_age(self, file: SourceFile) -> float:
        """Return the smallest age in seconds that a file's date can mean, allowing for a wrong clock."""
        age = _measure_age(file.modified)
        ages = [abs(age), abs(age - self.lag)]
        is_ahead = STALL_SECONDS < -age < MAX_CLOCK_ERROR_SECONDS
        is_behind = 3600 <= age < 13 * 3600 and self.quiet <= STALL_SECONDS
        if self.store.has_own_clock and file is self.newest and (is_ahead or is_behind):
            ages.append(max(age % ZONE_STEP_SECONDS, self._measure_known(file)))
        return min(ages)

    def _measure_known(self, file: SourceFile) -> float:
        """Return the seconds since this process first saw this version of the file, by the local clock."""
        with self.store.calling(file.path):
            first = _get_first_seen(self.store.address(file.path), file.stamp)
        return monotonic() - first

    def watch(self, pattern: str, files: Sequence[SourceFile]) -> None:
        if not files:
            return
        store, newest = self.store, max(files, key=lambda file: file.modified)
        remaining = self.quiet - _measure_age(newest.modified) + MAX_CLOCK_ERROR_SECONDS * store.has_own_clock
        seconds = min(remaining, self.quiet, WATCH_SECONDS)
        if seconds <= 0:
            return
        # If the store's clock is wrong, only this watch keeps a stalled upload from being loaded.
        is_suspect = store.has_own_clock and self.waits_for_stalls and not self.lag
        if is_suspect and (_looks_truncated(store, newest) or _ends_mid_line(store, newest)):
            seconds = max(seconds, UPLOAD_QUIET_SECONDS - self._measure_known(newest))
        store.monitor.stopped.wait(seconds)
        store.monitor.check()
        if changed := store.find_changed(pattern, files):
            raise _refuse_growing(changed, self._measure_lag(changed))

    def _measure_lag(self, grown: SourceFile) -> int:
        """Return how far the store's clock is behind, from the date of a file that has just changed."""
        with self.store.calling(grown.path):
            found = self.store.stat(self.store.locate(grown.path))
        lag = round(_measure_age(found.modified)) if found else self.lag
        return self.lag if abs(lag - self.lag) <= UPLOAD_QUIET_SECONDS else lag


def _is_whole_blocks(file: SourceFile) -> bool:
    return bool(file.size) and any(file.size % block == 0 for block in BLOCK_BYTES)


def _ends_mid_line(store: "FileStore", file: SourceFile) -> bool:
    """Whether a line-based file lacks its final line break. False for any other format."""
    has_lines = bool(file.size) and file.path.lower().endswith(LINE_FORMATS)
    return has_lines and not _read_text_end(store, file).endswith((b"\n", b"\r"))


def _looks_truncated(store: "FileStore", file: SourceFile) -> bool:
    if file.size % SMALLEST_WRITE_BYTES == 0 or _is_whole_blocks(file):
        return True
    if file.size < SMALLEST_WRITE_BYTES or file.compressed:
        return False
    if file.extension == "parquet":
        return not _read_end(store, file).endswith(b"PAR1")
    if file.path.lower().endswith((".xlsx", ".zip")):
        return not _read_end(store, file).startswith(b"PK\x05\x06")
    ends = (b"]", b"}") if file.extension == "json" else ()
    return not _read_text_end(store, file).endswith((b"\n", b"\r", *ends))


def _read_text_end(store: "FileStore", file: SourceFile) -> bytes:
    # In UTF-16 a character may have a zero byte after it.
    return _read_end(store, file).removesuffix(b"\0")


def _read_end(store: "FileStore", file: SourceFile) -> bytes:
    with store.calling(file.path), store.open(file.path) as stream:
        stream.seek(max(file.size - ZIP_END_BYTES, 0))
        return stream.read(ZIP_END_BYTES)


def _is_steady_flow(files: Sequence[SourceFile]) -> bool:
    """Whether files have been arriving without a break for longer than one delivery takes."""
    for younger, older in pairwise(sorted(_measure_age(file.modified) for file in files)):
        if older - younger > FLOW_GAP_SECONDS:
            return False
        if older > STALL_SECONDS:
            return True
    return False


def _refuse_growing(file: SourceFile, lag: int) -> FileAwaited:
    message = f"{file.path} seems to be still being written, so it was left alone. Run again later."
    what = f"{file.path} to stop growing" + (f" (its dates are {lag} s behind)" if lag else "")
    return FileAwaited("file_growing", message, what, is_under_way=True)


def _refuse_broken(file: SourceFile) -> FileAwaited:
    message = (
        f"{file.path} ends in the middle of a line, as an upload does that has stalled or broken off. "
        "Have it sent again. If it is whole, set `quiet_for`."
    )
    return FileAwaited("file_growing", message, f"the rest of {file.path}", is_under_way=True)
