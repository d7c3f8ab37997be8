"""Convert the files that a member has uploaded. Nothing is stored."""

from collections.abc import Sequence
from typing import IO

from django.core import signing

from apps.core.errors import Invalid
from apps.interop.labkey.convert import Conversion, convert_files
from apps.interop.labkey.etl_xml import MAX_BYTES
from apps.interop.labkey.names import read_schemas
from apps.permissions.actions import Action
from apps.permissions.models import Member

MAX_TOTAL_BYTES = 2_000_000
SALT = "labkey-import"

Files = Sequence[tuple[str, bytes]]


def check_size(size: int) -> None:
    if size > MAX_TOTAL_BYTES:
        raise Invalid(f"Upload up to {MAX_TOTAL_BYTES:,} bytes at a time, or use `towpath import-labkey`.")


def read_uploads(files: Sequence[IO[bytes]], kept: Files = ()) -> Files:
    """Return the kept files and the new ones. A new one takes the place of those of its name."""
    names = {file.name for file in files}
    contents = [(name, data) for name, data in kept if name not in names]
    size = sum(len(data) for _, data in contents)
    for file in files:
        contents.append((file.name, data := file.read(MAX_BYTES + 1)))
        check_size(size := size + len(data))
    return contents


def convert_uploads(*, member: Member, files: Files, schemas: str = "") -> list[Conversion]:
    member.require_any(Action.EDIT)
    return convert_files(files, read_schemas(schemas.splitlines()))


def pack(files: Files) -> str:
    """Return the files as text for a hidden field, since a browser forgets those that it has sent."""
    return signing.dumps([(name, data.decode("latin-1")) for name, data in files], salt=SALT, compress=True)


def unpack(text: str) -> Files:
    try:
        return [(name, data.encode("latin-1")) for name, data in signing.loads(text, salt=SALT)]
    except signing.BadSignature:
        raise Invalid("The files of the earlier conversion are lost. Choose them again.") from None
