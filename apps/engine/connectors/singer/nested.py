"""Flattens a stream's schema as its records are flattened, so that nested fields keep their types."""

from collections.abc import Iterator, Mapping
from typing import Any

from apps.engine.columns import fold_name
from apps.engine.connectors.singer.types import Fields, add_fields
from apps.engine.definition.files import SEPARATOR
from apps.engine.formats.read.flatten import Flattener
from apps.engine.formats.read.source import JsonObject


def flatten_fields(
    fields: Fields, root: Mapping[str, Any], flattener: Flattener, path: tuple[str, ...] = ()
) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """Yield each column with its forms. An opened object has none of its own, unless it may be a value."""
    for key, alternatives in fields.items():
        keys = (*path, key)
        [(name, _)] = flattener.flatten(_nest(keys, None))
        objects = [one for one in alternatives if one.get("type") == "object"]
        # An empty object that is opened leaves no column.
        if not objects or flattener.flatten(_nest(keys, JsonObject())):
            yield name, alternatives
            continue
        if others := [one for one in alternatives if one not in objects]:
            yield name, others
        members: Fields = {}
        for one in objects:
            add_fields(members, one, root)
        yield from flatten_fields(members, root, flattener, keys)


def list_objects(column: str) -> list[str]:
    """Return the folded names of the objects that a flattened column comes from."""
    keys = fold_name(column).split(SEPARATOR)
    return [SEPARATOR.join(keys[:end]) for end in range(1, len(keys))]


def _nest(keys: tuple[str, ...], value: JsonObject | None) -> JsonObject:
    """Return a record that has only this value, under these keys."""
    return JsonObject([(keys[0], _nest(keys[1:], value) if keys[1:] else value)])
