"""The `log` key of a replicate step."""

import re
from decimal import Decimal
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainSerializer, WithJsonSchema, field_validator, model_validator

from apps.engine.definition.base import LocatedError, Spec, Text
from apps.engine.definition.placeholders import PLACEHOLDER
from apps.engine.definition.variables import VARIABLE

# PostgreSQL writes its log in files of 16 MB, and a slot that keeps up still holds on to a few of them.
MIN_RETAINED_BYTES = 100 * 10**6
MAX_NAME_BYTES = 63
_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,9})?) ?(?:([kMGT])(i?))?B", re.IGNORECASE | re.ASCII)


def parse_retained(text: object) -> int:
    """Return the bytes in a size such as 10GB or 2GiB, or raise ValueError."""
    if not (found := _SIZE.fullmatch(str(text).strip())):
        raise ValueError("Write `max_retained` as a size with its unit, such as 500MB, 10GB or 2GiB.")
    power = " kmgt".index((found[2] or " ").lower())
    size = int(Decimal(found[1]) * (1024 if found[3] else 1000) ** power)
    if size < MIN_RETAINED_BYTES:
        raise ValueError(
            "`max_retained` must be 100MB or more, since even a slot that keeps up holds some WAL."
        )
    if size >= 2**63:
        raise ValueError("`max_retained` is larger than any disk. Write a size such as 100GB.")
    return size


# It is dumped with a unit, since filling in a step's placeholders validates its dump again.
RetainedBytes = Annotated[
    int,
    BeforeValidator(parse_retained),
    PlainSerializer(lambda size: f"{size}B", when_used="json"),
    WithJsonSchema({"type": "string", "pattern": r"^\s*[0-9.]+ ?([kKmMgGtT][iI]?)?[bB]\s*$"}),
]


class LogSettings(Spec):
    """How a PostgreSQL source's log is read."""

    slot: Text | None = None
    """A replication slot that the database's owner has made for this step. Towpath never drops it."""
    publication: Text | None = None
    """A publication that the database's owner has made. Towpath never changes it."""
    max_retained: RetainedBytes = Field("10GB", validate_default=True)
    """The most WAL that the slot may keep, such as `10GB`. Past it, Towpath gives up its position."""

    @model_validator(mode="before")
    @classmethod
    def check_constant(cls, data: Any) -> Any:
        for key, value in data.items() if isinstance(data, dict) else ():
            if key not in cls.model_fields or not isinstance(value, str):
                continue
            if PLACEHOLDER.search(value):
                message = f"`{key}` takes no placeholder, since the slot is watched between runs too."
                raise LocatedError(f"{message} Write its value.", key)
            if found := VARIABLE.search(value):
                message = f"Only `towpath apply` fills in {found[0]} here. Write the value of `{key}`."
                raise LocatedError(message, key)
        return data

    @field_validator("slot")
    @classmethod
    def check_slot(cls, name: str | None) -> str | None:
        if name and not re.fullmatch(rf"[a-z0-9_]{{1,{MAX_NAME_BYTES}}}", name):
            raise ValueError(f"A slot's name has up to {MAX_NAME_BYTES} lower-case letters, digits and `_`.")
        return name

    @field_validator("publication")
    @classmethod
    def check_publication(cls, name: str | None) -> str | None:
        if name and (len(name.encode()) > MAX_NAME_BYTES or not name.isprintable()):
            raise ValueError(f"A publication's name is one line of up to {MAX_NAME_BYTES} bytes.")
        return name
