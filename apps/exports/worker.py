"""Writing Excel files, on the export worker. As with nodes, the database says what there is to do."""

import logging
from pathlib import Path
from tempfile import TemporaryDirectory

from django.core.files import File
from django.db import transaction
from django.db.models import Q
from django.db.models.functions import Now

from apps.core.errors import Refused
from apps.exports.models import Export, State
from apps.exports.services import KEPT, make_lease, read_batches, require_same_rights
from apps.exports.sources import Source, find_source
from apps.permissions.members import find_member
from apps.storage.services import discard, keep, storing
from apps.ui.writers import write_workbook

MAX_ATTEMPTS = 3

logger = logging.getLogger(__name__)


def has_export_work() -> bool:
    return Export.objects.filter(Q(state=State.QUEUED) | Q(held_until__lte=Now())).exists()


def work_on_exports() -> None:
    """Remove what has expired, then write files until none is waiting."""
    overdue = Export.objects.filter(held_until__lte=Now())
    lost = overdue.filter(state=State.WRITING)
    error = "The worker that was writing the file kept stopping. Try fewer rows, or CSV."
    lost.filter(attempt__gte=MAX_ATTEMPTS).update(state=State.FAILED, error=error, held_until=Now() + KEPT)
    lost.update(state=State.QUEUED, written=0, held_until=Now() + KEPT)
    overdue.exclude(state=State.WRITING).defer("packed_ids").delete()
    while export := _claim():
        _finish(export)


def _claim() -> Export | None:
    queued = Export.objects.filter(state=State.QUEUED)
    # The smallest goes first, so that a page of rows does not wait behind everyone's whole history.
    for pk, attempt in queued.order_by("total", "created_at").values_list("pk", "attempt")[:10]:
        unclaimed = queued.filter(pk=pk, attempt=attempt)
        if unclaimed.update(state=State.WRITING, attempt=attempt + 1, held_until=make_lease()):
            return Export.objects.filter(pk=pk, attempt=attempt + 1).first()
    return None


def _finish(export: Export) -> None:
    error = ""
    try:
        _write(export)
    except Refused as refusal:
        error = str(refusal)
    except Exception:
        logger.exception("The export %s failed", export.pk)
        error = "The file could not be written. The export worker's log says why."
    ours = Export.objects.filter(pk=export.pk, attempt=export.attempt, state=State.WRITING)
    state = State.FAILED if error else State.READY
    if not ours.update(
        state=state, error=error, written=export.written, packed_ids=b"", held_until=Now() + KEPT
    ):
        discard([export.path])


def _write(export: Export) -> None:
    source = _open_source(export)
    header = source.make_header(export.columns, export.zone, for_scripts=export.is_for_scripts)
    with TemporaryDirectory(prefix="towpath-export-") as folder:
        path = Path(folder, "export.xlsx")
        write_workbook(path, header, read_batches(export, source), export.zone)
        with path.open("rb") as content, storing(export.path, File(content)), transaction.atomic():
            if Export.objects.select_for_update().filter(pk=export.pk).values_list("pk"):
                keep(export.path)


def _open_source(export: Export) -> Source:
    owner = export.owner
    member = find_member(owner, export.tenant) if export.tenant else None
    if not (member or (owner.is_superuser and owner.is_active)):
        raise Refused("The user who asked for the export may no longer see the list.")
    source: Source = find_source(export.source)(owner, member)
    require_same_rights(export, source)
    export.rights = source.list_rights()  # Rights gained meanwhile can show in the file.
    Export.objects.filter(pk=export.pk).update(rights=export.rights)
    return source
