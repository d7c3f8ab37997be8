"""Turns the members of nested JSON objects into columns, such as customer__address__city."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from apps.engine.columns import fold_name
from apps.engine.definition.files import MAX_FLATTENED_DEPTH, SEPARATOR, FileOptions, KeyPath, split_keys
from apps.engine.errors import StepError
from apps.engine.formats.read.source import MAX_COLUMNS
from apps.engine.values.json_items import Items, Type, encode, merge, split_objects

MAX_PATHS = 10 * MAX_COLUMNS


class _Level(dict[str, tuple[str, "_Level | None"]]):
    """For each key of the objects at one path: its column, and the level below if that is flattened too."""

    def __init__(self, keys: KeyPath) -> None:
        self.path = keys


class Flattener:
    def __init__(self, options: FileOptions, file: str) -> None:
        self.file, self._whole = file, options.hints.whole
        self._opens_all = options.flatten is True
        listed = () if isinstance(options.flatten, bool) else map(split_keys, options.flatten)
        self._opened = {keys[:end] for keys in listed for end in range(1, len(keys) + 1)}
        self._top = _Level(())
        self._paths: dict[str, KeyPath] = {}  # by folded column name
        self.objects: set[str] = set()  # the folded names of the objects that were flattened

    def flatten(self, members: Items) -> Items:
        return self._open(members, [self._find(self._top, key) for key in members.names])

    def locate(self, keys: KeyPath, *, is_object: bool) -> tuple[str, bool]:
        """Return the column for a value under these keys, and whether its members take its place."""
        name, level = self._find(self._top, keys[0])
        for key in keys[1:]:
            assert level is not None
            name, level = self._find(level, key)
        if is_opened := is_object and level is not None:
            self.objects.add(fold_name(name))
        return name, is_opened

    def _open(self, members: Items, found: Sequence[tuple[str, _Level | None]]) -> Items:
        """`found` has the column and the level below for each of the members' names."""
        members = replace(members, names=[name for name, _ in found])
        levels = {key: level for key, (_, level) in enumerate(found) if level is not None}
        is_opened = members.are(Type.OBJECT) & np.isin(members.keys, list(levels))
        if not is_opened.any():
            return members
        numbered = replace(members, owners=np.arange(len(members)))
        objects = numbered.pick(is_opened)
        self.objects.update(fold_name(members.names[key]) for key in encode(objects.keys)[0])
        inner = split_objects(objects.texts)
        # Under two objects, one key makes two columns.
        width = len(inner.names)
        pairs, keys = encode(objects.keys.take(inner.owners).astype(np.int64) * width + inner.keys)
        below = [self._find(levels[pair // width], inner.names[pair % width]) for pair in pairs]
        inner = self._open(replace(inner, owners=objects.owners.take(inner.owners), keys=keys), below)
        flat = merge(numbered.pick(~is_opened), inner)
        return replace(flat, owners=members.owners.take(flat.owners))

    def _find(self, level: _Level, key: str) -> tuple[str, _Level | None]:
        return level.get(key) or self._learn(level, key)

    def _learn(self, level: _Level, key: str) -> tuple[str, _Level | None]:
        path = (*level.path, key.strip())
        name, folded = SEPARATOR.join(path), tuple(map(fold_name, path))
        other = self._paths.setdefault(fold_name(name), path)
        if tuple(map(fold_name, other)) != folded:
            raise StepError(
                "repeated_column",
                f"In {self.file}, both `{'.'.join(other)[:100]}` and `{'.'.join(path)[:100]}` would become "
                "the same column. Under `flatten`, list only the other objects.",
            )
        if len(self._paths) > MAX_PATHS:
            raise self.refuse_wide()
        is_opened = len(path) <= MAX_FLATTENED_DEPTH and (self._opens_all or folded in self._opened)
        level[key] = name, _Level(path) if is_opened and folded not in self._whole else None
        return level[key]

    def refuse_wide(self) -> StepError:
        return StepError(
            "too_many_columns",
            f"Flattened, {self.file} has more than the limit of {MAX_COLUMNS:,} columns. Under `flatten`, "
            "list only the objects that have the same keys in every record.",
        )
