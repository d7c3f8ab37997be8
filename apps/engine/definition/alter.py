"""The definition of a schema change."""

from typing import Literal, Self

from pydantic import model_validator

from apps.engine.definition.base import LedgerWrite, Text
from apps.engine.values.declared import read_declared

NEEDS = {"add": "type", "rename": "new_name", "retype": "type", "drop_not_null": "", "drop": ""}


def name_operation(operation: str) -> str:
    """Return the words that go before "a column"."""
    return "drop NOT NULL from" if operation == "drop_not_null" else operation


class AlterSpec(LedgerWrite):
    """Add, rename, retype or drop one column, or let it take NULL."""

    table: Text
    operation: Literal["add", "rename", "retype", "drop_not_null", "drop"]
    column: Text
    new_name: str | None = None
    """For a rename."""
    type: str | None = None
    """For an add or a retype, written as in a copy's `cast`, such as decimal(12,2)."""

    @model_validator(mode="after")
    def _has_what_it_needs(self) -> Self:
        for key in ("new_name", "type"):
            needed = NEEDS[self.operation] == key
            if needed != bool(getattr(self, key)):
                verb = name_operation(self.operation)
                raise ValueError(f"To {verb} a column, {'give' if needed else 'leave out'} `{key}`.")
        if self.type:
            read_declared(self.column, self.type)
        if "\0" in self.column + (self.new_name or ""):
            raise ValueError("A column's name cannot hold a NUL character.")
        return self
