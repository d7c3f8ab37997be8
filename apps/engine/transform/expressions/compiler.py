"""Compiles an expression to SQL, with an explicit cast wherever DuckDB's own would be inexact."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import date, datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from apps.engine.transform.expressions import parser
from apps.engine.transform.expressions.exact import (
    DOUBLE,
    INTEGERS,
    MAX_DIGITS,
    TEXT,
    TIME_TYPES,
    ZONED,
    Value,
    convert,
    divide,
    fail_unless,
    widen,
)
from apps.engine.transform.expressions.parser import Node

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

NULL = Value("NULL", "NULL", 0)
# DuckDB's memory limit does not cover text that a function makes, so its growth is bounded beforehand.
COLUMN_SIZE, MAX_SIZE = 50, 5_000
MAX_SQL_CHARACTERS = 200_000
QUOTIENT_SCALE = 12
INFIX = {*parser.COMPARISONS.values(), "AND", "OR", "+", "-", "*", "/", "//", "%", "||", "->>"}
CHOOSING = ("case", "coalesce", "nullif", "greatest", "least")


class Compiler:
    """Compiles expressions. One that does not suit its columns raises ValueError or DuckDB's error."""

    def __init__(self, connection: "DuckDBPyConnection", parameters: Mapping[str, Any]) -> None:
        self.connection = connection
        self.parameters = parameters
        self.variables: dict[tuple[str, str], str] = {}

    def compile(self, node: Node, column: Callable[[str], Value]) -> Value:
        """Compile an expression. `column` returns a column of the view `batch`, by name."""
        value = self._compile(node, column)
        if value.constant is None and value.size > MAX_SIZE:
            raise ValueError(f"It could make text over {MAX_SIZE // COLUMN_SIZE} times as long as a column")
        if len(value.sql) > MAX_SQL_CHARACTERS:
            raise ValueError("It nests too many casts and divisions")
        return value

    def _compile(self, node: Node, column: Callable[[str], Value]) -> Value:
        match node:
            case Node("column"):
                return column(node.detail)
            case Node("constant"):
                return self._bind(node.detail)
            case Node("parameter"):
                if node.detail not in self.parameters:
                    raise ValueError(f"The workflow has no parameter `{node.detail}`")
                return self._bind(self.parameters[node.detail])
            case Node("round", (Node("/", operands), *digits)):
                left, right = self._unify([self.compile(child, column) for child in operands], widened=False)
                scale = self.compile(digits[0], column).constant if len(digits) == 1 else 0
                if left.is_exact and right.is_exact and type(scale) is int and 0 <= scale < MAX_DIGITS:
                    return divide(left, right, scale, rounded=True)
        values = [self.compile(child, column) for child in node.children]
        if node.action == "cast":
            return convert(values[0], node.detail)
        if node.action == "try_cast":
            return Value(f"TRY({convert(values[0], node.detail).sql})", node.detail, values[0].size)
        return self._call(node.action, values)

    def _bind(self, value: object) -> Value:
        if value is None:
            return NULL
        if isinstance(value, float | Decimal) or (isinstance(value, int) and abs(value) >= 2**63):
            number = Decimal(str(value))
            text = format(number, "f")
            if not number.is_finite() or len(text.lstrip("-0").replace(".", "")) > MAX_DIGITS:
                raise ValueError(f"A number must be finite, with at most {MAX_DIGITS} digits")
            name = f"DECIMAL({MAX_DIGITS},{len(text.partition('.')[2])})"
        elif isinstance(value, bool):
            text, name = str(value), "BOOLEAN"
        elif isinstance(value, int):
            text, name = str(value), "INTEGER" if abs(value) < 2**31 else "BIGINT"
        elif isinstance(value, datetime):
            text, name = str(value), ZONED if value.tzinfo else "TIMESTAMP"
        elif isinstance(value, list | dict):
            raise ValueError("A parameter in an expression must be a single value")
        else:
            text, name = str(value), "DATE" if isinstance(value, date) else TEXT
        if (variable := self.variables.get((text, name))) is None:
            variable = self.variables[text, name] = f"v{len(self.variables)}"
            self.connection.execute(f"SET VARIABLE {variable} = CAST(?::VARCHAR AS {name})", [text])
        return Value(f"getvariable('{variable}')", name, len(text), value)

    def _to_number(self, value: Value) -> Value:
        if value.type != TEXT:
            return value
        if isinstance(value.constant, str) and re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", value.constant):
            return self._bind(Decimal(value.constant))
        raise ValueError("It uses text as a number. Give the column a type with `cast`")

    def _dates_to_text(self, values: Sequence[Value]) -> list[Value]:
        """Turn date parameters into text, for use with text that need not be a date in every row."""
        return [self._bind(str(one.constant)) if isinstance(one.constant, date) else one for one in values]

    def _unify(self, values: Sequence[Value], *, widened: bool = True) -> list[Value]:
        """Convert values to a common type. Unless `widened`, decimals keep their own scales."""
        if any(value.type == TEXT and value.constant is None for value in values):
            values = self._dates_to_text(values)
        types = {value.type for value in values}
        if common_type := next(
            (name for name in (*reversed(TIME_TYPES), "TIME", "BOOLEAN") if name in types), None
        ):
            if common_type == "DATE" and any(value.type == TEXT and value.size > 10 for value in values):
                common_type = "TIMESTAMP"
            return [convert(value, common_type) if value.type == TEXT else value for value in values]
        if DOUBLE not in types and not any(value.is_exact for value in values):
            return list(values)
        values = [self._to_number(value) for value in values]
        if DOUBLE in types:
            if any(value.is_decimal and value.constant is None for value in values):
                raise ValueError("It mixes a decimal with a float, which would round. Cast one to the other")
            return [convert(value, DOUBLE) if value.is_exact else value for value in values]
        if not any(value.is_decimal for value in values):
            return list(values)
        scale = max(value.scale for value in values)
        return [widen(v, scale if widened else v.scale) if v.is_exact else v for v in values]

    def _prepare(self, action: str, values: list[Value]) -> list[Value]:
        if action == "case":
            results = [*range(1, len(values), 2), len(values) - 1]
            unified = dict(zip(results, self._unify([values[place] for place in results]), strict=True))
            return [unified.get(place, value) for place, value in enumerate(values)]
        if action in ("+", "-") and any(value.type in (*TIME_TYPES, "TIME", "INTERVAL") for value in values):
            return [
                Value(f"CAST({v.sql} AS INTEGER)", "INTEGER") if v.type in INTEGERS else v for v in values
            ]
        if action in ("+", "-", "*", "/", "//", "%"):
            values = self._unify(
                [self._to_number(value) for value in values], widened=action not in ("*", "/")
            )
            return [
                convert(value, "BIGINT") if value.type == "INTEGER" and action == "*" else value
                for value in values
            ]
        if action in ("floor", "ceil", "ceiling"):
            return [widen(value, 0) if value.type in INTEGERS else value for value in values]
        if action in parser.UNIFYING:
            return self._unify(values)
        if action in parser.JOINING or action in parser.TEXT_FUNCTIONS:
            values = self._dates_to_text(values)
        if action in parser.JOINING:
            return [convert(value, TEXT) for value in values]
        if action in parser.TEXT_FUNCTIONS:
            return [convert(values[0], TEXT), *values[1:]]
        if action in parser.FLOAT_FUNCTIONS:
            return [convert(value, DOUBLE) for value in values]
        return values

    def _call(self, action: str, values: list[Value]) -> Value:
        values = self._prepare(action, values)
        if action == "/" and all(value.is_exact for value in values):
            return divide(values[0], values[1], max(QUOTIENT_SCALE, values[0].scale), rounded=False)
        if action in parser.LIKE:
            return self._like(action, *values)
        if action in ("lpad", "rpad") and len(values) == 3:
            # Padding would also cut a longer text short.
            fits = fail_unless(f"length({values[0].sql}) <= {values[1].sql}", values[0].sql)
            values[0] = replace(values[0], sql=fits)
        sql = _render(action, [value.sql for value in values])
        if action in ("/", "//", "%"):
            sql = fail_unless(f"{values[1].sql} <> 0", sql)
        name = str(self.connection.sql(f"SELECT {sql} FROM batch").types[0])
        if name == DOUBLE:
            if not any(value.type == DOUBLE for value in values):
                raise ValueError(f"`{action}` would round these numbers through a float")
            finite = " AND ".join(f"isfinite({value.sql})" for value in values if value.type == DOUBLE)
            sql = fail_unless(f"isfinite({sql}) OR NOT ({finite})", sql)
        return Value(sql, name, _estimate_size(action, values) if name == TEXT else 40)

    def _like(self, action: str, text: Value, pattern: Value) -> Value:
        """Compile LIKE as a regular expression, which takes linear time however many % there are."""
        if not isinstance(pattern.constant, str):
            raise ValueError("The pattern of LIKE must be a text in quotes or a parameter")
        parts = ({"%": ".*", "_": "."}.get(mark, f"\\x{{{ord(mark):x}}}") for mark in pattern.constant)
        regex = self._bind(("(?si)" if action.endswith("*") else "(?s)") + "".join(parts))
        return Value(
            f"({'NOT ' * action.startswith('!')}regexp_full_match({text.sql}, {regex.sql}))", "BOOLEAN"
        )


def _render(action: str, parts: Sequence[str]) -> str:
    first, *rest = parts
    if action == "case":
        checks = (f"WHEN {when} THEN {then}" for when, then in zip(parts[:-1:2], parts[1::2], strict=True))
        return f"(CASE {' '.join(checks)} ELSE {parts[-1]} END)"
    if action in ("IN", "NOT IN"):
        return f"({first} {action} ({', '.join(rest)}))"
    if action == "BETWEEN":
        return f"({first} BETWEEN {rest[0]} AND {rest[1]})"
    if action in ("IS NULL", "IS NOT NULL"):
        return f"({first} {action})"
    if action == "NOT" or action in INFIX:
        return f"({f' {action} '.join(parts)})" if rest else f"({action} {first})"
    return f"coalesce({', '.join(parts)})" if action == "coalesce" else f'"{action}"({", ".join(parts)})'


def _estimate_size(action: str, values: Sequence[Value]) -> int:
    sizes = [value.size for value in values]
    if action in parser.JOINING:
        return sum(sizes) + (sizes[0] * len(sizes) if action == "concat_ws" else 0)
    if action in ("replace", "regexp_replace", "lpad", "rpad", "strftime"):
        setting = values[2 if action.endswith("replace") else 1].constant
        if setting is None:
            raise ValueError(
                f"The replacement, length or format of `{action}` must be a value or a parameter"
            )
        if isinstance(setting, int):
            return max(setting, 0)
        if action == "strftime":
            return 10 * sizes[1]
        return (sizes[0] + 1) * max(sizes[2] + (action == "regexp_replace"), 1)
    return max(sizes) if action in CHOOSING else max(sizes[0], 64)
