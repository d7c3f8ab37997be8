"""Converts lists, maps and structs to and from JSON, with each element exact or its row rejected."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Column, Kind
from apps.engine.values.arrays import join, keep, matches, patch
from apps.engine.values.casts import cast
from apps.engine.values.json_text import quote_all
from apps.engine.values.numbers import format_booleans
from apps.engine.values.rules import Problem

Convert = Callable[[pa.Array, Column], pa.Array]
Check = Callable[[pa.StringArray, Column], dict[int, Problem]]
_quote = json.JSONEncoder(ensure_ascii=False).encode
_NUMBER = r"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?"


@dataclass(frozen=True)
class Nested:
    """A list has one part. A map has two, its key and its value. A tuple is a struct without names."""

    form: Literal["list", "map", "struct", "tuple"]
    parts: Sequence["Nested | Column"]
    names: Sequence[str] = ()
    size: int | None = None  # of a list that has a fixed one
    nullable: bool = True

    def list_leaves(self) -> Iterator[Column]:
        for part in self.parts:
            yield from part.list_leaves() if isinstance(part, Nested) else [part]


def to_json(values: pa.Array, shape: Nested | Column, to_text: Convert) -> pa.StringArray:
    """Format nested values as JSON. A map must be a list of pairs, and `to_text` formats an element."""
    if isinstance(shape, Column):
        return format_scalars(to_text(values, shape), shape.kind)

    def convert(items: pa.Array, part: Nested | Column) -> pa.StringArray:
        return to_json(items, part, to_text).fill_null("null")

    if shape.form in ("struct", "tuple"):
        inner = list(map(convert, values.flatten(), shape.parts))
        if shape.form == "struct":
            inner = [join(f"{_quote(name)}: ", texts) for name, texts in zip(shape.names, inner, strict=True)]
        body = keep(pc.binary_join_element_wise(*inner, ", "), values.is_valid())
    else:
        if shape.form == "list":
            items = convert(values.flatten(), shape.parts[0])
        else:
            keys, held = map(convert, values.flatten().flatten(), shape.parts)
            items = join(patch(keys, pc.invert(pc.starts_with(keys, '"')), quote_all), ": ", held)
        offsets = pa.array(accumulate(values.value_lengths().fill_null(0).to_pylist(), initial=0), pa.int32())
        body = keep(pc.binary_join(pa.ListArray.from_arrays(offsets, items), ", "), values.is_valid())
    return join("[", body, "]") if shape.form in ("list", "tuple") else join("{", body, "}")


def format_scalars(texts: pa.StringArray, kind: Kind) -> pa.StringArray:
    """Format the canonical text of values as JSON."""
    if kind is Kind.BOOLEAN:
        return format_booleans(texts)
    if kind in (Kind.INTEGER, Kind.DECIMAL, Kind.FLOAT):
        # JSON has no number for NaN or infinity.
        return patch(texts, pc.invert(matches(texts, _NUMBER)), quote_all)
    return texts if kind is Kind.JSON else quote_all(texts)


class _Number(str):
    """A JSON number as it was written."""


class _Object(tuple[tuple[str, Any], ...]):
    """A JSON object's pairs, in order and with any repeated key."""


DECODER = json.JSONDecoder(
    parse_int=_Number, parse_float=_Number, parse_constant=str, object_pairs_hook=_Object
)
_NOT_JSON = object()


def _parse(text: str | None) -> Any:
    try:
        return None if text is None else DECODER.decode(text)
    except (ValueError, RecursionError):
        return _NOT_JSON


def dump(item: Any) -> str:
    if isinstance(item, _Object):
        return "{" + ", ".join(f"{_quote(key)}: {dump(value)}" for key, value in item) + "}"
    if isinstance(item, list):
        return "[" + ", ".join(map(dump, item)) + "]"
    return str(item) if isinstance(item, _Number) else _quote(item)


def from_json(values: pa.StringArray, shape: Nested, to_wire: Convert) -> pa.Array:
    """Build nested values from JSON that `find_misfits` passed. `to_wire` converts the elements' text."""
    return _Builder(to_wire, lambda texts, column: {}).build_all(values, shape)


def find_misfits(values: pa.StringArray, shape: Nested, check: Check) -> dict[int, Problem]:
    """Find the values that do not fit a shape. `check` finds cast elements that the system would change."""
    builder = _Builder(None, check)
    builder.build_all(values, shape)
    return {row: problem for row, problem in builder.problems.items() if values[row].is_valid}


class _Builder:
    """Builds one level at a time, so that all elements of a type are cast together."""

    def __init__(self, to_wire: Convert | None, check: Check) -> None:
        """Without `to_wire`, the builder only looks for problems."""
        self.to_wire, self.check = to_wire, check
        self.problems: dict[int, Problem] = {}

    def build_all(self, values: pa.StringArray, shape: Nested) -> pa.Array:
        return self._build([*map(_parse, values.to_pylist())], range(len(values)), shape)

    def _build(self, items: list[Any], rows: Sequence[int | None], shape: Nested | Column) -> pa.Array:
        """Build one level. `rows` has each item's row, or None for a placeholder under a NULL."""
        if isinstance(shape, Column):
            return self._build_leaves(items, rows, shape)
        opened = [self._open(item, row, shape) for item, row in zip(items, rows, strict=True)]
        missing = pa.array([one is None for one in opened], pa.bool_())
        if shape.form in ("struct", "tuple"):
            rows = [None if one is None else row for one, row in zip(opened, rows, strict=True)]
            fields = [
                self._build([None if one is None else one[place] for one in opened], rows, part)
                for place, part in enumerate(shape.parts)
            ]
            names = shape.names or [str(place + 1) for place in range(len(fields))]
            return pa.StructArray.from_arrays(fields, list(names), mask=missing)
        offsets = pa.array(accumulate((len(one or ()) for one in opened), initial=0), pa.int32())
        inner = [item for one in opened for item in one or ()]
        rows = [row for one, row in zip(opened, rows, strict=True) for _ in one or ()]
        if shape.form == "list":
            return pa.ListArray.from_arrays(offsets, self._build(inner, rows, shape.parts[0]), mask=missing)
        keys, held = (self._build([pair[n] for pair in inner], rows, shape.parts[n]) for n in (0, 1))
        if self.to_wire:
            return pa.MapArray.from_arrays(offsets, keys, held, mask=missing)
        listed = pa.ListArray.from_arrays(offsets, keys).to_pylist()
        for start, own in zip(offsets.to_pylist(), listed, strict=False):
            if None in own or len(set(map(repr, own))) < len(own):
                self._refuse(rows[start], "A key of the map is missing or repeated.")
        return pa.nulls(len(items))

    def _open(self, item: Any, row: int | None, shape: Nested) -> Sequence[Any] | None:
        """Return an item's elements, its fields in the shape's order, or its pairs."""
        if item is None:
            if not shape.nullable:
                self._refuse(row, f"The value holds a null where the column needs a {shape.form}.")
            return None
        is_list = isinstance(item, list)
        match shape.form:
            case "list" | "tuple":
                size = shape.size if shape.form == "list" else len(shape.parts)
                if is_list and size in (None, len(item)):
                    return list(item)
                wanted = "a JSON array" + (f" of {size} elements" if size else "")
            case "map":
                pairs = is_list and all(isinstance(one, list) and len(one) == 2 for one in item)
                if pairs or isinstance(item, _Object):
                    return list(item)
                wanted = "a JSON object"
            case "struct":
                fields = dict(item) if isinstance(item, _Object) else None
                if fields is not None and len(fields) == len(item) and fields.keys() <= set(shape.names):
                    return [fields.get(name) for name in shape.names]
                wanted = f"a JSON object with no other keys than {', '.join(shape.names)}"
        self._refuse(row, f"The column needs {wanted}, which the value or a part of it is not.")
        return None

    def _build_leaves(self, items: list[Any], rows: Sequence[int | None], column: Column) -> pa.Array:
        texts = []
        for item, row in zip(items, rows, strict=True):
            if column.kind is not Kind.JSON and isinstance(item, list | _Object):
                self._refuse(row, "The value is nested more deeply than the column's type.")
            is_plain = item is None or (isinstance(item, str) and column.kind is not Kind.JSON)
            texts.append(item if is_plain else dump(item))
        try:
            given = pa.array(texts, pa.string())
        except UnicodeError:
            for place, text in enumerate(texts):
                if text and text != text.encode(errors="replace").decode():
                    texts[place] = None
                    self._refuse(rows[place], "The JSON holds half a character.")
            given = pa.array(texts, pa.string())
        result = cast(given, Column(""), column)
        for place, problem in (result.problems | self.check(result.values, column)).items():
            self._refuse(rows[place], f"An element does not fit. {problem.reason}", problem.code)
        return self.to_wire(result.values, column) if self.to_wire else result.values

    def _refuse(self, row: int | None, reason: str, code: str = "wrong_shape") -> None:
        if row is not None:
            self.problems.setdefault(row, Problem(code, reason))
