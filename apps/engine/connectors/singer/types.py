"""Chooses a column's type from a field's JSON Schema."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from apps.engine.columns import Column, Kind

SYSTEM = "singer"
DECIMAL_DIGITS = 38  # what every target can hold
MAX_STATED_SCALE = 18
MAX_REFERENCES = 1_000
MAX_ALTERNATIVES = 100
FORMATS = {
    "date-time": Kind.TIMESTAMPTZ,
    "date": Kind.DATE,
    "time": Kind.TIME,
    "singer.decimal": Kind.DECIMAL,
    "x-singer.decimal": Kind.DECIMAL,
}
TYPES = {"string": Kind.TEXT, "integer": Kind.INTEGER, "number": Kind.DECIMAL, "boolean": Kind.BOOLEAN}

Fields = dict[str, list[dict[str, Any]]]  # each field, with all the forms that its values may take


@dataclass(frozen=True)
class FieldType:
    column: Column
    # What a new column becomes if the values need it, where the schema allows more than `column` holds.
    wider: Column | None = None


def add_fields(fields: Fields, schema: Mapping[str, Any], root: Mapping[str, Any]) -> None:
    properties = schema.get("properties")
    for name, own in properties.items() if isinstance(properties, dict) else ():
        known = fields.setdefault(name, [])
        for alternative in _list_alternatives(own, root):
            # Past the limit, the field may be anything.
            if (alternative := alternative if len(known) < MAX_ALTERNATIVES else {}) not in known:
                known.append(alternative)


def _list_alternatives(schema: Any, root: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield a schema with one `type` for each form that a value may take. An empty one allows anything."""
    waiting = [schema]
    for _ in range(MAX_REFERENCES):  # References can form a cycle.
        if not waiting:
            return
        if not isinstance(one := waiting.pop(), dict):
            yield {}
        elif isinstance(one.get("$ref"), str):
            waiting.append(_follow(one["$ref"], root))
        elif isinstance(choices := one.get("anyOf") or one.get("oneOf") or one.get("allOf"), list):
            shared = {key: one[key] for key in ("type", "format", "multipleOf", "properties") if key in one}
            waiting += [shared | choice if isinstance(choice, dict) else choice for choice in choices]
        elif types := one.get("type"):
            listed = types if isinstance(types, list) else [types]
            yield from (one | {"type": str(name)} for name in listed if name not in ("null", None))
        else:
            yield {}
    yield {}


def _follow(reference: str, root: Any) -> Any:
    if not reference.startswith("#/"):
        return None
    for step in reference.split("/")[1:]:
        root = root.get(step) if isinstance(root, dict) else None
    return root


def choose_type(name: str, alternatives: Sequence[Mapping[str, Any]]) -> FieldType:
    kinds = set(map(_find_kind, alternatives))
    described = " or ".join(
        sorted({str(one.get("format") or one.get("type", "any")) for one in alternatives})
    )
    text = Column(name, system=SYSTEM, native_type=described or "null")
    if Kind.JSON in kinds:
        return FieldType(replace(text, kind=Kind.JSON))
    if kinds == {Kind.INTEGER}:
        wide = replace(text, kind=Kind.DECIMAL, precision=DECIMAL_DIGITS, scale=0)
        # A bound of 2**63 is how a float, or an exclusive bound, states a 64-bit integer.
        is_wide = any(bound > 2**63 for bound in _list_bounds(alternatives))
        return FieldType(wide) if is_wide else FieldType(replace(text, kind=Kind.INTEGER), wide)
    if kinds and kinds <= {Kind.INTEGER, Kind.DECIMAL}:
        return _choose_decimal(replace(text, kind=Kind.DECIMAL), alternatives)
    if Kind.TIMESTAMPTZ in kinds:
        kinds.discard(Kind.DATE)
    # Many taps allow any string beside a date-time. A time may have a zone, which no column keeps.
    if len(dated := kinds - {Kind.TEXT}) == 1 and dated <= {Kind.TIMESTAMPTZ, Kind.DATE, Kind.TIME}:
        is_loose = Kind.TEXT in kinds or Kind.TIME in kinds
        return FieldType(replace(text, kind=dated.pop()), text if is_loose else None)
    return FieldType(replace(text, kind=Kind.BOOLEAN) if kinds == {Kind.BOOLEAN} else text)


def _find_kind(schema: Mapping[str, Any]) -> Kind:
    if schema.get("type") == "string":
        return FORMATS.get(str(schema.get("format")), Kind.TEXT)
    return TYPES.get(schema.get("type", ""), Kind.JSON)


def _choose_decimal(unsized: Column, alternatives: Sequence[Mapping[str, Any]]) -> FieldType:
    scales = list(map(_find_scale, alternatives))
    scale = max(one or 0 for one in scales)
    is_large = any(bound > 10 ** (DECIMAL_DIGITS - scale) for bound in _list_bounds(alternatives))
    if None in scales or is_large:
        return FieldType(unsized, replace(unsized, kind=Kind.FLOAT))
    return FieldType(replace(unsized, precision=DECIMAL_DIGITS, scale=scale))


def _find_scale(schema: Mapping[str, Any]) -> int | None:
    scale = 0 if schema["type"] == "integer" else schema.get("scale")
    if step := _read_number(schema.get("multipleOf")):
        scale = max(-int(step.normalize().as_tuple().exponent), 0)
    return scale if type(scale) is int and 0 <= scale <= MAX_STATED_SCALE else None


def _list_bounds(alternatives: Sequence[Mapping[str, Any]]) -> Iterator[Decimal]:
    for one in alternatives:
        for key in ("maximum", "minimum", "exclusiveMaximum", "exclusiveMinimum"):
            if bound := _read_number(one.get(key)):
                yield bound.copy_abs()


def _read_number(value: Any) -> Decimal | None:
    if type(value) not in (int, float):
        return None
    # A float's shortest text is what the tap wrote, but 2.0**63 would print as a little more than it is.
    number = Decimal(value) if abs(value) >= 2**53 else Decimal(str(value))
    return number if number.is_finite() else None
