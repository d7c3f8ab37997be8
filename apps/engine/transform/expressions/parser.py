"""Parses an expression into a tree of allowed operations. A user's text is never executed."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from apps.engine.columns import Kind
from apps.engine.connectors.postgresql.dialect import POSTGRESQL
from apps.engine.connectors.sql.statements import bind
from apps.engine.errors import StepError

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

MAX_CHARACTERS = 10_000
MAX_DEPTH = 40
SETTINGS: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "threads": 1,
    "memory_limit": "256MB",
    "temp_directory": "",
}
LIKE = {"~~", "!~~", "~~*", "!~~*"}
# Their first argument is text.
TEXT_FUNCTIONS = LIKE | {
    *("lower", "upper", "trim", "ltrim", "rtrim", "length", "left", "right", "substring", "substr"),
    *("replace", "split_part", "strpos", "position", "contains", "starts_with", "ends_with", "lpad", "rpad"),
    *("strip_accents", "md5", "sha256", "regexp_matches", "regexp_full_match", "regexp_extract"),
    *("regexp_replace", "strptime", "json_extract_string", "->>"),
}
JOINING = {"||", "concat", "concat_ws"}
NUMBER_FUNCTIONS = {"*", "/", "//", "%", "abs", "round", "trunc", "floor", "ceil", "ceiling", "sign"}
FLOAT_FUNCTIONS = {"sqrt", "power", "ln", "log10", "exp"}
COMPARISONS = {
    "COMPARE_EQUAL": "=",
    "COMPARE_NOTEQUAL": "<>",
    "COMPARE_LESSTHAN": "<",
    "COMPARE_GREATERTHAN": ">",
    "COMPARE_LESSTHANOREQUALTO": "<=",
    "COMPARE_GREATERTHANOREQUALTO": ">=",
    "COMPARE_DISTINCT_FROM": "IS DISTINCT FROM",
    "COMPARE_NOT_DISTINCT_FROM": "IS NOT DISTINCT FROM",
}
OPERATORS = {
    "CONJUNCTION_AND": "AND",
    "CONJUNCTION_OR": "OR",
    "OPERATOR_NOT": "NOT",
    "OPERATOR_IS_NULL": "IS NULL",
    "OPERATOR_IS_NOT_NULL": "IS NOT NULL",
    "OPERATOR_COALESCE": "coalesce",
    "COMPARE_IN": "IN",
    "COMPARE_NOT_IN": "NOT IN",
}
# Their arguments must be of one type.
UNIFYING = {*COMPARISONS.values(), "IN", "NOT IN", "BETWEEN", "coalesce", "nullif", "greatest", "least"}
FUNCTIONS = {
    *TEXT_FUNCTIONS | JOINING | NUMBER_FUNCTIONS | FLOAT_FUNCTIONS,
    *("+", "-", "nullif", "greatest", "least", "year", "month", "day", "hour", "minute", "date_part"),
    *("date_trunc", "date_diff", "make_date", "last_day", "strftime", "timezone"),
    *("to_years", "to_months", "to_weeks", "to_days", "to_hours", "to_minutes", "to_seconds"),
}
TYPES = {
    **dict.fromkeys(("SMALLINT", "INT", "INTEGER", "BIGINT"), "BIGINT"),
    **dict.fromkeys(("FLOAT", "DOUBLE"), "DOUBLE"),
    **{name: name for name in ("VARCHAR", "BOOLEAN", "DATE", "TIME", "TIMESTAMP", "INTERVAL")},
    **dict.fromkeys(("TIMESTAMPTZ", "TIMESTAMP WITH TIME ZONE"), "TIMESTAMP WITH TIME ZONE"),
    "TEXT": "VARCHAR",
    "BOOL": "BOOLEAN",
}


@dataclass(frozen=True)
class Node:
    action: str  # column, constant, parameter, cast, case, or an operator or function
    children: tuple["Node", ...] = ()
    detail: Any = None  # the name, value or type


class _AnyName:
    def __contains__(self, name: object) -> bool:
        return True


def open_duckdb() -> "DuckDBPyConnection":
    import duckdb

    return duckdb.connect(config=SETTINGS)


@cache
def _open_parser(process_id: int) -> tuple["DuckDBPyConnection", dict[str, Any]]:
    """Return a connection and the tree of a bare SELECT. Opening is slow, so each process does it once."""
    connection = open_duckdb()
    with connection.cursor() as cursor:
        return connection, _serialize(cursor, "SELECT 1")


@lru_cache(1024)
def parse(text: str) -> Node:
    """Parse an expression, or raise ValueError with what to fix."""
    if len(text) > MAX_CHARACTERS or "\0" in text:
        raise ValueError(f"An expression may have {MAX_CHARACTERS:,} characters, and no NUL.")
    try:
        sql = bind(text, POSTGRESQL, _AnyName(), lambda name: f"${name}")
    except StepError as error:
        raise ValueError(error.message) from None
    parser, bare = _open_parser(os.getpid())
    with parser.cursor() as connection:
        statement = _serialize(connection, f"SELECT {sql}")
        selected = statement.pop("select_list", [])
        if (
            len(selected) != 1
            or selected[0]["alias"]
            or any(statement.get(key) != bare[key] for key in _CLAUSES)
        ):
            raise ValueError("Write one expression, with no AS, FROM or other clause.")
        return _convert(selected[0], MAX_DEPTH)


_CLAUSES = (
    "type",
    "modifiers",
    "from_table",
    "where_clause",
    "group_sets",
    "aggregate_handling",
    "having",
    "qualify",
    "sample",
)


def _serialize(connection: "DuckDBPyConnection", sql: str) -> dict[str, Any]:
    [(serialized,)] = connection.execute("SELECT json_serialize_sql(?::VARCHAR)", [sql]).fetchall()
    try:
        tree = json.loads(serialized)
    except RecursionError:
        raise ValueError(f"An expression may be nested {MAX_DEPTH} deep.") from None
    if tree["error"]:
        raise ValueError(f"This is not a SQL expression: {tree['error_message']}.")
    return dict(tree["statements"][0]["node"]) if len(tree["statements"]) == 1 else {}


def _convert(tree: dict[str, Any], depth: int) -> Node:
    if not depth:
        raise ValueError(f"An expression may be nested {MAX_DEPTH} deep.")

    def make(action: str, *children: dict[str, Any], detail: Any = None) -> Node:
        return Node(action, tuple(_convert(child, depth - 1) for child in children), detail)

    match tree:
        case {"class": "COLUMN_REF", "column_names": [name]}:
            if name.lower() in ("current_date", "current_timestamp"):
                raise ValueError("An expression cannot read the clock. Use a parameter, or `stamps`.")
            return Node("column", detail=name)
        case {"class": "PARAMETER", "identifier": name} if not name.isdigit():
            return Node("parameter", detail=name)
        case {"class": "CONSTANT", "literal": {"kind": kind, "text": text}}:
            return Node("constant", detail=_read_literal(kind, text))
        case {"class": "CAST", "try_cast": lenient}:
            return make(
                "try_cast" if lenient else "cast", tree["child"], detail=_read_type(tree["type_expr"])
            )
        case {"class": "CASE", "case_checks": checks}:
            parts = [check[part] for check in checks for part in ("when_expr", "then_expr")]
            return make("case", *parts, tree["else_expr"])
        case {"class": "BETWEEN"}:
            return make("BETWEEN", tree["input"], tree["lower"], tree["upper"])
        case {"class": "COMPARISON", "type": name} if name in COMPARISONS:
            return make(COMPARISONS[name], tree["left"], tree["right"])
        case {"class": "OPERATOR" | "CONJUNCTION", "type": name} if name in OPERATORS:
            return make(OPERATORS[name], *tree["children"])
        case {"class": "FUNCTION", "function_name": name, "arguments": arguments}:
            children = [argument["expression"] for argument in arguments]
            if name.lower() not in FUNCTIONS or not children or tree["filter"] or tree["distinct"]:
                raise ValueError(f"`{name}` is not among the functions that an expression may use.")
            return make(name.lower(), *children)
    raise ValueError(
        "An expression may hold only columns, values, parameters, operators, CASE, CAST and functions."
    )


def _read_literal(kind: str, text: str) -> str | int | Decimal | bool | None:
    match kind:
        case "NULL_LITERAL":
            return None
        case "STRING":
            return text
        case "BOOLEAN":
            return text.lower() == "true"
        case "INTEGER" | "NUMERIC" if re.fullmatch(r"-?[\d_.]{1,40}([eE][+-]?\d\d?)?", text):
            return int(text) if kind == "INTEGER" else Decimal(text)
    raise ValueError("Write a value as text in quotes, a number of at most 38 digits, true, false or NULL.")


def _read_type(written: dict[str, Any]) -> str:
    name = written.get("type_name", "").upper()
    sizes = [child.get("literal", {}).get("text", "") for child in written.get("children", [])]
    if name in TYPES and not sizes:
        return TYPES[name]
    if name in ("DECIMAL", "NUMERIC") and len(sizes) in (1, 2) and all(map(str.isdecimal, sizes)):
        precision, scale, *_ = *map(int, sizes), 0
        if scale <= precision <= 38 and precision:
            return f"DECIMAL({precision},{scale})"
    raise ValueError(
        "Cast to text, integer, double, boolean, date, time, timestamp, timestamptz, "
        "or a decimal with up to 38 digits, such as decimal(12,2)."
    )


def list_uses(node: Node, kind: Kind | None = None) -> Iterator[tuple[str, Kind | None]]:
    """Yield each column that an expression reads, with the kind that its use implies, if any."""
    if node.action == "column":
        yield node.detail, kind
    constants = [child.detail for child in node.children if child.action == "constant"]
    with_number = node.action in UNIFYING and any(type(value) in (int, Decimal) for value in constants)
    with_word = node.action in UNIFYING and any(isinstance(v, str) and v[:1].isalpha() for v in constants)
    for place, child in enumerate(node.children):
        if node.action in NUMBER_FUNCTIONS or with_number:
            yield from list_uses(child, Kind.INTEGER if node.action == "//" else Kind.DECIMAL)
        elif node.action in JOINING or with_word or (node.action in TEXT_FUNCTIONS and not place):
            yield from list_uses(child, Kind.TEXT)
        else:
            yield from list_uses(child)
