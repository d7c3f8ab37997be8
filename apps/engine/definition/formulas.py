"""The small language of conditions and placeholders. It looks like Python, and sees only plain values."""

import ast
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from pathlib import PurePosixPath
from typing import Any

from apps.engine.errors import StepError

MAX_LENGTH = 1_000
MAX_DEPTH = 30
MAX_RANGE = 1_000_000
CONSTANTS = {"true": True, "false": False, "null": None}
NUMBER = re.compile(r"-?[0-9]{1,60}(\.[0-9]{1,60})?")


class DateText(str):
    """A date or a timestamp. It is text in formulas and in JSON, and is bound in SQL as what it is."""

    __slots__ = ()

    def parse(self) -> date:
        return datetime.fromisoformat(self) if " " in self else date.fromisoformat(self)


def _to_number(value: Any) -> int | Decimal:
    if isinstance(value, int | Decimal) and -(10**60) < value < 10**60:
        return value
    if not NUMBER.fullmatch(text := str(value).strip()):
        raise TypeError
    return Decimal(text) if "." in text else int(text)


def _to_day(value: Any) -> date:
    return date.fromisoformat(value[:10])


def _count(*bounds: int) -> range:
    if len(numbers := range(*bounds)) > MAX_RANGE:
        raise OverflowError
    return numbers


def _format_date(day: str, pattern: str) -> str:
    # Not strftime alone, where a width such as %999999999Y makes a huge text.
    return re.sub("%[YymdjbBaAV]", lambda code: _to_day(day).strftime(code[0]), pattern)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "len": len,
    "lower": str.lower,
    "upper": str.upper,
    "number": _to_number,
    "range": _count,
    "add_days": lambda day, days: DateText(_to_day(day) + timedelta(days=days)),
    "format_date": _format_date,
    "weekday": lambda day: _to_day(day).isoweekday(),
    "basename": lambda path: PurePosixPath(path).name,
    "stem": lambda path: PurePosixPath(path).stem,
}
ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda left, right: Decimal(left) / right,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
COMPARISONS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
ALLOWED = (
    *(ast.Constant, ast.Name, ast.Attribute, ast.Subscript, ast.List, ast.Call, ast.IfExp, ast.Load),
    *(ast.BoolOp, ast.And, ast.Or, ast.UnaryOp, ast.Not, ast.USub, ast.BinOp, ast.Compare, ast.In, ast.NotIn),
    *ARITHMETIC,
    *COMPARISONS,
)


@lru_cache(maxsize=1024)
def parse(formula: str) -> ast.expr:
    """Parse a formula, or raise ValueError with a message for its author."""
    if len(formula) > MAX_LENGTH:
        raise ValueError(f"A formula may have {MAX_LENGTH:,} characters at most.")
    try:
        tree = ast.parse(" ".join(formula.strip().splitlines()), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ValueError(
            f"`{formula}` cannot be read. Compare with ==, and join with and, or and not."
        ) from None
    _check(tree, formula, 0)
    return tree


def _check(node: ast.AST, formula: str, depth: int) -> None:
    is_odd_constant = isinstance(node, ast.Constant) and not isinstance(node.value, str | int | float | None)
    if not isinstance(node, ALLOWED) or is_odd_constant or depth > MAX_DEPTH:
        raise ValueError(f"`{formula}` does more than a formula can. Use values, comparisons and arithmetic.")
    if isinstance(node, ast.Call) and not (isinstance(node.func, ast.Name) and node.func.id in FUNCTIONS):
        raise ValueError(f"`{formula}` calls an unknown function. There are: {', '.join(FUNCTIONS)}.")
    for child in ast.iter_child_nodes(node):
        _check(child, formula, depth + 1)


def find_references(formula: str) -> Iterator[tuple[str, str | None]]:
    """Yield each variable that a formula reads, with the key taken from it where that is a literal."""
    pending: list[ast.AST] = [parse(formula)]
    while pending:
        match node := pending.pop():
            case ast.Attribute(ast.Name(name), str(key)) | ast.Subscript(
                ast.Name(name), ast.Constant(str(key))
            ):
                yield name, key
            case ast.Name(name) if name not in CONSTANTS:
                yield name, None
            case ast.Call(args=arguments):
                pending += arguments
            case _:
                pending += ast.iter_child_nodes(node)


def evaluate(formula: str, variables: Mapping[str, Any]) -> Any:
    """Return a formula's value as JSON data. No message quotes a value, since one may come from a row."""
    try:
        return _make_plain(_evaluate(parse(formula), variables))
    except _Missing as missing:
        cause = f"{missing} has no value"
    except ZeroDivisionError:
        cause = "it divides by zero"
    except ArithmeticError:
        cause = "a result is too large"
    except (TypeError, ValueError):
        cause = "a value is not of the kind that it needs"
    raise StepError("bad_formula", f"`{formula.strip()}` cannot be worked out: {cause}.")


class _Missing(Exception):
    pass


def _make_plain(value: Any) -> Any:
    if isinstance(value, range):
        return list(value)
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral_value() else f"{value:f}"
    if isinstance(value, Mapping) and not isinstance(value, dict):
        raise TypeError
    return value


def _evaluate(node: ast.expr, variables: Mapping[str, Any]) -> Any:
    def value(part: ast.expr) -> Any:
        return _evaluate(part, variables)

    match node:
        case ast.Constant(constant):
            return _to_number(f"{Decimal(repr(constant)):f}") if isinstance(constant, float) else constant
        case ast.Name(name):
            return CONSTANTS[name] if name in CONSTANTS else _look_up(variables, name, node)
        case ast.Attribute(holder, key):
            return _look_up(value(holder), key, node)
        case ast.Subscript(holder, index):
            return _look_up(value(holder), value(index), node)
        case ast.List(items):
            values = [value(item) for item in items]
            if any(isinstance(one, list | range | Mapping) for one in values):
                raise TypeError
            return [_make_plain(one) for one in values]
        case ast.Call(ast.Name(name), arguments):
            return FUNCTIONS[name](*map(value, arguments))
        case ast.IfExp(test, chosen, other):
            return value(chosen if value(test) else other)
        case ast.BoolOp(joint, parts):
            for part in parts:
                if bool(result := value(part)) == isinstance(joint, ast.Or):
                    break
            return result
        case ast.UnaryOp(sign, operand):
            return not value(operand) if isinstance(sign, ast.Not) else -_to_number(value(operand))
        case ast.BinOp(left, sign, right):
            return _to_number(ARITHMETIC[type(sign)](_to_number(value(left)), _to_number(value(right))))
    assert isinstance(node, ast.Compare)
    operands = [value(part) for part in (node.left, *node.comparators)]
    return all(map(_compare, node.ops, operands, operands[1:]))


def _look_up(holder: Any, key: Any, node: ast.expr) -> Any:
    # Only keys and indexes are followed, never Python's attributes.
    try:
        if isinstance(holder, Mapping | list):
            return holder[key]
    except LookupError:
        pass
    raise _Missing(ast.unparse(node))


def _compare(sign: ast.cmpop, left: Any, right: Any) -> bool:
    if isinstance(sign, ast.In | ast.NotIn):
        if isinstance(right, range):
            found = isinstance(left, int) and left in right
        else:
            found = (
                any(_compare(ast.Eq(), left, one) for one in right)
                if isinstance(right, list)
                else left in right
            )
        return found == isinstance(sign, ast.In)
    # Decimals travel as text, so text that meets a number is read as one.
    numeric = [
        isinstance(one, int | float | Decimal) or NUMBER.fullmatch(str(one)[:130]) for one in (left, right)
    ]
    ordered = not isinstance(sign, ast.Eq | ast.NotEq)
    if all(numeric) and (ordered or not isinstance(left, str) or not isinstance(right, str)):
        left, right = _to_number(left), _to_number(right)
    return COMPARISONS[type(sign)](left, right)
