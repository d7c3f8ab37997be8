"""Turns a cursor's values into positions: whole numbers that sort as the values do."""

import re
from abc import ABC, abstractmethod
from datetime import UTC, datetime, timedelta
from decimal import ROUND_FLOOR, Context, Decimal
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Column, Kind
from apps.engine.definition.durations import parse_lookback
from apps.engine.errors import StepError
from apps.engine.values.arrays import keep, keep_matching, map_distinct, matches
from apps.engine.values.casts import cast
from apps.engine.values.times import VALID_DATE, VALID_TIME

POSITION = pa.decimal128(38, 0)
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)
ZONED = re.compile(r":\d\d(?:\.\d+)? ?(?:Z|UTC|[+-]\d\d(?::?\d\d)?)$", re.IGNORECASE)
EXACT = Context(prec=60, rounding=ROUND_FLOOR)


def as_scalar(position: int) -> pa.Scalar:
    return pa.scalar(Decimal(position), POSITION)


def find_highest(positions: pa.Array) -> int | None:
    highest = pc.max(positions).as_py()
    return None if highest is None else int(highest)


class Scale(ABC):
    name: str
    example: str
    kind: Kind
    unit = 1  # positions in one second, or in one id
    bottom = 0  # below every position that a source is likely to hold

    @abstractmethod
    def to_positions(self, values: pa.StringArray) -> pa.Array:
        """Convert values to positions. A missing or unreadable value becomes null."""

    @abstractmethod
    def render(self, position: int) -> str: ...

    def normalize(self, typed: str) -> str:
        return typed

    def to_position(self, text: str | None) -> int | None:
        return find_highest(self.to_positions(pa.array([text], pa.string())))

    def parse(self, typed: str, what: str, column: str, time_zone: str = "") -> int:
        """Return a typed value's position. A time with no offset is in `time_zone`, or else in UTC."""
        if (position := self.to_position(self.normalize(typed.strip()))) is None:
            message = f"{what}, {typed}, is not a {self.name}, as {column} is. Write it like {self.example}."
            raise StepError("bad_cursor_value", message)
        if self is TIME and time_zone and not ZONED.search(typed.strip()):
            return time_to_position((EPOCH + position * MICROSECOND).replace(tzinfo=ZoneInfo(time_zone)))
        return position

    def convert_lookback(self, lookback: str, column: str) -> int:
        amount, is_time = parse_lookback(lookback)
        if amount and is_time != (self is TIME):
            example = "a unit, as in 10m" if self is TIME else "a plain number, as in 1000"
            raise StepError("bad_lookback", f"{column} is a {self.name}, so `lookback` needs {example}.")
        return int(EXACT.multiply(amount, self.unit))


class _Time(Scale):
    name, example, kind, unit = "time", "2024-03-10 or 2024-03-10 14:30", Kind.TIMESTAMP, 10**6

    def to_positions(self, values: pa.StringArray) -> pa.Array:
        # Zoned times in the databases' own format need no cast, which would take most of the time.
        if matches(values, rf"{VALID_DATE} {VALID_TIME}(?:\.\d{{1,6}})?\+00").false_count:
            texts = cast(values, Column(""), Column("", Kind.TIMESTAMP)).values
            moments = pc.utf8_slice_codeunits(texts, 0, 26).cast(pa.timestamp("us"))
        else:
            moments = values.cast(pa.timestamp("us", "UTC"))
        return moments.cast(pa.int64()).cast(POSITION)

    def render(self, position: int) -> str:
        earliest = time_to_position(datetime.min.replace(tzinfo=UTC))
        return (EPOCH + max(position, earliest) * MICROSECOND).replace(tzinfo=None).isoformat(" ")

    def normalize(self, typed: str) -> str:
        return re.sub(r"^(\d{4})[-/.](\d\d?)[-/.](\d\d?)", lambda d: f"{d[1]}-{d[2]:0>2}-{d[3]:0>2}", typed)


class _Number(Scale):
    name, example, kind, unit = "number", "1500, with no separators", Kind.DECIMAL, 10**9
    bottom = -(2**63) * unit

    def to_positions(self, values: pa.StringArray) -> pa.Array:
        plain = keep_matching(values, r"-?\d{1,28}(?:\.\d{1,9})?")
        positions = plain.cast(pa.decimal128(38, 9)).view(POSITION)
        if plain.null_count == values.null_count:
            return positions
        rest = map_distinct(keep(values, plain.is_null()), self._convert_slowly)
        return pc.coalesce(positions, rest.cast(POSITION))

    def _convert_slowly(self, text: str) -> str | None:
        try:
            number = Decimal(text)
        except ArithmeticError:
            return None
        fits = number.is_finite() and number.adjusted() < 28
        return str(int(EXACT.to_integral_value(EXACT.scaleb(number, 9)))) if fits else None

    def render(self, position: int) -> str:
        return format(EXACT.normalize(EXACT.scaleb(Decimal(position), -9)), "f")


class _Version(Scale):
    name, example, kind = "row version", "0x00000000000007D1", Kind.BINARY

    def to_positions(self, values: pa.StringArray) -> pa.Array:
        rendered = keep_matching(values, r"[\\0][xX][0-9a-fA-F]{1,30}")
        return map_distinct(rendered, lambda text: str(int(text[2:], 16))).cast(POSITION)

    def render(self, position: int) -> str:
        return f"0x{max(position, 0):016X}"

    def normalize(self, typed: str) -> str:
        # Sixteen bare digits could be either decimal or hex.
        return hex(int(typed)) if re.fullmatch(r"0|[1-9]\d{0,14}", typed) else typed


TIME, NUMBER, VERSION = _Time(), _Number(), _Version()
SCALES: dict[str, Scale] = {scale.name: scale for scale in (TIME, NUMBER, VERSION)}
BY_KIND: dict[Kind, Scale] = {
    **dict.fromkeys((Kind.INTEGER, Kind.DECIMAL, Kind.FLOAT), NUMBER),
    **dict.fromkeys((Kind.DATE, Kind.TIMESTAMP, Kind.TIMESTAMPTZ), TIME),
    Kind.BINARY: VERSION,
}


def time_to_position(moment: datetime) -> int:
    return (moment - EPOCH) // MICROSECOND


def choose_scale(column: Column, sample: pa.StringArray, earlier: Scale | None) -> Scale:
    """Choose a scale from sample values, since some systems store any type in any column."""
    if not len(sample):
        return earlier or BY_KIND.get(column.kind, TIME)
    unread = {scale: scale.to_positions(sample).null_count for scale in SCALES.values()}
    for scale in (earlier, min(unread, key=unread.__getitem__)):
        if scale and unread[scale] < len(sample):
            return scale
    raise StepError(
        "bad_cursor",
        f"{column.name} holds no times such as 2024-03-10 14:30:00, numbers or row versions, so it cannot "
        "say which rows are new. Name another column, or convert it in a `query`.",
    )
