"""Builds SQL that returns the exact answer or fails, where DuckDB's own would round."""

from dataclasses import dataclass

DOUBLE, TEXT, ZONED = "DOUBLE", "VARCHAR", "TIMESTAMP WITH TIME ZONE"
INTEGERS = ("TINYINT", "SMALLINT", "INTEGER", "BIGINT", "HUGEINT")
TIME_TYPES = ("DATE", "TIMESTAMP", ZONED)
MAX_DIGITS = 38


@dataclass(frozen=True)
class Value:
    sql: str
    type: str
    size: int = 40  # the most characters that it can have, if each text column has `COLUMN_SIZE`
    constant: object = None

    @property
    def is_decimal(self) -> bool:
        return self.type.startswith("DECIMAL")

    @property
    def is_exact(self) -> bool:
        return self.is_decimal or self.type in INTEGERS

    @property
    def scale(self) -> int:
        return int(self.type[:-1].partition(",")[2]) if self.is_decimal else 0


def fail_unless(condition: str, sql: str) -> str:
    """Fail the row where the condition is false. DuckDB's error() cannot be caught for one row."""
    return (
        f"(CASE WHEN CAST(CASE WHEN NOT ({condition}) THEN 'no' ELSE '1' END AS INTEGER) = 1 THEN {sql} END)"
    )


def _significant_digits(sql: str) -> str:
    return f"trim(regexp_replace(CAST({sql} AS VARCHAR), '[eE].*|[^0-9]', '', 'g'), '0')"


def widen(value: Value, scale: int) -> Value:
    wide = f"DECIMAL({MAX_DIGITS},{scale})"
    return Value(f"CAST({value.sql} AS {wide})", wide, constant=value.constant)


def convert(value: Value, wanted: str) -> Value:
    if value.type == wanted:
        return value
    result = Value(f"CAST({value.sql} AS {wanted})", wanted)
    if wanted == TEXT and value.scale:
        # How many zeros follow a decimal depends on the other rows of its batch.
        return Value(f"rtrim(rtrim({result.sql}, '0'), '.')", wanted)
    if (result.is_exact or wanted == DOUBLE) and value.type != "BOOLEAN":
        if value.is_exact and result.is_exact and value.scale <= result.scale:
            return result
        # Casting through text keeps a float's shortest form, and gives a decimal its nearest float.
        sql = f"CAST(CAST({value.sql} AS VARCHAR) AS {wanted})"
        return Value(
            fail_unless(f"{_significant_digits(value.sql)} = {_significant_digits(sql)}", sql), wanted
        )
    if value.type == TEXT and wanted in ("TIME", "TIMESTAMP", ZONED):
        sql = f"CAST(CAST({value.sql} AS TIMESTAMPTZ) AS {wanted})" if wanted == "TIMESTAMP" else result.sql
        return Value(fail_unless(rf"NOT regexp_matches({value.sql}, '\.\d{{6}}0*[1-9]')", sql), wanted)
    return result


def divide(left: Value, right: Value, scale: int, *, rounded: bool) -> Value:
    """Divide in whole numbers, since DuckDB divides decimals as floats. A half is rounded away from zero."""

    def unscale(value: Value, zeros: int) -> str:
        return f"CAST(replace(CAST({value.sql} AS VARCHAR), '.', '') || '{'0' * max(zeros, 0)}' AS HUGEINT)"

    shift = scale + right.scale - left.scale
    top, bottom = unscale(left, shift), unscale(right, -shift)
    if rounded:
        size = f"((2 * abs({top}) + abs({bottom})) // (2 * abs({bottom})))"
        whole = fail_unless(f"{right.sql} <> 0", f"sign({left.sql}) * sign({right.sql}) * {size}")
    else:
        whole = fail_unless(f"{right.sql} <> 0 AND {top} % {bottom} = 0", f"{top} // {bottom}")
    unit = f"CAST('1e-{scale}' AS DECIMAL({MAX_DIGITS},{scale}))"
    return Value(f"(CAST({whole} AS DECIMAL({MAX_DIGITS},0)) * {unit})", f"DECIMAL({MAX_DIGITS},{scale})")
