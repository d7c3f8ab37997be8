"""Makes a record of each element of the arrays that a load's rows hold."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from apps.engine.columns import Kind, fold_name
from apps.engine.definition.children import EACH, VALUE, ChildSpec
from apps.engine.definition.files import KeyPath
from apps.engine.formats.read.jsonlines import decode, is_too_deep
from apps.engine.formats.read.records import Record, fold_key, free_names
from apps.engine.formats.read.source import JsonObject
from apps.engine.load.parent_rows import ParentRows, list_keys

Positions = tuple[int, ...]


class Elements:
    def __init__(self, parents: ParentRows, child: ChildSpec, added: list[str]) -> None:
        """`added` names the columns for the parent's key, and then those for the positions."""
        self.parents, self.added = parents, added
        self._taken = set(map(fold_name, added))
        self._column, self._keys = parents.locate(child.keys) or ("", ())
        self._signs = list(filter(None, map(parents.locate, child.signs_of_more)))
        # What the passes so far have met.
        self.has_any = False
        self.partial: set[tuple[str, int]] = set()  # the records that say that their array has more
        self._has_key = bool(self._column) and set(self._keys) <= {EACH}
        self._lacks_key = not self._column and bool(parents.count)

    @property
    def is_absent(self) -> bool:
        """Whether the array's key was looked for, and no record has it, even with null or an empty array."""
        return self._lacks_key and not self._has_key

    def read(self, file: str) -> Iterator[Record]:
        if not self._column or file not in self.parents.files:
            return
        reader, names = self.parents.reader, [*{self._column, *(name for name, _ in self._signs)}]
        for batch in self.parents.read(file):
            reader.job.monitor.check()
            rows = batch.source_rows.select(names).to_pylist()
            for key, line, texts in zip(list_keys(batch.data), batch.lines.to_pylist(), rows, strict=True):
                row = {name: _parse(text, reader.given[name].kind) for name, text in texts.items() if text}
                if any(_is_set(row.get(name), keys) for name, keys in self._signs):
                    self.partial.add((file, line))
                for positions, element in (found := self._find(row.get(self._column), self._keys, ())):
                    self.has_any = True
                    size = len(texts[self._column]) // len(found)
                    yield line, size, self._make_record((*key, *positions), element)

    def _find(self, value: Any, keys: KeyPath, at: Positions) -> list[tuple[Positions, Any]]:
        if not keys:
            return [((*at, place), item) for place, item in enumerate(_as_array(value), 1)]
        if keys[0] == EACH:
            items = enumerate(_as_array(value), 1)
            return [one for place, item in items for one in self._find(item, keys[1:], (*at, place))]
        if value is None:
            return []
        members = value if type(value) is JsonObject else ()
        inner = [item for key, item in members if fold_key(key) == keys[0]]
        if not inner:
            self._lacks_key = True
            return []
        self._has_key |= set(keys[1:]) <= {EACH}
        # The arrays of a key that comes twice are joined, so that neither is lost.
        joined = inner[0] if len(inner) == 1 else [item for one in inner for item in _as_array(one)]
        return self._find(joined, keys[1:], at)

    def _make_record(self, values: tuple[Any, ...], element: Any) -> JsonObject:
        record = JsonObject(zip(self.added, values, strict=True))
        if type(element) is JsonObject:
            record += free_names(element, self._taken)
        elif element is not None:
            record.append((VALUE, element))
        return record


def _is_set(value: Any, keys: KeyPath) -> bool:
    if not keys:
        return bool(value) and value != "false"
    if keys[0] == EACH:
        return any(_is_set(item, keys[1:]) for item in _as_array(value))
    members = value if type(value) is JsonObject else ()
    return any(_is_set(item, keys[1:]) for key, item in members if fold_key(key) == keys[0])


def _parse(text: str, kind: Kind) -> Any:
    """Parse a column's value. A format other than JSON has no type for it, and may hold it as text."""
    if kind is Kind.BOOLEAN:
        return text == "t"
    if (kind is Kind.JSON or text.lstrip()[:1] in ("[", "{")) and not is_too_deep(text):
        with suppress(ValueError, ArithmeticError):
            return decode(text)
    return text


def _as_array(value: Any) -> list[Any]:
    """Services that began with XML or PHP send one element without its array, and nothing in several ways."""
    if type(value) is list:
        return value
    return [] if value is None or value is False or value in ("", []) else [value]
