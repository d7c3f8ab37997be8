"""Write a backup while the site runs."""

import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO
from zipfile import ZIP_DEFLATED, ZipFile

from django.apps import apps
from django.conf import settings
from django.core.files.storage import default_storage
from django.db import connection
from django.db.migrations.recorder import MigrationRecorder
from django.utils import timezone

from apps.core.db.locks import database_now
from apps.core.errors import Refused
from apps.execution.agents import find_living
from apps.execution.models import ProcessHeartbeat
from apps.execution.restores.ids import read_last_id
from apps.ops.backup import archive, rows
from apps.ops.backup.archive import Manifest, Table
from apps.permissions import audit
from apps.storage.services import holding_files

# These rows belong to processes and browser sessions that do not exist on a restored site.
LEFT_OUT = ("execution.RpcRequest", "execution.ProcessHeartbeat", "sessions.Session", "storage.Hold")


def back_up(file: IO[bytes]) -> Manifest:
    audit.record_on_site(None, "site.backup", "The whole site")
    with ZipFile(file, "w", ZIP_DEFLATED, compresslevel=1) as backup:
        with holding_files() as held_until:
            with _snapshot():
                manifest = _write_tables(backup)
            # A file is stored before the row that names it, and a key before what it encrypts.
            if hasattr(keys := settings.TOWPATH_ENCRYPTION_KEYS, "path"):
                manifest.keys = list(keys)
            manifest.files = _write_files(backup)
        if held_until <= timezone.now():
            raise Refused("The backup took over a day, so it may lack files that were deleted meanwhile.")
        for tenant_id, path in archive.list_site_databases().items():
            _write_database(backup, path, f"{archive.DATABASES}{tenant_id}")
        for name in archive.PRIVATE_FILES:
            with suppress(FileNotFoundError):
                backup.writestr(archive.PRIVATE + name, (settings.TOWPATH_PRIVATE / name).read_bytes())
        # Last, so that a backup that was cut short has none.
        backup.writestr(archive.MANIFEST, manifest.model_dump_json())
    return manifest


@contextmanager
def _snapshot() -> Iterator[None]:
    """Read from one snapshot. On SQLite, `atomic` would keep every writer waiting."""
    is_sqlite = connection.vendor == "sqlite"
    with connection.cursor() as cursor:
        cursor.execute("BEGIN DEFERRED" if is_sqlite else "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
        try:
            yield
        finally:
            cursor.execute("ROLLBACK")


def _write_tables(backup: ZipFile) -> Manifest:
    manifest = Manifest(
        migrations=set(MigrationRecorder(connection).applied_migrations()),
        taken_at=database_now(),
        was_running=any(find_living(kind).exists() for kind in ProcessHeartbeat.Kind),
        home=settings.TOWPATH_HOME,
        keys=[],
    )
    for model in apps.get_models(include_auto_created=True):
        meta = model._meta
        if meta.managed and not meta.proxy and meta.label not in LEFT_OUT:
            with backup.open(archive.TABLES + meta.label, "w", force_zip64=True) as file:
                count = rows.write_rows(model, file)
            table = Table(fields=rows.list_fields(model), rows=count, last_id=read_last_id(model))
            manifest.tables[meta.label] = table
    return manifest


def _write_files(backup: ZipFile, folder: str = "") -> int:
    folders: list[str] = []
    names: list[str] = []
    count = 0
    with suppress(FileNotFoundError):  # Nothing has been stored yet.
        folders, names = default_storage.listdir(folder)
    for name in names:
        with (
            suppress(FileNotFoundError),  # It had lost its record before the backup began.
            default_storage.open(folder + name) as stored,
            backup.open(archive.FILES + folder + name, "w", force_zip64=True) as file,
        ):
            shutil.copyfileobj(stored, file)
            count += 1
    return count + sum(_write_files(backup, f"{folder}{inner}/") for inner in folders)


def _write_database(backup: ZipFile, path: Path, name: str) -> None:
    """Copy a tenant's database with SQLite's backup API, since a load may be writing to the file."""
    with NamedTemporaryFile() as copy:
        with closing(sqlite3.connect(path)) as source, closing(sqlite3.connect(copy.name)) as target:
            source.backup(target)
        backup.write(copy.name, name)
