"""Checks values of the types that have no kind, which the server would silently round or cut."""

import re
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Column, Kind
from apps.engine.connectors.postgresql import catalog, extensions, json_arrays, literals, types
from apps.engine.values.arrays import keep, matches, positions
from apps.engine.values.casts import Cast, Fit, Problem, cast
from apps.engine.values.numbers import NUMBER

if TYPE_CHECKING:
    from apps.engine.connectors.postgresql.database import PostgreSQL

FIGURES = ("point", "line", "lseg", "box", "path", "polygon", "circle")
NAME_BYTES = {"name": catalog.MAX_NAME_BYTES, '"char"': 1}
# The server itself refuses what does not fit these.
SAFE_KINDS = (Kind.INTEGER, Kind.BOOLEAN, Kind.BINARY, Kind.UUID)
# For each field at which an interval can stop, from the largest, the names of its units.
INTERVAL_FIELDS = {
    "year": "y|yrs?|years?|decades?|century|centuries",
    "month": "mons?|months?",
    "day": "d|days?|w|weeks?",
    "hour": "h|hrs?|hours?",
    "minute": "m|mins?|minutes?",
}
ANY_TEXT = Column("")


def plan_fit(database: "PostgreSQL", source: Column, target: Column) -> Fit | None:
    if target.kind is not Kind.OTHER:
        return None
    element = types.strip_sizes(target.native_type).removesuffix("[]")
    is_same = (source.system, source.native_type) == (target.system, target.native_type)
    # Any other name may mean something else in the source's database.
    if is_same and (element in types.KINDS or element in ("interval", '"char"')):
        return None
    if is_same and catalog.describe_type(database, element)[0] == "extension":
        return None
    fit = _plan(database, target.native_type)
    if target.element and not (source.element and source.kind is Kind.OTHER):
        return partial(_fit_both, json_arrays.plan_fit(database, target.native_type), fit)
    return fit


def _fit_both(first: Fit, second: Fit | None, values: pa.StringArray) -> Cast:
    result = first(values)
    final = second(result.values) if second else result
    return Cast(final.values, final.problems | result.problems)


def _plan(database: "PostgreSQL", native: str) -> Fit | None:
    column, bare = types.read_type("", native), types.strip_sizes(native)
    if column.kind is not Kind.OTHER:
        is_unbounded = column.kind in (Kind.TEXT, Kind.DECIMAL) and not (column.length or column.precision)
        return None if is_unbounded or column.kind in SAFE_KINDS else partial(_fit_plain, column)
    if bare.removesuffix("[]") in FIGURES:
        return partial(literals.fit_inside, literals.FIGURE, [_plan(database, "double precision")])
    if native.endswith("[]"):
        return _nest(literals.ARRAY, [_plan(database, native.removesuffix("[]"))])
    if bare == "money":
        [(example, scale)] = database.query("SELECT 1::money::text, scale(1::money::numeric)")
        mark = re.search(r"1(\D)0", example)
        return partial(_fit_money, mark[1] if mark else ".", scale)
    if bare in NAME_BYTES:
        return partial(_fit_name, NAME_BYTES[bare])
    if re.fullmatch(r"time with time zone|interval(?: \w+(?: to \w+)?)?", bare):
        return partial(_fit_span, native)
    family, parts = catalog.describe_type(database, native)
    if family == "extension":
        return partial(extensions.fit, database.side_session, native)
    fits = [_plan(database, part) for part in parts.values()]
    if family in ("composite", "range"):
        return _nest(literals.COMPOSITE if family == "composite" else literals.RANGE, fits)
    return next(iter(fits), None)


def _nest(syntax: literals.Syntax, fits: list[Fit | None]) -> Fit | None:
    return partial(literals.fit_inside, syntax, fits) if any(fits) else None


def _fit_plain(column: Column, values: pa.StringArray) -> Cast:
    if column.kind not in (Kind.DATE, Kind.TIMESTAMP, Kind.TIMESTAMPTZ):
        return cast(values, ANY_TEXT, column)
    # A cast knows only the years 1 to 9999, so the others are checked as if they were an ordinary one.
    far = matches(values, r"\d{5,}-\d\d-\d\d.*|\d{4}-\d\d-\d\d.* BC")
    near = pc.replace_substring_regex(values, r"^\d+(-.*?)(?: BC)?$", r"2000\1")
    result = cast(pc.if_else(far, near, values), ANY_TEXT, column)
    return replace(result, values=pc.if_else(far, values, result.values))


def _refuse(values: pa.StringArray, bad: pa.BooleanArray, problem: Problem) -> Cast:
    return Cast(values, dict.fromkeys(positions(bad.fill_null(False)), problem))


def _fit_name(room: int, values: pa.StringArray) -> Cast:
    problem = Problem("too_long", f"The text is longer than the column's {room} bytes.")
    return _refuse(values, pc.greater(pc.binary_length(values), room), problem)


def _fit_money(mark: str, scale: int, values: pa.StringArray) -> Cast:
    """Check amounts. The server drops grouping marks wherever they are, so 1,50 could become 150."""
    digits = rf"(?:\d+|\d{{1,3}}(?:[^\d{mark}]\d{{2,3}})*[^\d{mark}]\d{{3}})(?:[{mark}]\d+)?"
    amounts = pc.extract_regex(values, rf"^[^\d.,]*(?P<amount>{digits})[^\d.,]*$").flatten()[0]
    amounts = pc.replace_substring(pc.replace_substring_regex(amounts, rf"[^\d{mark}]", ""), mark, ".")
    # An amount that is written as this server writes them is only checked. A plain number is given its mark.
    amounts = keep(amounts, pc.invert(matches(values, rf"\s*{NUMBER}\s*")))
    room = Column("", Kind.DECIMAL, precision=19, scale=scale)
    result = cast(pc.coalesce(amounts, values), ANY_TEXT, room)
    formatted = pc.if_else(amounts.is_valid(), values, pc.replace_substring(result.values, ".", mark))
    return replace(result, values=formatted)


def _fit_span(native: str, values: pa.StringArray) -> Cast:
    problem = Problem("lost_digits", f"The value is finer than the type {native} keeps.")
    if (last := native.split()[-1]) in INTERVAL_FIELDS:
        return _refuse(values, pc.invert(matches(values, _build_interval_pattern(last))), problem)
    digits = int(size[0]) if (size := re.search(r"\d+", native)) else 6
    finer = [
        rf"\.\d{{{digits}}}\d*[1-9]",
        r"[\d.]e[-+]?\d",
        _build_finer_pattern(digits - 3) + r"\s*(?:ms|millis)",
        _build_finer_pattern(digits - 6) + r"\s*(?:us|micros)",
        r"\.\d*[1-9]\d*\s*(?:y|dec|cent|mille)",  # rounded to whole months
    ]
    return _refuse(values, pc.match_substring_regex(values, "|".join(finer), ignore_case=True), problem)


def _build_finer_pattern(digits: int) -> str:
    """Return a pattern for the end of a number that needs more than so many digits after the point."""
    fraction = rf"\.\d{{{max(digits, 0)}}}\d*[1-9]\d*"
    return fraction if digits >= 0 else rf"(?:{fraction}|[1-9]\d{{0,{-digits - 1}}}(?:\.0*)?)"


def _build_interval_pattern(last: str) -> str:
    """Return a pattern for the intervals that have nothing below a field."""
    kept = list(INTERVAL_FIELDS)[: list(INTERVAL_FIELDS).index(last) + 1]
    year, month, day, hour, minute = (r"[-+]?\d+" if field in kept else "0+" for field in INTERVAL_FIELDS)
    units = "|".join(INTERVAL_FIELDS[field] for field in kept)
    clock = rf"[-+]?{hour}:{minute}(?::0+(?:\.0*)?)?"
    words = rf"(?:[\s@]*(?:{year}\s*(?:{units})|0+\s*[a-z]+|{clock}|{year}-{month}|ago)(?:\s+|$))+"
    iso = rf"P(?:{year}Y)?(?:{month}M)?(?:{day}[WD])*(?:T(?:{hour}H)?(?:{minute}M)?(?:0+S)?)?"
    return rf"(?i:{words}|{iso}|{year}|-?infinity)"
