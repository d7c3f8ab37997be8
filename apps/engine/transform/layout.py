"""Works out, from names alone, which columns a transformed source has."""

from collections.abc import Iterable, Iterator, Sequence

from apps.engine.columns import Column, find_name, fold_name
from apps.engine.definition.columns import ShapeOptions
from apps.engine.definition.copy import CopySpec
from apps.engine.definition.files import SEPARATOR
from apps.engine.errors import StepError
from apps.engine.values.declared import read_declared


def find_duplicate(names: Iterable[str]) -> str | None:
    seen = set()
    for name in names:
        if name in seen:
            return name
        seen.add(name)
    return None


def require_column(name: str, among: Sequence[str], option: str) -> str:
    if (found := find_name(name, among)) is None:
        raise StepError(
            "missing_column",
            f"`{option}` names the column {name}, and the source has no such column. "
            f"It has {', '.join(among)}. Use the source's own names.",
        )
    return found


def list_copied(names: Sequence[str], spec: ShapeOptions) -> dict[str, str]:
    """Return the source's column for each loaded name that is copied from one."""
    renamed = {require_column(old, names, "rename"): new for old, new in spec.rename.items()}
    chosen = [require_column(name, names, "columns") for name in spec.columns] or names
    # An excluded column may be gone, which is how a definition accepts its loss.
    excluded = {find_name(name, names) for name in spec.exclude}
    if isinstance(spec, CopySpec):
        excluded.update(_list_nested_exclusions(names, spec))
    made = {fold_name(name) for name in (*spec.constants, *spec.compute, *spec.stamps)}
    pairs = [(renamed.get(name, name), name) for name in chosen if name not in excluded]
    pairs = [pair for pair in pairs if fold_name(pair[0]) not in made]
    if repeated := find_duplicate(names) or find_duplicate(name for name, _ in pairs):
        message = f"More than one column of the source is named {repeated}. Give each a name of its own."
        raise StepError("repeated_column", message)
    if not pairs and not made:
        raise StepError("no_columns", "`exclude` leaves no column to load. Keep at least one.")
    return dict(pairs)


def _list_nested_exclusions(names: Sequence[str], spec: CopySpec) -> Iterator[str | None]:
    """Yield the columns of excluded objects that were flattened, and the arrays that have child tables."""
    if spec.source.flatten:
        left_out = {fold_name(name).replace(".", SEPARATOR) for name in spec.exclude}
        starts = tuple(name + SEPARATOR for name in left_out)
        yield from (name for name in names if (fold_name(name) + SEPARATOR).startswith(starts))
    if not spec.columns:
        yield from (find_name(SEPARATOR.join(child.keys), names) for child in spec.children)


def split_casts(names: Sequence[str], spec: ShapeOptions) -> tuple[dict[str, Column], dict[str, Column]]:
    """Return the declared types of the source's columns, and of the columns that the definition adds."""
    old_names = {fold_name(new): old for old, new in spec.rename.items()}
    given, made = {}, {}
    for name, declared in spec.cast.items():
        found = find_name(name, names)
        if not found and (found := find_name(name, [*spec.constants, *spec.compute, *spec.stamps])):
            made[found] = read_declared(found, declared)
        else:
            found = found or require_column(old_names.get(fold_name(name), name), names, "cast")
            given[found] = read_declared(found, declared)
    return given, made


def list_masks(names: Sequence[str], spec: ShapeOptions) -> tuple[dict[str, str], set[str]]:
    """Return the mask of each loaded column that has one, and the source's columns that are masked.

    A name in `mask` may be the source's or the loaded one. Where it could be either, both are masked.
    """
    if not spec.mask:
        return {}, set()
    origins = list_copied(names, spec) | {name: name for name in (*spec.constants, *spec.compute)}
    masks, hidden = dict[str, str](), set[str]()
    is_flattened = isinstance(spec, CopySpec) and spec.source.flatten
    around = {one: spec.find_mask(one) for one in names if is_flattened and SEPARATOR in one}
    for name, mask in spec.mask.items():
        folded = fold_name(name)
        loaded = {
            one: source
            for one, source in origins.items()
            if folded in map(fold_name, (one, source)) or around.get(source) == name
        }
        if not loaded and name not in around.values():
            require_column(name, names, "mask")
        masks |= dict.fromkeys(loaded, mask)
        hidden |= {one for one in names if fold_name(one) == folded or one in loaded.values()}
    return masks, hidden


def check_scope_is_new(names: Sequence[str], spec: CopySpec) -> None:
    """Refuse a replica whose scope would overwrite one of its source's columns."""
    own = list_copied(names, spec.model_copy(update={"constants": {}}))
    for column in spec.target.scope:
        if taken := find_name(column, list(own)):
            raise StepError(
                "scope_column_taken",
                f"{spec.source.label} has a column {taken} of its own, which `scope` would overwrite. Give "
                "the scope's column another name, or `rename` or `exclude` this one under `tables`.",
            )
