"""Claims and writes Excel exports on the export worker. As with nodes, the queue is in the database."""

import logging

from django.db.models import Q
from django.db.models.functions import Now

from apps.core.errors import Refused
from apps.exports.models import KEPT, Export, State, make_lease
from apps.storage.services import discard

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
    # Every worker and the scheduler import this module. Only writing an export needs apps.ui.
    from apps.exports.services import store_workbook

    error = ""
    try:
        store_workbook(export)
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
