"""Turns the members of nested JSON objects into columns, such as customer__address__city."""

from typing import Any

from apps.engine.columns import fold_name
from apps.engine.definition.files import MAX_FLATTENED_DEPTH, SEPARATOR, FileOptions, KeyPath, split_keys
from apps.engine.errors import StepError
from apps.engine.formats.read.source import MAX_COLUMNS, JsonObject

MAX_PATHS = 10 * MAX_COLUMNS


class _Level(dict[str, tuple[str, "_Level | None"]]):
    """For each key of the objects at one path: its column, and the level below if that is flattened too."""

    def __init__(self, keys: KeyPath) -> None:
        self.path = keys
        self.is_met = False


class Flattener:
    def __init__(self, options: FileOptions, file: str) -> None:
        self.file, self._whole = file, options.hints.whole
        self._opens_all = options.flatten is True
        listed = () if isinstance(options.flatten, bool) else map(split_keys, options.flatten)
        self._opened = {keys[:end] for keys in listed for end in range(1, len(keys) + 1)}
        self._top = _Level(())
        self._paths: dict[str, KeyPath] = {}  # by folded column name
        self.objects: set[str] = set()  # the folded names of the objects that were flattened

    def flatten(self, record: JsonObject) -> JsonObject:
        flat = JsonObject()
        self._add(flat, record, self._top)
        return flat

    def _add(self, flat: JsonObject, members: list[tuple[str, Any]], level: _Level) -> None:
        for key, value in members:
            name, below = level.get(key) or self._learn(level, key)
            if type(value) is not JsonObject or below is None:
                flat.append((name, value))
                continue
            if not below.is_met:
                below.is_met = True
                self.objects.add(fold_name(name))
            self._add(flat, value, below)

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
