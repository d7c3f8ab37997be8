"""Formats values so that a source's text and the target's text are equal where the stored values would be.

A cast accepts 1.5 for a column that prints 1.50. Where such a change cannot be predicted, `RoundTrip` asks
the target.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Column, Kind
from apps.engine.compare.hashes import Hashes, hash_integers, hash_keys, hash_values
from apps.engine.load.plan import Plan
from apps.engine.values.arrays import patch
from apps.engine.values.numbers import format_floats
from apps.engine.values.texts import is_jsonb

Normalizer = Callable[[pa.StringArray], pa.StringArray]


class RowFormat:
    """Normalizes and hashes the rows of one side. Their columns are in the plan's order."""

    def __init__(self, plan: Plan, *, is_target: bool) -> None:
        self.names = plan.names
        self.normalizers = [
            _choose_normalizer(source, target, is_target=is_target)
            for source, target in zip(plan.sources, plan.targets, strict=True)
        ]
        # All rows have the scope's values. Left out of the key, they let an integer key be hashed faster.
        own = [place for place, name in enumerate(self.names) if name not in plan.scope] or [0]
        self.compared = [place for place in own if self.names[place] not in plan.stamps] or own
        if plan.key:
            key = [place for place, name in enumerate(self.names) if name in plan.key]
            self.key = [place for place in key if place in self.compared] or key
        else:
            # A row is known by its values. The target has none yet in a new column.
            self.key = [at for at in self.compared if self.names[at] not in plan.new] or self.compared
        first = plan.targets[self.key[0]]
        # SQLite lets an integer column hold anything.
        self.has_integer_key = len(self.key) == 1 and first.kind is Kind.INTEGER and first.system != "sqlite"

    def normalize(self, columns: Sequence[pa.StringArray]) -> pa.RecordBatch:
        pairs = zip(self.normalizers, columns[: len(self.names)], strict=True)
        return pa.record_batch([change(values) if change else values for change, values in pairs], self.names)

    def hash(self, rows: pa.RecordBatch, positions: Hashes | None = None) -> Hashes:
        """Return the records of rows that are normalized."""
        key = [rows.column(place) for place in self.key]
        halves = hash_integers(key[0]) if self.has_integer_key else hash_keys(key)
        values = halves[0] if self.key == self.compared else hash_values(rows.select(self.compared).columns)
        return np.column_stack([*halves, values, np.zeros_like(values) if positions is None else positions])


def is_predictable(source: Column, target: Column) -> bool:
    """Return whether a value that is cast and normalized is sure to read back as the same text."""
    # ClickHouse has no temporary table to ask, and a load into it checks each value itself.
    if _is_same_type(source, target) or target.system == "clickhouse":
        return True
    native = target.native_type.lower()
    match target.kind:
        case Kind.FLOAT:
            return target.system in ("postgresql", "duckdb")  # the others may drop the sign of -0, or round
        case Kind.DECIMAL:
            return not _keeps_scale(target)
        case Kind.TEXT:
            return not native.startswith(("enum", "set"))
        case Kind.BINARY:
            return target.system != "mysql" or native.endswith("blob") or native.startswith("varbinary")
        case Kind.JSON:
            return not is_jsonb(target) and (target.system in ("postgresql", "duckdb") or "text" in native)
        case Kind.OTHER:
            return False
        case _:
            return True


def _is_same_type(source: Column, target: Column) -> bool:
    same = (source.system, source.native_type) == (target.system, target.native_type)
    return same and source.kind is target.kind and target.system != "sqlite"


def _keeps_scale(column: Column) -> bool:
    """Return whether a decimal column tells 1.0 from 1.00."""
    return column.system == "postgresql" and column.precision is None


def _choose_normalizer(source: Column, target: Column, *, is_target: bool) -> Normalizer | None:
    if _is_same_type(source, target):
        return None
    if target.kind is Kind.DECIMAL and not _keeps_scale(target):
        return _trim_decimals
    # Of the targets, only PostgreSQL returns floats that the server has formatted.
    if target.kind is Kind.FLOAT and (not is_target or target.system == "postgresql"):
        return partial(_reformat_floats, bits=target.bits)
    if target.system != "sqlite" and target.native_type.startswith(("char(", "character(")):
        return partial(pc.ascii_rtrim, characters=" ")
    if target.system == "clickhouse" and target.native_type.startswith(("Array(", "Map(", "Tuple(")):
        return _strip_json_spaces
    return None


def _trim_decimals(values: pa.StringArray) -> pa.StringArray:
    trimmed = pc.ascii_rtrim(pc.ascii_rtrim(values, "0"), ".")
    values = pc.if_else(pc.match_substring(values, "."), trimmed, values)
    return patch(values, pc.equal(values, "-0"), lambda zeros: pa.repeat("0", len(zeros)))


def _reformat_floats(values: pa.StringArray, bits: int) -> pa.StringArray:
    return format_floats(values.cast(pa.float32() if bits == 32 else pa.float64()))


def _strip_json_spaces(values: pa.StringArray) -> pa.StringArray:
    return pc.replace_substring_regex(values, r'("(?:[^"\\]|\\.)*")|\s+', r"\1")
