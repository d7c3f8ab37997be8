"""Restore a backup into an empty site, in one transaction."""

import os
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO
from zipfile import BadZipFile, ZipFile

from django.conf import settings
from django.core.files import File
from django.core.files.storage import default_storage
from django.core.management.color import no_style
from django.db import DataError, IntegrityError, connection, transaction
from django.db.migrations.executor import MigrationExecutor
from pydantic import ValidationError

from apps.connections.endpoints import locate_site_database
from apps.connections.mask_keys import drop_unreadable_mask_keys
from apps.connections.models import Connection, OAuthGrant
from apps.connections.token_store import drop_unreadable_tokens
from apps.core.errors import Refused
from apps.execution.restores.ids import set_last_id
from apps.execution.restores.reconcile import accept_move, reconcile
from apps.ops.backup import archive, rows
from apps.ops.backup.archive import Manifest
from apps.ops.database import apply_migrations, is_embedded
from apps.ops.key_rotation import list_stale_secrets, reencrypt_secrets
from apps.permissions import append_only, audit
from apps.tenants.models import Tenant

# A site that holds anything made by a user has a row in one of these tables.
ROOT_TABLES = ("auth_user", "tenants_tenant", "alerts_channel")


def restore(file: IO[bytes], *, moving: bool = False, lose_secrets: bool = False) -> list[str]:
    """Restore a backup and return notes for the admin. `moving` means that nothing has run since."""
    try:
        with ZipFile(file) as backup:
            manifest = _read_manifest(backup)
            if moving and manifest.was_running:
                raise Refused(
                    "A worker or scheduler was running during this backup, so more may have run since. "
                    "Stop the old site and back it up again, or leave out --moving."
                )
            # SQLite changes tables inside a transaction only if its checks were off before that began.
            with connection.constraint_checks_disabled(), transaction.atomic():
                _check_empty()
                _load_tables(backup, manifest)
                notes = [f"Restored {manifest.describe()}.", *_reencrypt_secrets(manifest, lose_secrets)]
                audit.record_on_site(None, "site.restore", f"The backup of {manifest.taken_at:%c} UTC")
                if moving:
                    accept_move()
                else:
                    notes += reconcile(manifest.taken_at)
                _load_files(backup)
                return [*notes, *_load_databases(backup, manifest)]
    except (BadZipFile, zlib.error, EOFError) as error:
        raise Refused(f"This is not a whole Towpath backup, so nothing was restored: {error}.") from None


def _read_manifest(backup: ZipFile) -> Manifest:
    try:
        manifest = Manifest.model_validate_json(backup.read(archive.MANIFEST))
    except (KeyError, ValidationError):
        raise BadZipFile("it has no manifest that can be read") from None
    if unknown := manifest.migrations - set(MigrationExecutor(connection).loader.graph.nodes):
        raise Refused(f"A newer Towpath made this backup (it has {'.'.join(min(unknown))}). Upgrade first.")
    return manifest


def _check_empty() -> None:
    present = connection.introspection.table_names()
    with connection.cursor() as cursor:
        for table in (*ROOT_TABLES, "execution_pulse"):
            if table in present and cursor.execute(f"SELECT 1 FROM {table} LIMIT 1").fetchone():
                raise Refused(
                    "This site is not empty: it has users or tenants, or has been started. Nothing was "
                    "changed. Restore into a new TOWPATH_HOME or, with DATABASE_URL, into a new database."
                )


def _load_tables(backup: ZipFile, manifest: Manifest) -> None:
    """Load the rows into the schema that the backup had, then apply the newer migrations."""
    append_only.remove(connection.alias)
    if set(MigrationExecutor(connection).loader.applied_migrations) - manifest.migrations:
        _drop_tables()
    executor = MigrationExecutor(connection)
    if missing := manifest.migrations - set(executor.loader.applied_migrations):
        graph = executor.loader.graph
        order = dict.fromkeys(key for leaf in graph.leaf_nodes() for key in graph.forwards_plan(leaf))
        executor.migrate([], plan=[(graph.nodes[key], False) for key in order if key in missing])
    models = executor.loader.project_state(list(manifest.migrations)).apps
    # Migrating has left rows of its own, such as content types, under other ids than the backup's.
    connection.ops.execute_sql_flush(connection.ops.sql_flush(no_style(), _list_tables(), allow_cascade=True))
    try:
        for label, table in manifest.tables.items():
            with backup.open(archive.TABLES + label) as lines:
                rows.load_rows(models.get_model(label), table.fields, lines)
            if table.last_id:
                set_last_id(models.get_model(label), table.last_id)
        connection.check_constraints()
    except (DataError, IntegrityError) as error:
        raise Refused(f"The database refused a row of the backup, so nothing was restored: {error}") from None
    _migrate_uncommitted()


def _migrate_uncommitted() -> None:
    """PostgreSQL alters no table whose changed rows await a deferred check, and no migration commits here."""
    if is_embedded():
        apply_migrations()
        return
    with connection.cursor() as cursor:
        cursor.execute("SET CONSTRAINTS ALL IMMEDIATE")
        apply_migrations()
        cursor.execute("SET CONSTRAINTS ALL DEFERRED")


def _list_tables() -> list[str]:
    return connection.introspection.django_table_names(only_existing=True, include_views=False)


def _drop_tables() -> None:
    with connection.schema_editor() as editor:
        for table in [*_list_tables(), "django_migrations"]:
            editor.execute(editor.sql_delete_table % {"table": editor.quote_name(table)})


def _reencrypt_secrets(manifest: Manifest, lose_secrets: bool) -> list[str]:
    """Re-encrypt the secrets with this site's key, so that it does not need the old site's."""
    if list_stale_secrets():
        reencrypt_secrets(former_keys=manifest.keys)
    if not (lost := list_stale_secrets()):
        return []
    problem = f"No key opens {len(lost):,} of the stored secrets ({', '.join(lost[:20])})."
    if not lose_secrets:
        raise Refused(
            f"{problem} Nothing was restored. Add the old site's keys to TOWPATH_ENCRYPTION_KEYS. "
            "If they are gone for good, add --lose-secrets."
        )
    notes = [f"{problem} Enter them again."]
    drop_unreadable_tokens(OAuthGrant.objects.all())
    if tenants := drop_unreadable_mask_keys():
        notes.append(f"Masked values of {', '.join(tenants)} will get other hashes. Load their tables again.")
    return notes


def _list_entries(backup: ZipFile, folder: str) -> Iterator[str]:
    return (name.removeprefix(folder) for name in backup.namelist() if name.startswith(folder))


def _load_files(backup: ZipFile) -> None:
    for name in _list_entries(backup, archive.FILES):
        # Stored files never change, so an existing file of the right size need not be restored.
        if default_storage.exists(name):
            if default_storage.size(name) == backup.getinfo(archive.FILES + name).file_size:
                continue
            default_storage.delete(name)
        with backup.open(archive.FILES + name) as content:
            default_storage.save(name, File(content))
    for name in set(_list_entries(backup, archive.PRIVATE)).intersection(archive.PRIVATE_FILES):
        _put_if_absent(backup, archive.PRIVATE + name, settings.TOWPATH_PRIVATE / name)


def _load_databases(backup: ZipFile, manifest: Manifest) -> Iterator[str]:
    """Restore the tenants' SQLite files. An existing file is newer than the backup's, so it is kept."""
    for tenant_id in map(int, _list_entries(backup, archive.DATABASES)):
        _put_if_absent(backup, f"{archive.DATABASES}{tenant_id}", locate_site_database(tenant_id))
    tenants = dict(Tenant.objects.values_list("pk", "slug"))
    for tenant_id in tenants:
        path = locate_site_database(tenant_id)
        former = manifest.home / path.relative_to(settings.TOWPATH_HOME)
        moved = Connection.objects.filter(tenant=tenant_id, path=str(former)).update(path=str(path))
        if moved and connection.vendor != "sqlite":
            yield f"{tenants[tenant_id]} loads into {path}, which only workers that see that file can do."
    for tenant_id, path in archive.list_site_databases().items():
        if tenant_id not in tenants:
            yield f"{path} belongs to a tenant that the backup does not have. It was left as it is."


def _put_if_absent(backup: ZipFile, name: str, path: Path) -> None:
    if path.exists():
        return
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with backup.open(name) as content, NamedTemporaryFile(dir=path.parent) as temporary:
        shutil.copyfileobj(content, temporary)
        temporary.flush()
        os.fsync(temporary.fileno())
        os.link(temporary.name, path)
