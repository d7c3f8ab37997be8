"""Types with limits, for the values that a step reports. They are checked when a remote agent sends them."""

from typing import Annotated

from pydantic import Field

MAX_LINE_LENGTH = 20_000
MAX_SENT_LENGTH = 200_000
# PostgreSQL stores no NUL in text.
_STORABLE = r"^[^\x00]*$"

# Low enough for the sums of many to fit in 64 bits.
Count = Annotated[int, Field(ge=0, le=10**15)]
Code = Annotated[str, Field(max_length=60, pattern=r"^[\w.:-]*$")]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{0,64}$")]
Label = Annotated[str, Field(max_length=10_000, pattern=_STORABLE)]
# Any text. It must go through `make_storable`.
Line = Annotated[str, Field(max_length=MAX_SENT_LENGTH)]


def make_storable(text: str, limit: int = MAX_LINE_LENGTH) -> str:
    """Clip and escape text for the database: PostgreSQL refuses NUL, and drivers refuse lone surrogates."""
    clipped = text if len(text) <= limit else f"{text[:limit]}… ({len(text) - limit:,} more characters)"
    return clipped.replace("\0", "\\0").encode(errors="backslashreplace").decode()
