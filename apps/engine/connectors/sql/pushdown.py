"""Finds which rows a server may leave out of an incremental read: those certainly below the cursor.

A value that cannot be read as a cursor is below nothing, so its row must still come.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from math import floor

from apps.engine.columns import Column, Kind

# These patterns mean the same in every server's regular expressions.
_DAY = "[12][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9]([.][0-9]{1,6})?)?"
_MOMENT = f"^{_DAY}([ T]{_CLOCK}(Z|[+-](0[0-9]|1[0-4])(:?[0-5][0-9])?)?)?$"


@dataclass(frozen=True)
class Texts:
    """The texts that match a pattern and, if there is a limit, sort before it."""

    pattern: str
    before: str = ""


# The lowest time in UTC, number or row version to read. For a text column, the values to leave out.
Bound = datetime | int | bytes | Sequence[Texts]


def find_bound(column: Column, kind: Kind, lowest: str) -> Bound | None:
    """Return the bound for a cursor that is read as `kind`, or None where no row can safely be skipped."""
    match column.kind, kind:
        case Kind.DATE | Kind.TIMESTAMP | Kind.TIMESTAMPTZ, Kind.TIMESTAMP:
            return datetime.fromisoformat(lowest)
        case Kind.INTEGER | Kind.DECIMAL, Kind.DECIMAL:
            return floor(Decimal(lowest))
        case Kind.FLOAT, Kind.DECIMAL:
            # A float's text is not quite its value.
            return floor(Decimal(lowest) - abs(Decimal(lowest)) / 10**6)
        case Kind.BINARY, Kind.BINARY if not len(lowest) % 2:
            return bytes.fromhex(lowest[2:])
        case Kind.TEXT, Kind.TIMESTAMP if lowest >= "1001":
            # A text's own day may be behind UTC's.
            return [Texts(_MOMENT, str(datetime.fromisoformat(lowest).date() - timedelta(days=1)))]
        case Kind.TEXT, Kind.DECIMAL if (number := floor(Decimal(lowest))) > 0:
            digits = len(str(number))
            shorter = [Texts(f"^[0-9]{{1,{digits - 1}}}$")] if digits > 1 else []
            return [Texts(f"^[0-9]{{{digits}}}$", str(number)), *shorter]
    return None


def render_among(value: str, numbers: Sequence[int]) -> str:
    return f"{value} IN ({', '.join(map(str, numbers))})"


@dataclass(frozen=True)
class Syntax:
    """How one system writes the parts of a condition."""

    moment: Callable[[datetime], str]  # it may be somewhat earlier
    matches: str = "{value} REGEXP '{pattern}'"
    binary: str = "unhex('{digits}')"
    length: str = "octet_length({value})"

    def render_condition(self, value: str, bound: Bound | None) -> str:
        """Return the condition for the rows to read. `value` is SQL for the cursor."""
        match bound:
            case None:
                return "true"
            case datetime():
                kept = f"{value} >= {self.moment(bound)}"
            case int():
                kept = f"{value} >= {bound}"
            case bytes():
                # Bytes sort as numbers do only among values of one length.
                lowest, length = self.binary.format(digits=bound.hex()), self.length.format(value=value)
                kept = f"{value} >= {lowest} OR {length} <> {len(bound)}"
            case _:
                below = (
                    self.matches.format(value=value, pattern=texts.pattern)
                    + (f" AND {value} < '{texts.before}'" if texts.before else "")
                    for texts in bound
                )
                kept = f"NOT ({' OR '.join(below)})"
        return f"({kept} OR {value} IS NULL)"
