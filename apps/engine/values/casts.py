"""Casts a column of values to a target column. Each value is kept exactly, or reported as a problem.

A source of kind TEXT or OTHER may hold anything. Any other is trusted to be canonical.
"""

from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Column, Kind
from apps.engine.values import numbers, texts, times
from apps.engine.values.arrays import map_distinct, patch, positions
from apps.engine.values.rules import POSTGRESQL, CastError, Problem

__all__ = ["Cast", "Fit", "Problem", "cast"]

RULES = numbers.RULES | times.RULES | texts.RULES
NOT_NULL = Problem("not_null", "The value is missing, and the column does not allow NULL.")


@dataclass(frozen=True)
class Cast:
    values: pa.StringArray  # canonical for the target, and null where there is a problem
    problems: dict[int, Problem]  # by row index


# A final check of values that are already cast. It may reformat them.
Fit = Callable[[pa.StringArray], Cast]


def cast(values: pa.StringArray, source: Column, target: Column) -> Cast:
    problems = {}
    if values.null_count and not target.nullable:
        problems = dict.fromkeys(positions(values.is_null()), NOT_NULL)
    if values.null_count == len(values) or _always_fits(source, target):
        return Cast(values, problems)
    if source.kind is Kind.BOOLEAN:
        words = ("1", "0") if target.kind in numbers.RULES else ("true", "false")
        values = pc.if_else(pc.equal(values, "t"), *words)

    rule = RULES[target.kind]
    errors: dict[str, Problem] = {}

    def convert(text: str) -> str | None:
        try:
            return rule.convert(text, source, target)
        except CastError as error:
            errors[text] = error.problem
            return None

    def convert_rest(rest: pa.StringArray) -> pa.StringArray:
        normalized = rule.normalize(rest, target) if rule.normalize else pa.nulls(len(rest), pa.string())
        if not normalized.null_count:
            return normalized
        left = normalized.is_null()
        return pc.replace_with_mask(normalized, left, map_distinct(rest.filter(left), convert))

    result = patch(values, pc.and_not_kleene(values.is_valid(), rule.accept(values, target)), convert_rest)
    if errors:
        failed = pc.and_(values.is_valid(), result.is_null())
        for index, text in zip(positions(failed), values.filter(failed).to_pylist(), strict=True):
            problems[index] = errors[text]
    return Cast(result, problems)


def _within(size: int | None, room: int | None) -> bool:
    return room is None or (size is not None and size <= room)


def _always_fits(source: Column, target: Column) -> bool:
    if source.kind is not target.kind:
        return False
    # Only PostgreSQL has infinite dates, BC dates and decimals that are NaN.
    ordinary = source.system != POSTGRESQL or target.system == POSTGRESQL
    match target.kind:
        case Kind.TEXT | Kind.OTHER:
            no_nul = source.system == POSTGRESQL or target.system != POSTGRESQL
            # SQLite lets a value be longer than its column says.
            return no_nul and _within(None if source.system == "sqlite" else source.length, target.length)
        case Kind.INTEGER:
            return source.bits <= target.bits
        case Kind.FLOAT:
            return source.bits <= target.bits and (target.system != "sqlite" or source.system == "sqlite")
        case Kind.DECIMAL:
            rooms = zip(numbers.decimal_digits(source), numbers.decimal_digits(target), strict=True)
            return ordinary and all(size <= room for size, room in rooms)
        case Kind.DATE:
            return ordinary
        case Kind.TIME | Kind.TIMESTAMP | Kind.TIMESTAMPTZ:
            return ordinary and times.second_digits(source) <= times.second_digits(target)
        case Kind.BINARY:
            return _within(source.length, target.length)
        case Kind.JSON:
            return texts.is_jsonb(source) or not texts.is_jsonb(target)
        case _:
            return True
