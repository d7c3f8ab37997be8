"""The keys that say which columns and rows a copy loads, and what becomes of them on the way."""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, WithJsonSchema, model_validator

from apps.engine.columns import fold_name
from apps.engine.definition.base import LocatedError, Names, Spec, Text, validate_with
from apps.engine.values.declared import read_declared

MAX_EXPRESSIONS = 200


def _check_expression(text: str) -> str:
    # Imported here, so that only a definition with an expression pays for DuckDB.
    from apps.engine.transform.expressions.parser import parse

    parse(text)
    return text


Expression = Annotated[Text, AfterValidator(_check_expression)]
Mask = Annotated[
    Literal["hash", "null"],
    BeforeValidator(lambda value: "null" if value is None else value),  # YAML reads a bare null as no value
    WithJsonSchema({"anyOf": [{"type": "string", "enum": ["hash", "null"]}, {"type": "null"}]}),
]


class ShapeOptions(Spec):
    columns: Names = ()
    """The source's columns to load, in order. By default, all of them."""
    exclude: Names = ()
    """The source's columns not to load."""
    rename: dict[Text, Text] = {}
    """New names for the source's columns, as `old: new`."""
    cast: dict[Text, Annotated[Text, validate_with(partial(read_declared, ""))]] = {}
    """Types for columns, such as `price: decimal(12,2)`. A value that does not fit exactly is rejected."""
    constants: dict[Text, StrictBool | str | None] = {}
    """Columns that have the same value in every row."""
    compute: Annotated[dict[Text, Expression], Field(max_length=MAX_EXPRESSIONS)] = {}
    """Columns worked out from the source's with SQL, such as `total: price * quantity`."""
    where: Expression | None = None
    """A SQL condition on the source's columns. Rows that do not meet it are skipped."""
    stamps: dict[Text, Literal["run_id", "load_time"]] = {}
    """Columns that say which run last wrote a row, or when."""
    mask: dict[Text, Mask] = {}
    """Columns to hide, such as `email: hash`. `hash` loads a keyed hash of each value, and `null` NULL."""
    diagnostics: bool = True
    """False keeps only counts of the rejected rows, and none of their values."""

    @model_validator(mode="after")
    def check_columns(self) -> Self:
        if self.columns and self.exclude:
            raise ValueError("Keep only one of `columns` and `exclude`.")
        made = [*self.rename.values(), *self.constants, *self.compute, *self.stamps]
        for names in (self.columns, self.rename, self.cast, self.mask, made):
            counts = Counter(map(fold_name, names))
            if twice := next((name for name in names if counts[fold_name(name)] > 1), None):
                raise ValueError(f"Column `{twice}` is given twice. Give each column once.")
        return self

    @property
    def needs_mask_key(self) -> bool:
        return "hash" in self.mask.values()

    def find_mask(self, column: str) -> str | None:
        """Return the key of `mask` that names a column, by its name in the source or in the target."""
        names = {fold_name(column)}
        for old, new in self.rename.items():
            if fold_name(column) in (pair := (fold_name(old), fold_name(new))):
                names.update(pair)
        return next((name for name in self.mask if fold_name(name) in names), None)

    def check_masks(self, *, key: Iterable[str], cursors: Iterable[str], scope: Iterable[str]) -> None:
        """Refuse a mask on a column whose own values the copy needs."""
        for column in cursors:
            if name := self.find_mask(column):
                problem = "is the cursor, whose highest value is stored and shown as the watermark"
                raise LocatedError(f"`{name}` {problem}. Follow another column, or unmask it.", "mask", name)
        for column in key:
            if (name := self.find_mask(column)) and self.mask[name] == "null":
                raise LocatedError(f"`{name}` is in the key, so it cannot be NULL. Use `hash`.", "mask", name)
        for column in (*scope, *self.stamps):
            if name := self.find_mask(column):
                problem = "is filled by `scope` or `stamps`, and cannot be masked"
                raise LocatedError(f"`{name}` {problem}. Remove it from `mask`.", "mask", name)


class TableOptions(Spec):
    new_columns: Literal["report", "add"] = "report"
    """Whether a column that the table lacks is left out with a warning, or added to the table."""
    scope: dict[Text, Text] = {}
    """Columns and values that mark this copy's share of the table. It changes no other row."""
