"""The keys that load a record's arrays into child tables."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import model_validator

from apps.engine.columns import fold_name
from apps.engine.definition.base import LocatedError, Text, validate_with
from apps.engine.definition.columns import ShapeOptions
from apps.engine.definition.files import MAX_FLATTENED_DEPTH, SEPARATOR, Flatten, KeyPath, split_keys

if TYPE_CHECKING:
    from apps.engine.definition.copy import CopySpec

EACH = "*"
MAX_CHILDREN = 50
PARENT_PREFIX = "_parent_"
POSITION = "_position"
VALUE = "value"  # the column of an element that is not an object
# As Stripe, GraphQL, HubSpot and Salesforce put it.
SIGNS_OF_MORE = ("has_more", "hasMore", "pageInfo.hasNextPage", "paging.next", "nextRecordsUrl")


def _check_array(text: str) -> None:
    keys = split_keys(text)
    if not all(keys) or keys[0] == EACH or "[]" in text:
        raise ValueError("Name the array by its keys, as in `items`, `shipping.parcels` or `items.*.taxes`.")
    if len(keys) > MAX_FLATTENED_DEPTH:
        raise ValueError(f"An array may lie at most {MAX_FLATTENED_DEPTH} levels deep.")


class ChildSpec(ShapeOptions):
    """A table with one row for each element of an array."""

    array: Annotated[Text, validate_with(_check_array)]
    """The array's key: `items`, `shipping.parcels`, or `items.*.taxes` for one in each element of another."""
    table: Text
    """The table, in the copy's target. It is created if it is missing."""
    flatten: Flatten | None = None
    """The elements' objects that become columns. By default all of them, if `from` has `flatten: true`."""
    allow_empty: bool = False
    """Let the table be emptied when no record has the array's key any more."""
    allow_partial: bool = False
    """Load the array even if a record says that it holds only its first page."""

    @model_validator(mode="after")
    def check_diagnostics(self) -> Self:
        if not self.diagnostics:
            raise ValueError("`diagnostics` applies to the whole copy. Move it out of `children`.")
        return self

    @property
    def keys(self) -> KeyPath:
        return split_keys(self.array)

    @property
    def positions(self) -> list[str]:
        """The columns that number the elements, outermost array first."""
        return [POSITION, *(f"{POSITION}_{level + 2}" for level in range(self.keys.count(EACH)))]

    @property
    def signs_of_more(self) -> list[KeyPath]:
        """The keys with which an object around the array would say that it has only the first page."""
        around = self.keys[:-1]
        is_wrapped = around and EACH not in self.keys[-2:] and not self.allow_partial
        return [(*around, *split_keys(sign)) for sign in SIGNS_OF_MORE] if is_wrapped else []

    @property
    def hides_values(self) -> bool:
        return bool(self.columns or self.exclude or self.mask or self.compute or self.constants)

    def list_added(self, parent_key: list[str]) -> list[str]:
        return [*(PARENT_PREFIX + name for name in parent_key), *self.positions]

    def rename_column(self, name: str) -> str:
        return next((new for old, new in self.rename.items() if fold_name(old) == fold_name(name)), name)

    def find_changed(self, names: list[str]) -> str | None:
        """Return one of the columns that an option would drop or give other values, if there is any."""
        changed = {*map(fold_name, (*self.exclude, *self.cast, *self.mask))}
        changed.update(map(fold_name, (*self.constants, *self.compute, *self.stamps)))
        return next(
            (one for one in names if changed & {*map(fold_name, (one, self.rename_column(one)))}), None
        )


def cut_at_array(keys: KeyPath) -> KeyPath:
    """Return the keys that lead to the outermost array."""
    return keys[: (*keys, EACH).index(EACH)]


def find_mask_around(options: ShapeOptions, keys: Sequence[str]) -> str | None:
    """Return the key of `mask` that names a nested value, or else the nearest object around it."""
    return next(filter(None, (ShapeOptions.find_mask(options, name) for name in _name_levels(keys))), None)


def _name_levels(keys: Sequence[str]) -> list[str]:
    return [separator.join(keys[:end]) for end in range(len(keys), 0, -1) for separator in (SEPARATOR, ".")]


def _list_leaks(copy: "CopySpec", child: ChildSpec) -> Iterator[str]:
    """Yield a message for each value that is masked in only one of the child's table and those above it."""
    holders = [((*one.keys, EACH), one) for one in copy.children]
    for start, holder in [((), None), *holders]:
        if child.keys[: len(start)] != start:
            continue
        above = copy.make_child(holder) if holder else copy
        table, flatten = above.target.table, above.source.flatten
        keys = cut_at_array(child.keys[len(start) :]) or (VALUE,)
        if masked := find_mask_around(above, keys):
            yield f"The `mask` on `{masked}` in {table} does not reach this table. Mask its columns here."
        opened = [keys] if flatten is True else map(split_keys, flatten or ())
        depth = max((end for one in opened for end in range(len(keys)) if one[:end] == keys[:end]), default=0)
        column = keys[: depth + 1]
        name = SEPARATOR.join(column)
        if above.columns:
            stays = name in map(fold_name, above.columns)
        else:
            has_table = any(one.keys == (*start, *column) for one in copy.children)
            excluded = _name_levels(column) if flatten else [name]
            stays = not has_table and set(excluded).isdisjoint(map(fold_name, above.exclude))
        if child.mask and stays:
            yield (
                f"This `mask` does not reach `{name}` in {table}, which holds the same values as JSON. "
                f"Add `{name}` to that table's `exclude`{', or to its `flatten`' * (column != keys)}."
            )


def check_children(copy: "CopySpec") -> None:
    if (copy.source.path is None and copy.source.stream is None) or copy.target.table is None:
        raise LocatedError(
            "`children` needs a `path` or a `stream` to read, and a `table` to write.", "children"
        )
    if copy.target.mode == "append" or not copy.parent_key:
        advice = "Under `to`, give the `key`, and `mode: merge` or `mode: replace`."
        raise LocatedError(f"A child row is found by its parent's key. {advice}", "children")
    tables = {fold_name(copy.target.table)}
    for place, child in enumerate(copy.children):
        if fold_name(child.table) in tables:
            problem = f"This copy writes {child.table} already. Give each array a table of its own."
        elif changed := child.find_changed([*child.list_added(copy.parent_key), *copy.target.scope]):
            problem = f"`{changed}` tells whose each row is, so it cannot be left out or changed."
        else:
            problem = next(_list_leaks(copy, child), "")
        if problem:
            raise LocatedError(problem, "children", place)
        tables.add(fold_name(child.table))
