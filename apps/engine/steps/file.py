"""Runs a file step. All names are validated before the first file is touched, and each file appears whole."""

import posixpath
import re
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from itertools import takewhile
from pathlib import PurePosixPath

from apps.engine.connectors import connect_store, find_endpoint
from apps.engine.connectors.store import OWN_FOLDER, FileInfo, FileStore
from apps.engine.definition.file import FileSpec
from apps.engine.errors import StepError
from apps.engine.formats.read import SourceFile
from apps.engine.formats.read.arrival import list_arrived
from apps.engine.job import Job, Result, Table
from apps.engine.monitor import Activity, FileEvent

CHUNK_BYTES = 1024 * 1024
# Past this, only the wildcard and the destination folder are locked.
MAX_LOCKED_FILES = 200
DONE = {"copy": "copied", "move": "moved", "rename": "renamed", "delete": "deleted"}


def find_tables(spec: FileSpec, job: Job) -> list[Table]:
    with (
        connect_store(find_endpoint(job.endpoints, spec.connection), job.monitor) as source,
        connect_store(find_endpoint(job.endpoints, spec.destination_connection), job.monitor) as target,
    ):
        routes = _route(spec, source, target, source.list_files(spec.path, missing_ok=True))
        if len(routes) > MAX_LOCKED_FILES:
            routes = {}
        tables = [] if spec.operation == "copy" else [source.identify(name) for name in (spec.path, *routes)]
        if spec.to:
            tables += map(target.identify, (_find_destination(spec, spec.path), *routes.values()))
    return list({table.key: table for table in tables}.values())


def run(spec: FileSpec, job: Job) -> Result:
    monitor, counts = job.monitor, job.monitor.counts
    monitor.activity = Activity.FILE
    with (
        connect_store(find_endpoint(job.endpoints, spec.connection), monitor) as source,
        connect_store(find_endpoint(job.endpoints, spec.destination_connection), monitor) as target,
    ):
        mover = _Mover(spec, job, source, target)
        # Deleting a file that is still being written spreads no part of it.
        if spec.operation == "delete" and not (spec.marker or spec.quiet_for):
            files = source.list_files(spec.path, missing_ok=spec.missing_ok)
        else:
            files = list_arrived(source, spec.path, spec, missing_ok=spec.missing_ok, singly=True)
        routes = _route(spec, source, target, files)
        mover.check_routes(routes)
        listed = {file.path: FileInfo(file.size, file.modified, file.version) for file in files}
        try:
            for name, destination in routes.items():
                monitor.check()
                mover.handle(name, destination, listed[name])
        except StepError as error:
            message = f"{error.message} {counts.files:,} of {len(routes):,} files were done, and stay so."
            raise StepError(error.code, message) from None
    noun = "file" if counts.files == 1 else "files"
    monitor.log(f"{DONE[spec.operation].capitalize()} {counts.files:,} {noun} ({counts.bytes:,} bytes).")
    return Result({"files": counts.files, "bytes": counts.bytes})


def _find_base(pattern: str) -> PurePosixPath:
    """Return the folder above a pattern's first wildcard."""
    return PurePosixPath(
        *takewhile(lambda part: not re.search(r"[*?[]", part), PurePosixPath(pattern).parts[:-1])
    )


def _find_destination(spec: FileSpec, name: str) -> str:
    if not spec.to:
        return ""
    path, file = spec.to.path, PurePosixPath(name.lstrip("/"))
    if path.endswith("/") or path == ".":
        below = file.name if name == spec.path else file.relative_to(_find_base(spec.path))
        return str(PurePosixPath(path) / below)
    return str(file.parent / path) if spec.operation == "rename" and "/" not in path else path


def _route(spec: FileSpec, source: FileStore, target: FileStore, files: list[SourceFile]) -> dict[str, str]:
    names = [file.path for file in files]
    if spec.to and re.search(r"[*?]", spec.to.path):
        raise StepError("bad_path", "`to` takes no wildcard. Give a new name, or a folder such as done/.")
    if spec.to and spec.to.path.endswith("/") and names != [spec.path]:
        inside = target.address(spec.to.path) + "/"
        if not (source.address(str(_find_base(spec.path))) + "/").startswith(inside):
            # Otherwise **/*.csv to done/ would bury its earlier files one folder deeper at each run.
            names = [name for name in names if not source.address(name).startswith(inside)]
    return {name: _find_destination(spec, name) for name in names}


class _Mover:
    def __init__(self, spec: FileSpec, job: Job, source: FileStore, target: FileStore) -> None:
        self.spec, self.job, self.source, self.target = spec, job, source, target

    def check_routes(self, routes: Mapping[str, str]) -> None:
        if len(set(routes.values())) < len(routes) and self.spec.to:
            message = f"{self.spec.path} matches {len(routes):,} files, which cannot share one name."
            raise StepError("many_files", f"{message} End `to` with a slash to make it a folder.")
        sources = set(map(self.source.address, routes))
        for name, destination in routes.items():
            self.job.monitor.check()
            folder, base = posixpath.split(name.lstrip("/"))
            own_name = PurePosixPath(self.source.resolve(folder)) / base
            if (
                self.spec.operation != "copy"
                and PurePosixPath(self.source.locate(name).lstrip("/")) != own_name
            ):
                message = f"{name} is a link, so another file would be {DONE[self.spec.operation]}."
                raise StepError("path_refused", f"{message} Name that file, or narrow the `path`.")
            if not destination:
                continue
            if self.target.address(self.target.locate(destination)) in sources:
                message = f"{destination} is itself one of the files to {self.spec.operation}."
                raise StepError("target_is_source", f"{message} Give `to` another name or folder.")
            with self.target.calling(destination, writing=True):
                if not self.spec.overwrite and self.target.stat(destination):
                    self._check_same(name, destination)

    def handle(self, name: str, destination: str, listed: FileInfo) -> None:
        spec, source, monitor = self.spec, self.source, self.job.monitor
        with source.calling(name):
            if not (found := source.stat(name)):
                raise StepError("file_changed", f"Another program took {name} away.")
        if destination:
            # It was found complete when it was listed, and a new upload may have begun since.
            if found != listed:
                raise _refuse_changed(name)
            self._place(name, destination)
        else:
            with source.calling(name, writing=True):
                source.remove(name)
        monitor.counts.files += 1
        monitor.counts.bytes += found.size
        if spec.destination_connection != spec.connection:
            destination = f"{spec.destination_connection}: {destination}"
        event = FileEvent(DONE[spec.operation], spec.connection, name, found.size, destination=destination)
        monitor.file_events.append(event)

    def _place(self, name: str, destination: str) -> None:
        spec, source, target = self.spec, self.source, self.target
        before = source.stat(name)
        with target.calling(destination, writing=True):
            try:
                target.prepare_destination(destination)
            except IsADirectoryError:
                message = f"{destination} is a folder. To put files into it, end `to` with a slash."
                raise StepError("bad_path", message) from None
            if spec.operation != "copy" and spec.destination_connection == spec.connection:
                if self._publish(name, destination):
                    return
                self._check_same(name, destination)
            elif not self._copy(name, destination):
                self._check_same(name, destination)
        if spec.operation != "copy":
            with source.calling(name, writing=True):
                if source.stat(name) != before:
                    raise _refuse_changed(name)
                source.remove(name)

    def _copy(self, name: str, destination: str) -> bool:
        source, target = self.source, self.target
        stem = f"{OWN_FOLDER}/copies/{sha256(destination.encode(errors='replace')).hexdigest()[:32]}"
        for abandoned in list(target.glob(f"{stem}.*")):
            target.remove(abandoned)
        draft, before = f"{stem}.{self.job.claim}", source.stat(name)
        with source.calling(name):
            reading = source.open(name)
        try:
            with reading, target.create_copy(draft, source, name) as writing:
                while chunk := reading.read(CHUNK_BYTES):
                    self.job.monitor.check()
                    writing.write(chunk)
            if source.stat(name) != before:
                raise _refuse_changed(name)
            return self._publish(draft, destination)
        finally:
            with suppress(OSError):
                target.remove(draft)

    def _publish(self, name: str, destination: str) -> bool:
        if not self.spec.overwrite:
            return self.target.move_if_absent(name, destination)
        self.target.move(name, destination)
        return True

    def _check_same(self, name: str, destination: str) -> None:
        """Raise unless the existing file is identical, which lets an interrupted step run again."""
        old, new = self.target.stat(destination), self.source.stat(name)
        if old and new and old.size == new.size:
            with self.source.open(name) as ours, self.target.open(destination) as theirs:
                while (chunk := ours.read(CHUNK_BYTES)) == theirs.read(CHUNK_BYTES):
                    self.job.monitor.check()
                    if not chunk:
                        return
        raise StepError(
            "file_exists",
            f"Connection {self.target.endpoint.name} already has a different {destination}. "
            "Give `to` another name, or add `overwrite: true`.",
        )


def _refuse_changed(name: str) -> StepError:
    return StepError("file_changed", f"Another program is writing {name}, so it was left where it is.")
