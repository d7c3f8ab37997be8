"""Starts exports, writes their files and opens them for download."""

import time
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import UUID

from django.contrib.auth.models import User
from django.core.files import File
from django.core.files.storage import default_storage
from django.db import transaction
from django.db.models import QuerySet
from django.db.models.functions import Now
from django.http import Http404, QueryDict
from django.utils import timezone

from apps.core.db.id_lists import IdTable
from apps.core.errors import Invalid, Refused
from apps.exports.models import KEPT, Export, State, make_lease
from apps.exports.sources import BATCH_ROWS, Source, find_source
from apps.permissions import audit
from apps.permissions.members import find_member, make_trusted_member
from apps.permissions.models import Channel, Member
from apps.storage.services import keep, storing
from apps.tenants.models import Tenant
from apps.ui.pagination import among, sort_fully
from apps.ui.writers import CONTENT_TYPES, stream_text, write_workbook

MAX_ROWS = 300_000
MAX_RUNNING_OF_A_USER = 3
MAX_RUNNING_OF_A_TENANT = 6
REPORT_SECONDS = 0.5


def start_export(
    *,
    source: Source,
    format: str,
    query: QueryDict,
    columns: Sequence[str] = (),
    page_ids: Sequence[int] | None = None,
    for_scripts: bool = False,
) -> Export:
    """Record which rows to export: those on a page, or all that the query finds.

    The caller then wakes the export worker if the export is queued, and otherwise sends a `Stream`.
    """
    if format not in CONTENT_TYPES:
        raise Invalid(f"The format is one of {', '.join(CONTENT_TYPES)}.")
    known, names = source.get_columns(), list(dict.fromkeys(columns or source.default_columns))
    if unknown := [name for name in names if name not in known]:
        raise Invalid(f"There is no column {unknown[0][:60]!r}. The columns are {', '.join(known)}.")
    tenant = source.member.tenant if source.member else None
    _check_export_limit(source.user, tenant)
    if page_ids is None:
        ids = _list_ids(source.find_rows(query, for_scripts=for_scripts))
    else:
        visible = set(source.get_rows().filter(among(page_ids)).values_list("pk", flat=True))
        ids = array("q", (pk for pk in dict.fromkeys(page_ids) if pk in visible))
    # For a script, a file with no rows is a valid result.
    if not ids and not for_scripts:
        raise Refused("There is nothing to export: no rows match.")

    is_queued = format == "xlsx"
    export = Export(
        tenant=tenant,
        owner=source.user,
        source=source.name,
        rights=source.list_rights(),
        format=format,
        columns=source.complete_for_json(names) if format == "json" and not for_scripts else names,
        is_for_scripts=for_scripts or format == "json",
        packed_ids=ids.tobytes(),
        total=len(ids),
        state=State.QUEUED if is_queued else State.STREAMING,
        held_until=Now() + KEPT if is_queued else make_lease(),
    )
    stamp = f"{timezone.now().astimezone(export.zone):%Y-%m-%d-%H%M%S}"
    export.filename = f"{source.name}-{tenant.slug if tenant else 'all-tenants'}-{stamp}.{format}"
    channel = Channel.API if for_scripts else Channel.BROWSER
    actors = [source.member] if source.member else _act_in_each_tenant(source, ids, channel)
    with transaction.atomic():
        # The row lock serialises concurrent requests, so that they cannot all pass the limit.
        row: Any = Tenant.objects.filter(pk=tenant.pk) if tenant else User.objects.filter(pk=source.user.pk)
        list(row.select_for_update(no_key=True).values_list("pk"))
        _check_export_limit(source.user, tenant)
        export.save(force_insert=True)
        for member in actors:
            # A tenant must not see a site admin's query, or how many rows other tenants had.
            details = {"rows": len(ids), "query": query.urlencode()[:2000]} if tenant else {}
            audit.record(member, "export", export, columns=names, **details)
    return export


def _act_in_each_tenant(source: Source, ids: Sequence[int], channel: str) -> list[Member]:
    rows = source.get_rows().order_by()
    owners = rows.values_list(rows.model.ownership.tenant, flat=True).distinct()
    found: set[int] = set()
    for start in range(0, len(ids), 10 * BATCH_ROWS):
        found.update(owners.filter(pk__in=IdTable(ids[start : start + 10 * BATCH_ROWS])))
    return [
        make_trusted_member(one, channel, source.user) for one in Tenant.objects.filter(among(list(found)))
    ]


def _list_ids(rows: QuerySet[Any]) -> "array[int]":
    ids = array("q", sort_fully(rows).values_list("pk", flat=True)[: MAX_ROWS + 1].iterator(10_000))
    if len(ids) > MAX_ROWS:
        raise Refused(f"An export holds {MAX_ROWS:,} rows at most. Narrow the list, by date for example.")
    return ids


def _check_export_limit(user: User, tenant: Tenant | None) -> None:
    running = Export.objects.filter(tenant=tenant, held_until__gt=Now())
    owners = list(running.exclude(state__in=(State.READY, State.FAILED)).values_list("owner", flat=True))
    if owners.count(user.pk) >= MAX_RUNNING_OF_A_USER or len(owners) >= MAX_RUNNING_OF_A_TENANT:
        raise Refused("Too many exports are running. Try again when one of them has finished.")


def _read_batches(export: Export, source: Source) -> Iterator[list[Any]]:
    """Yield the export's rows in batches, reporting progress and renewing the lease."""
    ours = Export.objects.filter(pk=export.pk, attempt=export.attempt, state=export.state)
    written, reported_at = 0, time.monotonic()
    for batch in source.read(export.ids, export.columns, for_scripts=export.is_for_scripts):
        yield batch
        written += len(batch)
        if time.monotonic() - reported_at > REPORT_SECONDS:
            reported_at = time.monotonic()
            if source.member and not find_member(source.user, source.member.tenant):
                raise Refused("You are no longer a member of this tenant.")
            if not ours.update(written=written, held_until=make_lease()) and export.state == State.WRITING:
                raise Refused("Another worker has taken over the export.")
    export.written = written


class Stream:
    """A text export's bytes. The response always closes it, which frees its place in the export limit."""

    def __init__(self, export: Export, source: Source) -> None:
        self.export, self.source = export, source

    def __iter__(self) -> Iterator[bytes]:
        export, plain = self.export, self.export.is_for_scripts
        header = self.source.make_header(export.columns, export.zone, for_scripts=plain)
        return stream_text(
            export.format, header, _read_batches(export, self.source), export.zone, mark=not plain
        )

    def close(self) -> None:
        Export.objects.filter(pk=self.export.pk).defer("packed_ids").delete()


def find_export(user: User, member: Member | None, pk: UUID) -> Export:
    """Return the user's own export. Not even an admin gets someone else's."""
    own = Export.objects.filter(owner=user, tenant=member.tenant if member else None, pk=pk)
    own = own.exclude(state=State.STREAMING).exclude(state=State.READY, held_until__lte=Now())
    if (export := own.defer("packed_ids").first()) is None:
        raise Http404
    return export


def open_file(user: User, member: Member | None, export: Export) -> Any:
    if export.state != State.READY:
        raise Refused(export.error or "The file is not ready yet.")
    _require_same_rights(export, find_source(export.source)(user, member))
    try:
        return default_storage.open(export.path)
    except FileNotFoundError:
        raise Refused("The file is no longer in Towpath's storage. Export the list again.") from None


def _require_same_rights(export: Export, source: Source) -> None:
    rights = source.list_rights()
    if rights != ["all"] and not set(export.rights) <= set(rights):
        raise Refused("Your role has changed since you asked for this export. Export the list again.")


def store_workbook(export: Export) -> None:
    """Write the Excel file of a claimed export, and put it in the file storage."""
    source = _open_source(export)
    header = source.make_header(export.columns, export.zone, for_scripts=export.is_for_scripts)
    with TemporaryDirectory(prefix="towpath-export-") as folder:
        path = Path(folder, "export.xlsx")
        write_workbook(path, header, _read_batches(export, source), export.zone)
        with path.open("rb") as content, storing(export.path, File(content)), transaction.atomic():
            if Export.objects.select_for_update().filter(pk=export.pk).values_list("pk"):
                keep(export.path)


def _open_source(export: Export) -> Source:
    owner = export.owner
    member = find_member(owner, export.tenant) if export.tenant else None
    if not (member or (owner.is_superuser and owner.is_active)):
        raise Refused("The user who asked for the export may no longer see the list.")
    source: Source = find_source(export.source)(owner, member)
    _require_same_rights(export, source)
    export.rights = source.list_rights()  # Rights gained meanwhile can show in the file.
    Export.objects.filter(pk=export.pk).update(rights=export.rights)
    return source
