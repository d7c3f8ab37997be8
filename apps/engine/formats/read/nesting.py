"""Finds the objects and arrays in some JSON values, by the names that `flatten` and `children` take."""

from typing import Any

from apps.engine.definition.children import EACH
from apps.engine.definition.files import MAX_FLATTENED_DEPTH
from apps.engine.values.json_text import JsonObject

MAX_OBJECTS = 50
MAX_ARRAYS = 20
MAX_KEYS = 50
MAX_ELEMENTS = 100


class Nesting:
    def __init__(self) -> None:
        self.objects: dict[str, dict[str, None]] = {}  # the keys of each object that is in no array
        self.arrays: dict[str, list[Any]] = {}  # the first elements of each

    def add(self, value: Any, keys: tuple[str, ...]) -> None:
        name = ".".join(keys)
        if len(keys) > MAX_FLATTENED_DEPTH or not isinstance(value, list):
            return
        if not isinstance(value, JsonObject):
            if name in self.arrays or len(self.arrays) < MAX_ARRAYS:
                elements = self.arrays.setdefault(name, [])
                elements += (taken := value[: MAX_ELEMENTS - len(elements)])
                for element in taken:
                    self.add(element, (*keys, EACH))
            return
        if EACH not in keys and (name in self.objects or len(self.objects) < MAX_OBJECTS):
            known = self.objects.setdefault(name, {})
            known.update((key, None) for key, _ in value if len(known) < MAX_KEYS)
        self.add_members(value, keys)

    def add_members(self, members: list[tuple[str, Any]], keys: tuple[str, ...] = ()) -> None:
        for key, value in members:
            if "." not in key and "[]" not in key and key.strip() not in ("", EACH):  # or no name leads to it
                self.add(value, (*keys, key))
