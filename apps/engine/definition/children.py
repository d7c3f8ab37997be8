"""The keys that load a record's arrays into child tables."""

from typing import Annotated, Self

from pydantic import model_validator

from apps.engine.columns import fold_name
from apps.engine.definition.base import Text, validate_with
from apps.engine.definition.columns import ShapeOptions
from apps.engine.definition.files import MAX_FLATTENED_DEPTH, Flatten, KeyPath, split_keys

EACH = "*"
MAX_CHILDREN = 50
PARENT_PREFIX = "_parent_"
POSITION = "_position"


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
    def hides_values(self) -> bool:
        return bool(self.columns or self.exclude or self.mask or self.compute or self.constants)

    def rename_column(self, name: str) -> str:
        return next((new for old, new in self.rename.items() if fold_name(old) == fold_name(name)), name)

    def find_changed(self, names: list[str]) -> str | None:
        """Return one of the columns that an option would drop or give other values, if there is any."""
        changed = {*map(fold_name, (*self.exclude, *self.cast, *self.mask))}
        changed.update(map(fold_name, (*self.constants, *self.compute, *self.stamps)))
        return next(
            (one for one in names if changed & {*map(fold_name, (one, self.rename_column(one)))}), None
        )
