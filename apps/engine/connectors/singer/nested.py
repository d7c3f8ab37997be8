"""Flattens a stream's schema as its records are flattened, so that nested fields keep their types."""

from collections.abc import Iterator, Mapping
from typing import Any

from apps.engine.columns import fold_name
from apps.engine.connectors.singer.types import Fields, add_fields
from apps.engine.definition.files import SEPARATOR
from apps.engine.formats.read.flatten import Flattener


def flatten_fields(
    fields: Fields, root: Mapping[str, Any], flattener: Flattener, path: tuple[str, ...] = ()
) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """Yield each column with its forms. An opened object has none of its own, unless it may be a value."""
    for key, alternatives in fields.items():
        keys = (*path, key)
        objects = [one for one in alternatives if one.get("type") == "object"]
        name, is_opened = flattener.locate(keys, is_object=bool(objects))
        if not is_opened:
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
