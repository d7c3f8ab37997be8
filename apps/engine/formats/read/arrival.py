"""Tells the files that have arrived whole from those that are still on their way."""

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
from apps.engine.definition.flow import to_seconds
from apps.engine.errors import FileAwaited
from apps.engine.formats.read.source import SourceFile
from apps.engine.formats.read.truncation import ends_mid_line, is_whole_blocks, looks_cut

if TYPE_CHECKING:
    from apps.engine.connectors.store import FileStore

QUIET_VARIABLE = "TOWPATH_FILE_QUIET_SECONDS"
# A worker watches a file for this long. For a longer wait it is set free.
WATCH_SECONDS = 1.0
# A file that was seen to grow is an upload, and uploads stall.
UPLOAD_QUIET_SECONDS = 10.0
# Where nothing tells whether its sender still has it open, a stall must be sat out.
UNSEEN_QUIET_SECONDS = 30.0
# After this long, a file that is open or looks unfinished has merely been left so.
STALL_SECONDS = 300.0
# A file with two signs of a broken upload is refused for this long, so that an archive can still be loaded.
BROKEN_SECONDS = 7 * 86_400.0
# Files that come this close together leave no quiet moment to wait for.
FLOW_GAP_SECONDS = 60.0
# How wrong another machine's clock may be. Some servers give their local time as if it were UTC.
CLOCK_DOUBT_SECONDS = 86_400.0
# Time zones differ by multiples of this, and lie 1 to 12 hours behind UTC or up to 14 ahead.
ZONE_STEP_SECONDS = 900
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
        judge = _Judge(store, options, quiet, awaited, max(doubtful, key=lambda file: file.modified))
        if unfinished := {file.path for file in doubtful if judge.is_unfinished(file)}:
            if not (singly and _keep_coming(files)):
                raise _refuse_growing(next(file for file in files if file.path in unfinished), judge.lag)
            store.monitor.log(
                f"Left for later, as still arriving: {len(unfinished):,}, such as {min(unfinished)}."
            )
            files, doubtful = (
                [file for file in some if file.path not in unfinished] for some in (files, doubtful)
            )
        judge.watch(pattern, doubtful)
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


def _measure_age(moment: datetime) -> float:
    return (datetime.now(UTC) - moment).total_seconds()


@lru_cache(maxsize=4096)
def _note_seen(address: str, stamp: str) -> float:
    return monotonic()


class _Judge:
    """Tells by a file's date, its last bytes and a short watch whether it is still arriving."""

    def __init__(
        self, store: "FileStore", options: ArrivalOptions, quiet: float, awaited: str, newest: SourceFile
    ) -> None:
        self.store, self.quiet, self.awaited, self.newest = store, quiet, awaited, newest
        self.is_told = bool(options.quiet_for)
        self.sits_out_stalls = not self.is_told and not os.environ.get(QUIET_VARIABLE)
        # How far behind the dates were when an earlier look saw a file grow. Only `awaited` outlives a look.
        found = re.search(r" \(its dates are (-?\d+) s behind\)$", awaited)
        self.lag = int(found[1]) if found else 0

    def is_unfinished(self, file: SourceFile) -> bool:
        age = self._find_age(file)
        if not self.is_told and self._is_stalled(file, age):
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
        if (is_open or is_whole_blocks(file)) and ends_mid_line(store, file):
            if not is_fresh:
                raise _refuse_broken(file)
            return True
        if is_open is None and is_fresh and self.sits_out_stalls:
            return age < UNSEEN_QUIET_SECONDS or looks_cut(store, file)
        return False

    def _find_age(self, file: SourceFile) -> float:
        """The least that a file's date can mean."""
        age = _measure_age(file.modified)
        ages = [abs(age), abs(age - self.lag)]
        is_ahead = STALL_SECONDS < -age < CLOCK_DOUBT_SECONDS
        is_behind = 3600 <= age < 13 * 3600 and self.quiet <= STALL_SECONDS
        if self.store.has_own_clock and file is self.newest and (is_ahead or is_behind):
            ages.append(max(age % ZONE_STEP_SECONDS, self._measure_known(file)))
        return min(ages)

    def _measure_known(self, file: SourceFile) -> float:
        """For how many seconds this process has known the file as it is, which needs no other clock."""
        with self.store.calling(file.path):
            first = _note_seen(self.store.address(file.path), file.stamp)
        return monotonic() - first

    def watch(self, pattern: str, files: Sequence[SourceFile]) -> None:
        if not files:
            return
        store, newest = self.store, max(files, key=lambda file: file.modified)
        doubt = self.quiet - _measure_age(newest.modified) + CLOCK_DOUBT_SECONDS * store.has_own_clock
        seconds = min(doubt, self.quiet, WATCH_SECONDS)
        if seconds <= 0:
            return
        # If the clock is wrong, nothing but this watch stands between a stalled upload and its load.
        is_suspect = store.has_own_clock and self.sits_out_stalls and not self.lag
        if is_suspect and (looks_cut(store, newest) or ends_mid_line(store, newest)):
            seconds = max(seconds, UPLOAD_QUIET_SECONDS - self._measure_known(newest))
        store.monitor.stopped.wait(seconds)
        store.monitor.check()
        if changed := store.find_changed(pattern, files):
            raise _refuse_growing(changed, self._measure_lag(changed))

    def _measure_lag(self, grown: SourceFile) -> int:
        """A file that has just changed shows what time the store thinks that it is."""
        with self.store.calling(grown.path):
            found = self.store.stat(self.store.locate(grown.path))
        lag = round(_measure_age(found.modified)) if found else self.lag
        return self.lag if abs(lag - self.lag) <= UPLOAD_QUIET_SECONDS else lag


def _keep_coming(files: Sequence[SourceFile]) -> bool:
    """Whether they have come without a break for longer than one delivery takes."""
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
