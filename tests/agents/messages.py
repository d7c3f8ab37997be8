"""Messages made from a type's JSON schema, so that a new method or field is tested without a new test."""

import re
from uuid import UUID

from pydantic import TypeAdapter

TEXTS = ("warehouse", "0" * 64, "0" * 32, "towpath_" + "0" * 20)
FORMATS = {"uuid": str(UUID(int=1)), "date-time": "2024-01-01T00:00:00Z"}
# None of these may cause an internal error, whether its field takes it or not.
ODD = {
    "string": ["a\0b", "x" * 5000],
    "integer": [-1, 2**31, 2**70],
    "number": [float("nan"), 1e300],
    "any": ["a\0b", float("inf"), {"\0": [2**70]}],
    "date-time": ["0001-01-01T00:00:00+14:00", "2024-01-01T00:00:00"],
}
MAX_BUILT = 20_000  # Longer lists would only slow the test.


class Messages:
    def __init__(self, kind):
        self.schema = TypeAdapter(kind).json_schema()
        self.valid = self._make(self.schema)

    def vary(self):
        """Yield where a message differs from the valid one, the message, and whether it must be refused."""
        yield from self._vary(self.schema, "")

    def _resolve(self, schema):
        if "$ref" in schema:
            return self.schema["$defs"][schema["$ref"].rpartition("/")[2]]
        return schema

    def _make(self, schema):
        schema = self._resolve(schema)
        if choices := schema.get("anyOf"):
            return self._make(choices[0])
        if choices := schema.get("enum"):
            return choices[0]
        match schema.get("type"):
            case "object":
                return {name: self._make(schema["properties"][name]) for name in schema.get("required", ())}
            case "array":
                return [self._make(one) for one in schema.get("prefixItems", [schema.get("items", {})])]
            case "string":
                fitting = (one for one in TEXTS if re.search(schema.get("pattern", ""), one))
                return FORMATS.get(schema.get("format")) or next(fitting)
        return {"integer": 0, "number": 0.5, "boolean": True}.get(schema.get("type"))

    def _vary(self, schema, place):
        schema = self._resolve(schema)
        if choices := schema.get("anyOf"):
            for choice in choices:
                yield from ((at, value, False) for at, value, _ in self._vary(choice, place))
            return
        kind, valid = schema.get("type", "any"), self._make(schema)
        yield from ((place, value, False) for value in ODD.get(schema.get("format", kind), ()))
        if kind not in ("any", "null"):
            yield place, ([[]] if kind != "array" else "text"), True
        if "maxLength" in schema:
            yield place, "x" * (schema["maxLength"] + 1), True
        if "maximum" in schema:
            yield place, schema["maximum"] + 1, True
        if schema.get("maxItems", MAX_BUILT) < MAX_BUILT:
            yield place, valid[:1] * (schema["maxItems"] + 1), True
        for name, one in schema.get("properties", {}).items():
            for at, value, is_wrong in self._vary(one, f"{place}.{name}"):
                yield at, {**valid, name: value}, is_wrong
        if kind == "array":
            for index, one in enumerate(schema.get("prefixItems", [schema.get("items", {})])):
                for at, value, is_wrong in self._vary(one, f"{place}.{index}"):
                    yield at, [*valid[:index], value, *valid[index + 1 :]], is_wrong
