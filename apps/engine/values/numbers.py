"""Casts to integers, decimals, floats and booleans."""

import math
import re
from decimal import Decimal, InvalidOperation

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Column, Kind
from apps.engine.values.arrays import find_characters, keep, keep_matching, map_distinct, matches, patch
from apps.engine.values.rules import POSTGRESQL, CastError, Rule

NUMBER = r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
NOT_FINITE = r"(?i:nan|[+-]?inf(?:inity)?)"
TRUE_WORDS = ("t", "true", "y", "yes", "on", "1")
FALSE_WORDS = ("f", "false", "n", "no", "off", "0")
_BOOLEANS = dict.fromkeys(TRUE_WORDS, "t") | dict.fromkeys(FALSE_WORDS, "f")

# PostgreSQL's bounds for a decimal with no stated precision.
MAX_WHOLE_DIGITS = 131_072
MAX_SCALE = 16_383
# Without a bound, a few characters such as 1e99999 would grow to fill memory. Any float is within this one.
MAX_EXPONENT = 1_000
# Any number with this many digits survives a float of that many bits.
SAFE_FLOAT_DIGITS = {32: 6, 64: 15}

NAN_IN_SQLITE = "SQLite would store NaN as NULL. For a file, `null_values: [NaN, nan]` allows that."

_NUMBER = re.compile(f"{NUMBER}|{NOT_FINITE}")


def _overflow(what: str) -> CastError:
    return CastError("overflow", f"The number is out of range for {what}.")


def _parse(text: str) -> Decimal:
    text = text.strip()
    if not _NUMBER.fullmatch(text):
        raise CastError("invalid_number", "The value is not a number.")
    try:
        return Decimal(text)
    except InvalidOperation:
        raise _overflow("any column") from None


def holds_nan(column: Column) -> bool:
    if column.kind is Kind.FLOAT:
        return column.system not in ("sqlite", "mysql")
    return column.kind is Kind.DECIMAL and column.system == POSTGRESQL


def _accept_integers(values: pa.StringArray, target: Column) -> pa.BooleanArray:
    digits = len(str(2 ** (target.bits - 1))) - 1
    return matches(values, rf"0|-?[1-9]\d{{0,{digits - 1}}}")


def _normalize_integers(values: pa.StringArray, target: Column) -> pa.StringArray:
    whole = pc.replace_substring_regex(values, r"^(-?)0*(\d+)(?:\.0*)?$", r"\1\2")
    numbers = keep_matching(whole, r"0|-?[1-9]\d{0,18}")
    wide = numbers.cast(pa.decimal128(20, 0))
    return keep(numbers, pc.less(pc.abs(wide), pa.scalar(Decimal(2 ** (target.bits - 1)), wide.type)))


def _to_integer(text: str, source: Column, target: Column) -> str:
    number = _parse(text)
    if source.kind is Kind.FLOAT and source.bits == 64:
        # Above 2**53, a float's shortest text ends in zeros that its value does not have.
        number = Decimal(float(number))
    if number.is_nan():
        raise CastError("not_finite", "An integer column cannot hold NaN.")
    if not -(2 ** (target.bits - 1)) <= number < 2 ** (target.bits - 1):
        raise _overflow(f"a {target.bits}-bit integer")
    if number != int(number):
        raise CastError("lost_digits", "The number has a fraction, and the column holds whole numbers.")
    return str(int(number))


def decimal_digits(column: Column) -> tuple[int, int]:
    """Return how many digits a decimal column holds before and after the point."""
    if column.precision is None:
        return MAX_WHOLE_DIGITS, MAX_SCALE if column.scale is None else column.scale
    return column.precision - (column.scale or 0), column.scale or 0


def measure_decimals(values: pa.StringArray) -> tuple[int, int]:
    """Return the most digits that any canonical decimal has before its point, and after it."""
    lengths, points = pc.binary_length(values), pc.find_substring(values, ".")
    ends = pc.if_else(pc.less(points, 0), lengths, points)
    whole = pc.max(pc.subtract(ends, pc.starts_with(values, "-").cast(pa.int32()))).as_py() or 0
    return whole, (pc.max(pc.subtract(lengths, ends)).as_py() or 1) - 1


def are_finite(decimals: pa.StringArray) -> bool:
    return not (find_characters(decimals, "NI") and pc.match_substring_regex(decimals, "[NI]").true_count)


def _accept_decimals(values: pa.StringArray, target: Column) -> pa.BooleanArray:
    whole, scale = (min(digits, 40) for digits in decimal_digits(target))
    if whole < 0 or scale < 0:
        return matches(values, "0")
    before = rf"(?:0|[1-9]\d{{0,{whole - 1}}})" if whole else "0"
    return matches(values, "-?" + before + (rf"(?:\.\d{{1,{scale}}})?" if scale else ""))


def _normalize_decimals(values: pa.StringArray, target: Column) -> pa.StringArray:
    scale = decimal_digits(target)[1]
    if 0 <= scale <= 40:
        kept = rf"\d+\.\d{{{scale}}}" if scale else r"\d+"
        values = pc.replace_substring_regex(values, rf"^(-?{kept}){'' if scale else '[.]'}0+$", r"\1")
    return keep(values, _accept_decimals(values, target))


def _to_decimal(text: str, source: Column, target: Column) -> str:
    number = _parse(text)
    if not number.is_finite():
        if target.system == POSTGRESQL and (number.is_nan() or target.precision is None):
            return str(number)
        raise CastError("not_finite", "The column cannot hold NaN or infinity.")
    whole, scale = decimal_digits(target)
    if abs(number.adjusted()) > MAX_EXPONENT + len(text):
        raise _overflow("a decimal")
    if number and number.adjusted() >= whole:
        raise _overflow(f"a column with {max(whole, 0)} digits before the point")
    before, _, after = format(number, "f").partition(".")
    if (before.lstrip("-") + after)[max(len(before.lstrip("-")) + scale, 0) :].strip("0"):
        raise CastError(
            "lost_digits", f"The number has more than the column's {scale} digits after the point."
        )
    after = after[: max(scale, 0)]
    return f"{before}.{after}" if after else before


def format_floats(floats: pa.Array) -> pa.StringArray:
    texts = floats.cast(pa.string())
    texts = patch(texts, pc.is_inf(floats), lambda odd: pc.replace_substring(odd, "inf", "Infinity"))
    return patch(texts, pc.is_nan(floats), lambda odd: pa.repeat("NaN", len(odd)))


def format_booleans(values: pa.StringArray) -> pa.StringArray:
    return pc.if_else(pc.equal(values, "t"), "true", "false")


def _float_type(column: Column) -> pa.DataType:
    return pa.float32() if column.bits == 32 else pa.float64()


def _is_short(values: pa.StringArray, target: Column) -> pa.BooleanArray:
    return pc.less_equal(pc.binary_length(values), SAFE_FLOAT_DIGITS.get(target.bits, 15))


def _accept_floats(values: pa.StringArray, target: Column) -> pa.BooleanArray:
    plain = matches(values, r"-?(?:0|[1-9]\d{0,9})(?:\.\d{0,5}[1-9])?")
    return pc.and_(plain, _is_short(values, target))


def _normalize_floats(values: pa.StringArray, target: Column) -> pa.StringArray:
    numbers = keep_matching(values, r"-?\d+(?:\.\d+)?(?:e[+-]\d{1,3})?")
    formatted = format_floats(numbers.cast(_float_type(target)))
    safe = pc.and_not(_is_short(numbers, target), pc.match_substring(numbers, "e"))
    # A large whole number may be the shortest text of a float without being its value.
    same = pc.and_not(pc.equal(formatted, numbers), matches(numbers, r"-?\d+"))
    return keep(formatted, pc.or_(safe, same))


def _to_float(text: str, source: Column, target: Column) -> str:
    number = _parse(text)
    if number.is_nan() and target.system == "sqlite":
        raise CastError("not_finite", NAN_IN_SQLITE)
    if not number.is_finite():
        return str(number)
    held = pa.array([str(number)]).cast(_float_type(target))
    nearest: float = held[0].as_py()
    if math.isinf(nearest):
        raise _overflow(f"a {target.bits}-bit float")
    shortest: str = format_floats(held)[0].as_py()
    # Programs print a float to 17 digits or more. Nothing is lost if printing it so gives the same digits.
    reprinted = f"{nearest:.{len(number.as_tuple().digits) - 1}e}"
    if number == Decimal(reprinted) or (source.kind is not Kind.INTEGER and number == Decimal(shortest)):
        return shortest
    raise CastError("lost_digits", f"The number has more digits than a {target.bits}-bit float keeps.")


def _normalize_booleans(values: pa.StringArray, target: Column) -> pa.StringArray:
    return map_distinct(values, lambda text: _BOOLEANS.get(text.strip().lower()))


def _to_boolean(text: str, source: Column, target: Column) -> str:
    if found := re.fullmatch(r"([01])\.0+", text.strip()):
        return "t" if found[1] == "1" else "f"
    raise CastError("invalid_boolean", "The value is not true or false, yes or no, or 1 or 0.")


RULES = {
    Kind.INTEGER: Rule(_accept_integers, _to_integer, _normalize_integers),
    Kind.DECIMAL: Rule(_accept_decimals, _to_decimal, _normalize_decimals),
    Kind.FLOAT: Rule(_accept_floats, _to_float, _normalize_floats),
    Kind.BOOLEAN: Rule(
        lambda values, _: pc.is_in(values, pa.array(["t", "f"])), _to_boolean, _normalize_booleans
    ),
}
