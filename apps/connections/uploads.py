"""Store, read and delete the files that members upload."""

import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO, cast
from uuid import uuid4

from django.core.files import File
from django.core.files.storage import default_storage
from django.db import transaction

from apps.connections.models import UPLOADS, Connection, Upload
from apps.connections.services import add_built_in
from apps.core.errors import Invalid
from apps.engine.errors import StepError
from apps.engine.job import StoredFile
from apps.permissions import audit
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.storage.services import discard, keep, storing
from apps.tenants.models import Tenant

MAX_MEGABYTES = 200
MAX_TENANT_MEGABYTES = 5_000
MAX_FILES = 1_000
MAX_NAME_LENGTH = 200


@dataclass(frozen=True)
class TenantUploads:
    """The engine's `Uploads`. Opening one needs no database, so any thread may do it."""

    tenant_id: int

    def list_uploads(self) -> list[StoredFile]:
        uploads = Upload.objects.filter(connection__tenant=self.tenant_id)
        return [StoredFile(one.name, one.stored_as, one.size, one.uploaded_at) for one in uploads]

    def open_upload(self, key: str) -> BinaryIO:
        with suppress(FileNotFoundError):
            if re.fullmatch(rf"uploads/{self.tenant_id}/\w+", key, re.ASCII):
                return cast(BinaryIO, default_storage.open(key))
        message = (
            "An upload was replaced or deleted while it was being read. Run again. If it was not, "
            "ask a site admin whether the workers use the same file storage as the web server."
        )
        raise StepError("file_changed", message, transient=True)


def make_safe_name(name: str) -> str:
    """Drop folders, and replace characters that are special in a path, a wildcard or a placeholder."""
    last = re.split(r"[/\\]", unicodedata.normalize("NFC", name))[-1]
    kept = (one if unicodedata.category(one)[0] in "LMN" or one in " ._-()+,&" else "_" for one in last)
    safe = "".join(kept).strip(" .")
    if not 0 < len(safe) <= MAX_NAME_LENGTH:
        raise Invalid(f"A file needs a name of 1 to {MAX_NAME_LENGTH} characters. Rename it.")
    return safe


def check_size(size: int) -> None:
    if size > MAX_MEGABYTES * 1_000_000:
        raise Invalid(f"The file is over the limit of {MAX_MEGABYTES} MB. Gzip it, or split it.")


def save_upload(*, member: Member, file: "File[Any]", replace: bool = False) -> Upload:
    """Store a file. An upload of the same name is replaced only with `replace`."""
    member.require_any(Action.EDIT)
    name = make_safe_name(file.name or "")
    check_size(file.size)
    # Stored under a new key and outside the transaction, so the old file is used until this is complete.
    key = f"uploads/{member.tenant_id}/{uuid4().hex}"
    with storing(key, file):
        return _record(member, name, key, file.size, replace)


@transaction.atomic
def delete_upload(*, member: Member, upload: Upload) -> None:
    member.require(Action.EDIT, upload)
    audit.record(member, "upload.delete", upload, size=upload.size)
    upload.delete()


@transaction.atomic
def _record(member: Member, name: str, key: str, size: int, replace: bool) -> Upload:
    Tenant.objects.select_for_update(no_key=True).get(pk=member.tenant_id)
    connection = Connection.objects.filter(tenant=member.tenant, scheme=UPLOADS).first() or add_built_in(
        member, "uploads", scheme=UPLOADS, database=str(member.tenant_id), description="Uploaded files"
    )
    member.require(Action.EDIT, connection)
    others = connection.uploads.exclude(name=name).values_list("size", flat=True)
    if len(others) >= MAX_FILES or sum(others) + size > MAX_TENANT_MEGABYTES * 1_000_000:
        raise Invalid(
            f"A tenant may keep {MAX_FILES:,} uploads of {MAX_TENANT_MEGABYTES:,} MB in all. Delete some."
        )
    if old := connection.uploads.filter(name=name).first():
        if not replace:
            raise Invalid(
                f"“{name}” was uploaded before, and workflows may read it. Tick Replace, or rename yours."
            )
        discard([old.stored_as])
    keep(key)
    values = {"stored_as": key, "size": size, "uploaded_by": str(member)[:200]}
    upload, _ = connection.uploads.update_or_create(name=name, defaults=values)
    audit.record(
        member,
        "upload.replace" if old else "upload.add",
        upload,
        **audit.compare({"size": old.size} if old else None, {"size": size}),
    )
    return upload
