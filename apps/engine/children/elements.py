"""Makes a record of each element of the arrays that a load's rows hold."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Batch, Kind, fold_name
from apps.engine.definition.children import EACH, VALUE, ChildSpec
from apps.engine.definition.files import KeyPath
from apps.engine.formats.read.json_records import Records, free_name
from apps.engine.load.parent_rows import ParentRows
from apps.engine.values.arrays import matches, patch
from apps.engine.values.json_items import Items, Type, merge, read_values, split_arrays, split_objects
from apps.engine.values.json_marks import Indexes, mark_too_deep
from apps.engine.values.json_text import find_invalid, is_python_json, quote_all
from apps.engine.values.numbers import format_booleans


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

    def read(self, file: str) -> Iterator[Records]:
        if not self._column or file not in self.parents.files:
            return
        reader, names = self.parents.reader, {self._column, *(name for name, _ in self._signs)}
        for batch in self.parents.read(file):
            reader.job.monitor.check()
            values = {name: _parse(batch.source_rows[name], reader.given[name].kind) for name in names}
            for name, keys in self._signs:
                lines = batch.lines.take(_find_set(values[name], keys))
                self.partial.update((file, line) for line in lines.to_pylist())
            elements, places = self._find(values[self._column], [np.arange(len(batch.lines))])
            if len(elements):
                self.has_any = True
                yield self._make_records(batch, elements, places)

    def _find(self, values: Items, places: list[Indexes]) -> tuple[Items, list[Indexes]]:
        """Return the elements. `places` has each owner's row, and then its position in each outer array."""
        for number, key in enumerate((*self._keys, EACH), 1):
            if key == EACH:
                # The arrays of a key that comes twice have one owner, so they are joined and neither is lost.
                items = _list_elements(values)
                owners, numbers = items.owners, np.arange(len(items))
                places = [*(one.take(owners) for one in places), numbers - owners.searchsorted(owners) + 1]
                values = replace(items, owners=numbers)
            else:
                inner = _look_up(values, key)
                self._lacks_key |= not np.isin(values.owners[~values.are(Type.NULL)], inner.owners).all()
                self._has_key |= bool(len(inner)) and set(self._keys[number:]) <= {EACH}
                values = inner
        return values, places

    def _make_records(self, batch: Batch, elements: Items, places: list[Indexes]) -> Records:
        rows, *positions = places
        keys = [(column.take(rows), Type.STRING) for column in batch.data.columns]
        numbers = [(pa.array(position).cast(pa.string()), Type.NUMBER) for position in positions]
        added = [Items.make(name, *one) for name, one in zip(self.added, [*keys, *numbers], strict=True)]
        members = _list_members(elements)
        members = replace(members, names=[free_name(name, self._taken) for name in members.names])
        others = replace(elements.pick(~elements.are(Type.OBJECT, Type.NULL)), names=[VALUE])
        return Records(batch.lines.take(rows).to_numpy(), merge(*added, members, others))


def _find_set(values: Items, keys: KeyPath) -> Indexes:
    """Return the owners in which something under the keys is true, or is not zero or empty."""
    for key in keys:
        values = _list_elements(values) if key == EACH else _look_up(values, key)
    is_unset = matches(values.quote(), r'null|false|"(?:false)?"|-?[0.]+(?:[eE].*)?|\[\s*\]|\{\s*\}')
    return values.pick(~is_unset.to_numpy(zero_copy_only=False)).owners


def _parse(texts: pa.StringArray, kind: Kind) -> Items:
    """Parse a column's values. A format other than JSON has no type for them, and may hold them as text."""
    is_filled = pc.not_equal(texts, "").fill_null(False)
    texts = texts.filter(is_filled)
    if kind is Kind.BOOLEAN:
        texts = format_booleans(texts)
    elif kind is not Kind.JSON:
        texts = patch(texts, pc.invert(pc.match_substring_regex(texts, r"^\s*[\[{]")), quote_all)
    is_invalid = np.zeros(len(texts), np.bool_)
    for index in find_invalid(texts.view(pa.binary()).to_pylist()):
        is_invalid[index] = not is_python_json(texts[index].as_py())
    texts = patch(texts, pa.array(is_invalid), quote_all)
    texts = patch(texts, pa.array(mark_too_deep(texts)), quote_all)
    return replace(read_values(texts), owners=np.flatnonzero(is_filled.to_numpy(zero_copy_only=False)))


def _list_members(values: Items) -> Items:
    objects = values.pick(values.are(Type.OBJECT))
    members = split_objects(objects.texts)
    return replace(members, owners=objects.owners.take(members.owners))


def _look_up(values: Items, key: str) -> Items:
    members = _list_members(values)
    found = members.pick(np.array([fold_name(name) == key for name in members.names], np.bool_)[members.keys])
    return replace(found, keys=np.zeros_like(found.keys), names=[key])


def _list_elements(values: Items) -> Items:
    """Services that began with XML or PHP send one element without its array, and nothing in several ways."""
    owners, values = values.owners, replace(values, owners=np.arange(len(values)))
    arrays, others = values.pick(values.are(Type.ARRAY)), values.pick(~values.are(Type.ARRAY))
    elements = split_arrays(arrays.texts)
    is_nothing = matches(others.quote(), r'null|false|""|\{\s*\}').to_numpy(zero_copy_only=False)
    found = merge(replace(elements, owners=arrays.owners.take(elements.owners)), others.pick(~is_nothing))
    return replace(found, owners=owners.take(found.owners), keys=np.zeros_like(found.keys), names=[""])
