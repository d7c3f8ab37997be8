"""Convert the files that a member has uploaded. Nothing is stored."""

from collections.abc import Sequence
from typing import IO

from apps.core.errors import Invalid
from apps.interop.labkey.convert import Conversion, convert_files
from apps.interop.labkey.etl_xml import MAX_BYTES
from apps.interop.labkey.names import read_schemas
from apps.permissions.actions import Action
from apps.permissions.models import Member

MAX_TOTAL_BYTES = 2_000_000


def check_size(size: int) -> None:
    if size > MAX_TOTAL_BYTES:
        raise Invalid(f"Upload up to {MAX_TOTAL_BYTES:,} bytes at a time, or use `towpath import-labkey`.")


def convert_uploads(*, member: Member, files: Sequence[IO[bytes]], schemas: str = "") -> list[Conversion]:
    member.require_any(Action.EDIT)
    contents, size = [], 0
    for file in files:
        contents.append((file.name, data := file.read(MAX_BYTES + 1)))
        check_size(size := size + len(data))
    return convert_files(contents, read_schemas(schemas.splitlines()))
