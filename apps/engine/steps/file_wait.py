"""Checks whether the files of a copy or a file step have arrived, and changes nothing."""

from apps.engine.connectors import connect_store, find_endpoint
from apps.engine.definition.copy import CopySpec
from apps.engine.definition.file import FileSpec
from apps.engine.errors import FileAwaited
from apps.engine.formats.read.arrival import list_arrived
from apps.engine.job import Job
from apps.engine.steps.copy import has_work


def check_arrived(spec: object, job: Job, awaited: str) -> None:
    """Raise FileAwaited unless the files have arrived. `awaited` is what the last check found missing."""
    assert isinstance(spec, CopySpec | FileSpec)
    source = spec.source if isinstance(spec, CopySpec) else spec
    path = source.path or ""
    only_new = isinstance(spec, CopySpec) and bool(spec.incremental and spec.incremental.files)
    singly = only_new or isinstance(spec, FileSpec)
    with connect_store(find_endpoint(job.endpoints, source.connection), job.monitor) as store:
        list_arrived(store, path, source, missing_ok=True, singly=singly, awaited=awaited)
    # Yesterday's files match the wildcard too.
    if isinstance(spec, CopySpec) and only_new and source.waits and not has_work(spec, job):
        message = f"No new file in connection {source.connection} matches {path}. Check that it was sent."
        raise FileAwaited("missing_file", message, f"a new file that matches {path}")
