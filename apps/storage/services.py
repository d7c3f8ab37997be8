"""Store and delete the site's own files, so that no file outlives its record.

The storage takes no part in transactions. So whenever a file has no record it has an Orphan row, and
whatever a crash or an outage leaves behind is deleted later.
"""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from errno import ETIMEDOUT
from typing import Any

from django.core.files import File
from django.core.files.storage import default_storage
from django.db import Error, models, transaction
from django.db.models.signals import post_delete
from django.utils import timezone

from apps.core.time_budget import time_budget
from apps.storage.models import Hold, Orphan

LONGEST_WRITE = timedelta(hours=6)
LONGEST_HOLD = timedelta(hours=24)
RETRY_DELAY = timedelta(minutes=30)

logger = logging.getLogger(__name__)


@contextmanager
def storing(name: str, content: "File[Any]") -> Iterator[None]:
    """Store a file under an unused name, and delete it again unless the block commits a call of `keep`."""
    orphan = Orphan.objects.create(name=name, delete_at=timezone.now() + LONGEST_WRITE)
    try:
        default_storage.save(name, content)
        yield
    finally:
        with suppress(Error):
            _delete_unless_kept(orphan)


def keep(name: str) -> None:
    """Keep a file that `storing` wrote. Call it in the transaction that saves the file's record."""
    # A row that is due sooner may have been taken by a sweep.
    deleted, _ = Orphan.objects.filter(name=name, delete_at__gt=timezone.now() + RETRY_DELAY).delete()
    if not deleted:
        raise OSError(ETIMEDOUT, "storing the file took too long")


def discard(names: Iterable[str]) -> None:
    """Delete files once the current transaction, which must remove their records, has committed."""
    later = timezone.now() + RETRY_DELAY
    if orphans := Orphan.objects.bulk_create(Orphan(name=name, delete_at=later) for name in names if name):
        transaction.on_commit(lambda: _delete(orphans), robust=True)


def discard_on_delete(model: type[models.Model], field: str) -> None:
    """Discard a row's file when the row is deleted. A signal also covers cascading deletes."""

    def discard_file(instance: models.Model, **kwargs: Any) -> None:
        discard([str(getattr(instance, field))])

    post_delete.connect(discard_file, sender=model, weak=False)


@contextmanager
def holding_files() -> Iterator[datetime]:
    """Postpone every file deletion until the block ends, or at most until the time that is yielded."""
    now = timezone.now()
    Hold.objects.filter(until__lte=now).delete()
    hold = Hold.objects.create(until=now + LONGEST_HOLD)
    try:
        yield hold.until
    finally:
        hold.delete()


def is_holding_files() -> bool:
    return Hold.objects.filter(until__gt=timezone.now()).exists()


def delete_orphans(*, seconds: float) -> None:
    """Delete the files that crashes and outages have left behind, within a time budget."""
    due = Orphan.objects.filter(delete_at__lte=timezone.now()).order_by("delete_at")
    for _ in time_budget(seconds):
        if (orphan := due.first()) is None:
            return
        _delete_unless_kept(orphan)


def _delete_unless_kept(orphan: Orphan) -> None:
    # Unlike a read, an update waits for a `keep` that is still committing, as after a lost connection.
    if Orphan.objects.filter(pk=orphan.pk).update(delete_at=timezone.now() + RETRY_DELAY):
        _delete([orphan])


def _delete(orphans: Iterable[Orphan]) -> None:
    if is_holding_files():
        return
    for orphan in orphans:
        try:
            (delete_folder if orphan.name.endswith("/") else default_storage.delete)(orphan.name)
        except OSError as error:
            logger.warning("The stored file %s cannot be deleted yet: %s", orphan.name, error)
            return  # If the storage is down, each of the others would wait for it too.
        orphan.delete()


def delete_folder(folder: str) -> None:
    """Delete a folder, whose name ends with a slash, with all that is in it. No record may refer to that."""
    with suppress(FileNotFoundError):
        folders, names = default_storage.listdir(folder)
        for name in folders:
            delete_folder(f"{folder}{name}/")
        for name in names:
            default_storage.delete(folder + name)
    default_storage.delete(folder)
