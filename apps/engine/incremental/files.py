"""Finds the files that are new or have changed. A file is identified by its content, not its name."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from apps.engine.columns import find_name
from apps.engine.connectors.base import Connector
from apps.engine.connectors.files.delta import check_not_rewritten
from apps.engine.connectors.reader import Reader
from apps.engine.connectors.store import FileStore
from apps.engine.definition.copy import CopySpec, SourceSpec
from apps.engine.errors import StepError
from apps.engine.formats.read import SourceFile
from apps.engine.formats.read.arrival import list_arrived
from apps.engine.formats.read.partitions import read_partition
from apps.engine.incremental.new_rows import UnseenRows
from apps.engine.incremental.selection import Selection
from apps.engine.job import Job
from apps.engine.monitor import FileEvent


def as_store(source: Connector, spec: SourceSpec) -> FileStore:
    if not isinstance(source, FileStore) or spec.path is None:
        message = (
            f"Connection {source.endpoint.name} cannot be read this way. A `path` needs a folder, and a "
        )
        raise StepError("bad_source", message + "`table` or a `query` needs a database.")
    return source


class NewFiles(Selection):
    def __init__(self, source: Connector, spec: CopySpec, job: Job, state: dict[str, Any]) -> None:
        assert spec.incremental
        self.store, self.spec, self.monitor = as_store(source, spec.source), spec, job.monitor
        self.merges = spec.target.mode == "merge"
        self.on_change = spec.incremental.changed_files or ("load" if self.merges else "fail")
        if self.merges and self.on_change == "new_rows":
            self.on_change = "load"  # A merge doubles nothing, and must take a row that has changed back.
        self.files = list_arrived(
            self.store, spec.source.path or "", spec.source, missing_ok=True, singly=True
        )
        # By path, the stamp and digest last seen. A digest outlives its file, which may be sent again.
        self.known: dict[str, list[str]] = dict(state.get("paths", {}))
        self.digests: set[str] = set(state.get("digests", ()))
        rows = state.get("rows", {})
        self.rows = {name: dict(rows.get(name, {})) for name in ("kinds", "hashes")}  # for `new_rows`
        self.fed: dict[str, str] | None = state.get("fed")
        self.chosen: list[SourceFile] = []
        self.watermark: str | None = state.get("watermark")

    def has_work(self) -> bool:
        return any(outcome != "same" for _, outcome in self._classify())

    def open(self) -> Reader | None:
        loaded = dict(self.known)
        for file, outcome in self._classify():
            if outcome == "changed":
                self._check_was_complete(file, *loaded[file.path])
            if outcome == "changed" and self.on_change == "fail":
                raise StepError(
                    "loaded_file_changed",
                    f"{file.path} has changed since it was loaded, and loading it again could repeat its "
                    "rows. Add `changed_files: load` to `incremental` if all its rows are new, or "
                    "`changed_files: skip`, or use `mode: merge`. If it keeps its old rows, add "
                    "`changed_files: new_rows` and use Truncate and Reset.",
                )
            if outcome == "changed" and self.on_change == "new_rows" and file.path not in self.rows["hashes"]:
                raise StepError(
                    "loaded_file_changed",
                    f"{file.path} has changed since it was loaded without `changed_files: new_rows`, so "
                    "which of its rows are new is not known. Use Truncate and Reset.",
                )
            if outcome == "new" or (outcome == "changed" and self.on_change in ("load", "new_rows")):
                self.chosen.append(file)
                continue
            why = (
                "it has changed since it was loaded"
                if outcome == "changed"
                else "its content was loaded before"
            )
            self.monitor.log(f"Skipped {file.path}: {why}.")
            self.monitor.file_events.append(
                FileEvent("skipped", self.store.endpoint.name, file.path, file.size)
            )
        if self.chosen and not self.merges:
            unlisted = loaded.keys() - {file.path for file in self.files}
            check_not_rewritten(self.store, [file.path for file in self.chosen], unlisted)
        if self.chosen and self.on_change == "new_rows":
            for file in self.chosen:
                self.rows["hashes"].setdefault(file.path, [])
            return UnseenRows(self.store, self.chosen, self.spec.source, self.rows)
        return self.store.read_files(self.chosen, self.spec.source) if self.chosen else None

    def _check_was_complete(self, file: SourceFile, stamp: str, digest: str) -> None:
        """Refuse or warn if a file has only grown, since it may have been loaded while its upload stalled."""
        size = int(stamp.split()[0])
        if file.size <= size or (boundary := _read_boundary(file, size, digest)) is None:
            return
        grown = f"{file.path} has grown from {size:,} to {file.size:,} bytes since it was loaded"
        is_cut = boundary[:1] not in b"\r\n"
        if self.on_change == "new_rows" and (not is_cut or boundary[1:] in b"\r\n"):
            return  # Its last row was whole, with or without a line break.
        if self.on_change in ("fail", "new_rows") or (
            is_cut and self.on_change == "load" and not self.merges
        ):
            raise StepError(
                "loaded_file_changed",
                f"{grown}, so it may have been loaded half-sent, and loading it again would repeat rows. "
                "Undo the run that loaded it, or use Truncate and Reset, and have its sender add a `marker`. "
                "For a file that is meant to grow, follow a `column`.",
            )
        if self.on_change == "skip":
            self.monitor.warn(f"{grown}, so it may have been loaded half-sent. The rest is left out.")
        elif is_cut:
            self.monitor.warn(
                f"{grown} up to the middle of a line. It is merged again, but if that line's key was cut "
                "short, the row that it made stays."
            )

    def conclude(self) -> dict[str, Any]:
        if self.chosen:
            self.watermark = self.chosen[-1].path
        state = {"paths": self.known, "digests": sorted(self.digests), "watermark": self.watermark}
        return {**state, "rows": self.rows} if self.on_change == "new_rows" else state

    def _classify(self) -> Iterator[tuple[SourceFile, str]]:
        """Yield each file touched since the last run, and whether it is new, changed or the same."""
        before = {path: digest for path, (_, digest) in self.known.items()}
        touched = [file for file in self.files if self.known.get(file.path, [""])[0] != file.stamp]
        for file in touched:
            self.monitor.check()
            self.known[file.path] = [file.stamp, file.digest()]
        arrived = {self.known[file.path][1] for file in touched}
        partitions = defaultdict(list)  # for each content, where it has been loaded from
        for path, digest in before.items() if touched else ():
            partitions[digest].append(self._read_partition(path))
        for file in touched:
            digest, earlier = self.known[file.path][1], before.get(file.path)
            # A path's former content may have moved to another path, as when files are rotated.
            changed = earlier is not None and earlier not in arrived
            partition = self._read_partition(file.path)
            is_elsewhere = partitions[digest] and partition not in partitions[digest]
            # In a merge, going back to an older content is a change like any other.
            if digest in self.digests and not is_elsewhere and not (changed and self.merges):
                yield file, "same"
            else:
                yield file, "changed" if changed else "new"
            self.digests.add(digest)
            partitions[digest].append(partition)

    def _read_partition(self, path: str) -> dict[str, str | None]:
        """Return the loaded values from folder names. Equal content in another partition is new rows."""
        return {
            name: value
            for name, value in read_partition(path).items()
            if not find_name(name, self.spec.exclude)
            and (self.fed is None or find_name(name, list(self.fed.values())))
        }


def _read_boundary(file: SourceFile, size: int, digest: str) -> bytes | None:
    """Return the bytes on each side of offset `size`, if the content before it has that digest."""
    found, piece = hashlib.sha256(), b""
    with file.open() as stream:
        while size and (piece := stream.read(min(size, 1 << 20))):
            file.check()
            found.update(piece)
            size -= len(piece)
        return piece[-1:] + stream.read(1) if found.hexdigest() == digest else None
