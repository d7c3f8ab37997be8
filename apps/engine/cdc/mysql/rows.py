"""Cuts a few columns' bytes out of row events. Other values are only stepped over."""

from collections.abc import Iterator, Sequence
from enum import Enum, IntEnum
from types import EllipsisType

from apps.engine.cdc.mysql.events import inflate, read_number


class Change(Enum):
    INSERT, UPDATE, DELETE = range(3)


class Type(IntEnum):
    """The types of columns in the log. Times in the formats before MySQL 5.6 have no known size."""

    TINY, SHORT, LONG, FLOAT, DOUBLE = 1, 2, 3, 4, 5
    LONGLONG, INT24, DATE, YEAR, VARCHAR, BIT = 8, 9, 10, 13, 15, 16
    TIMESTAMP, DATETIME, TIME = 17, 18, 19
    COMPRESSED_BLOB, COMPRESSED_VARCHAR, VECTOR, JSON, DECIMAL = 140, 141, 242, 245, 246
    ENUM, SET, BLOB, STRING, GEOMETRY = 247, 248, 252, 254, 255


# By the event's type: MariaDB's, MySQL's, and MariaDB's two compressed forms.
CHANGES = {first + change.value: change for first in (23, 30, 166, 169) for change in Change}
PARTIAL_UPDATE = 39
CHANGES[PARTIAL_UPDATE] = Change.UPDATE
WITH_EXTRA_HEADER = frozenset((30, 31, 32, PARTIAL_UPDATE, 169, 170, 171))
FIRST_COMPRESSED = 166
SIZES = {
    Type.TINY: 1,
    Type.SHORT: 2,
    Type.INT24: 3,
    Type.LONG: 4,
    Type.LONGLONG: 8,
    Type.DATE: 3,
    Type.YEAR: 1,
}
WHOLE_SECONDS = {Type.TIMESTAMP: 4, Type.DATETIME: 5, Type.TIME: 3}
DIGIT_BYTES = (0, 1, 1, 2, 2, 3, 3, 4, 4, 4)
MOST_PLANS = 1000

# Each wanted column's bytes. None is NULL, and Ellipsis a column that the server has left out.
Image = list[bytes | EllipsisType | None]
# Bytes to skip, the size of the next value's length or 0, its fixed size, and its place in the image or -1.
_Step = tuple[int, int, int, int]


def read_table_name(table_map: bytes) -> tuple[str, str, int]:
    """Return the database and the table of a table map, and the offset after them."""
    middle = 10 + table_map[8]
    end = middle + 1 + table_map[middle]
    schema, name = table_map[9 : middle - 1], table_map[middle + 1 : end]
    return schema.decode(errors="replace"), name.decode(errors="replace"), end + 1


def count_decimal_bytes(digits: int) -> int:
    return digits // 9 * 4 + DIGIT_BYTES[digits % 9]


def _read_column(kind: Type, details: Iterator[int]) -> tuple[Type, int, int]:
    """Return a column's real type, the size of its values' length, and their fixed size."""
    if kind in SIZES:
        return kind, 0, SIZES[kind]
    first = next(details)
    match kind:
        case Type.FLOAT | Type.DOUBLE:
            return kind, 0, first
        case Type.TIMESTAMP | Type.DATETIME | Type.TIME:
            return kind, 0, WHOLE_SECONDS[kind] + (first + 1) // 2
        case Type.VARCHAR | Type.COMPRESSED_VARCHAR:
            return kind, 2 if next(details) else 1, 0
        case Type.BIT:
            return kind, 0, next(details) + bool(first)
        case Type.DECIMAL:
            scale = next(details)
            return kind, 0, count_decimal_bytes(first - scale) + count_decimal_bytes(scale)
        case Type.STRING:
            size = next(details)
            if first in (Type.ENUM, Type.SET):
                return Type(first), 0, size
            # Two bits of the first byte hold, inverted, the high bits of the longest length.
            return kind, 1 if first & 0x30 == 0x30 else 2, 0
    return kind, first, 0


class RowFormat:
    """The layout of one table's rows. What it cannot read raises ValueError or LookupError."""

    def __init__(self, table_map: bytes, wanted: Sequence[int]) -> None:
        count, at = read_number(table_map, read_table_name(table_map)[2])
        size, start = read_number(table_map, at + count)
        details = iter(table_map[start : start + size])
        try:
            self.columns = [_read_column(Type(kind), details) for kind in table_map[at : at + count]]
        except StopIteration:
            raise ValueError from None
        self.types = [self.columns[place][0] for place in wanted]
        self._slots = {place: slot for slot, place in enumerate(wanted)}
        self._plans: dict[tuple[int, bytes], tuple[list[_Step], int, Image]] = {}

    def read(self, kind: int, body: bytes) -> list[Image]:
        """Return an event's rows. An update has two for each: before and after."""
        at = 8 + (int.from_bytes(body[8:10], "little") if kind in WITH_EXTRA_HEADER else 0)
        count, at = read_number(body, at)
        sides, size = [], (count + 7) // 8
        for _ in range(2 if CHANGES[kind] is Change.UPDATE else 1):
            present = int.from_bytes(body[at : at + size], "little") & ((1 << count) - 1)
            sides.append((present, (present.bit_count() + 7) // 8))
            at += size
        if kind >= FIRST_COMPRESSED:
            body, at = inflate(body[at:]), 0
        if count != len(self.columns) or not sides[0][0]:
            raise ValueError
        images: list[Image] = []
        plans, end = self._plans, len(body)
        while at < end:
            for present, null_bytes in sides:
                if kind == PARTIAL_UPDATE and len(images) % 2:
                    at = self._skip_json_options(body, at)
                which = (present, body[at : at + null_bytes])
                steps, rest, blank = plans.get(which) or self._plan(*which)
                image = blank.copy()
                at += null_bytes
                for skipped, prefix, size, slot in steps:
                    at += skipped
                    if prefix:
                        size = body[at] if prefix == 1 else int.from_bytes(body[at : at + prefix], "little")
                        at += prefix
                    if slot >= 0:
                        image[slot] = body[at : at + size]
                    at += size
                at += rest
                images.append(image)
        if at != end:
            raise ValueError
        return images

    def _skip_json_options(self, body: bytes, at: int) -> int:
        options, at = read_number(body, at)
        return at + (options & 1) * ((sum(kind is Type.JSON for kind, _, _ in self.columns) + 7) // 8)

    def _plan(self, present: int, nulls: bytes) -> tuple[list[_Step], int, Image]:
        steps, skipped, null_bits = [], 0, int.from_bytes(nulls, "little")
        blank: Image = [...] * len(self._slots)
        for place, (_, prefix, size) in enumerate(self.columns):
            if not present >> place & 1:
                continue
            slot, is_null, null_bits = self._slots.get(place, -1), null_bits & 1, null_bits >> 1
            if is_null:
                if slot >= 0:
                    blank[slot] = None
            elif prefix or slot >= 0:
                steps.append((skipped, prefix, size, slot))
                skipped = 0
            else:
                skipped += size
        if len(self._plans) >= MOST_PLANS:
            self._plans.clear()
        plan = self._plans[present, nulls] = steps, skipped, blank
        return plan
