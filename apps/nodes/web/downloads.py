"""Download a run's metrics and rejected rows as files, from a page or the API."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from tempfile import TemporaryFile
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

from django.db.models import QuerySet
from django.http import FileResponse, StreamingHttpResponse
from django.utils.http import content_disposition_header

from apps.nodes.metrics.flat import FlatMetrics
from apps.nodes.metrics.search import match_files
from apps.nodes.models import FileOperation
from apps.nodes.rejects import find_parts, read_rejects
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.runs.models import Run
from apps.runs.status import LABELS
from apps.ui.writers import CONTENT_TYPES, stream_text

BATCH_ROWS = 1000
METRIC_HEADER = (
    *("Workflow", "Step", "Executions", "Start", "End", "Duration (s)", "Extracted", "Loaded"),
    *("Status", "Watermark", "Warning or exception", "Written by SQL"),
)
FILE_COLUMNS = {
    "Time": "at",
    "Step": "node__path",
    "Operation": "operation",
    "Connection": "connection",
    "File": "path",
    "Destination": "destination",
    "Bytes": "bytes",
    "Rows": "rows",
}
REJECT_HEADER = ("Step", "File", "Line", "Column", "Value", "Code", "Reason", "Row")


def find_files(run: Run, member: Member, search: str = "") -> QuerySet[FileOperation]:
    return FileOperation.objects.restrict(member).filter(match_files(search), run=run)


def download_metrics(run: Run, member: Member, search: str) -> StreamingHttpResponse:
    rows = (
        (
            *(one.workflow, one.step, one.executions, one.started_at, one.finished_at, one.duration),
            *(one.records.received, one.records.loaded, LABELS[one.display_status]),
            *(one.watermark, one.error or one.warning, one.records.sql_rows),
        )
        for one in FlatMetrics(run, member, search)
    )
    return _respond(f"metrics-{run.pk}.csv", _write_csv(run, METRIC_HEADER, rows))


def download_file_metrics(run: Run, member: Member, search: str) -> StreamingHttpResponse:
    return _respond(f"file-metrics-{run.pk}.csv", _write_files(run, find_files(run, member, search)))


def download_rejects(run: Run, member: Member) -> FileResponse:
    member.require(Action.VIEW_OBJECTS, run)
    parts = find_parts(run).restrict(member, Action.VIEW_OBJECTS).iterator()
    rows = (
        (node.path, one.file, one.line, one.column, one.value, one.code, one.reason, one.row)
        for node, one in read_rejects(parts)
    )
    contents = {
        "rejected-rows.csv": _write_csv(run, REJECT_HEADER, rows),
        "input-files.csv": _write_files(run, find_files(run, member).filter(operation="read")),
    }
    file = TemporaryFile()  # noqa: SIM115 (the response closes it)
    with ZipFile(file, "w", ZIP_DEFLATED, compresslevel=1) as archive:
        for name, chunks in contents.items():
            with archive.open(name, "w", force_zip64=True) as entry:
                entry.writelines(chunks)
    file.seek(0)
    return FileResponse(file, as_attachment=True, filename=f"errors-{run.pk}.zip")


def _write_files(run: Run, files: QuerySet[FileOperation]) -> Iterator[bytes]:
    return _write_csv(run, list(FILE_COLUMNS), files.values_list(*FILE_COLUMNS.values()).iterator())


def _write_csv(run: Run, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Iterator[bytes]:
    rest = iter(rows)
    batches = iter(lambda: list(islice(rest, BATCH_ROWS)), [])
    return stream_text("csv", header, batches, run.tenant.zone, mark=True)


def _respond(name: str, chunks: Iterator[bytes]) -> StreamingHttpResponse:
    headers = {"Content-Disposition": content_disposition_header(True, name)}
    return StreamingHttpResponse(chunks, content_type=CONTENT_TYPES["csv"], headers=headers)
