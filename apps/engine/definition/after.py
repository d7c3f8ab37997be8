"""The key `after`, which starts a workflow once its inputs have new data."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from apps.engine.definition.base import ONE_OR_MANY, LocatedError, Name, Spec, Text, validate_with
from apps.engine.definition.placeholders import PLACEHOLDER
from apps.engine.definition.table_patterns import parse_pattern

MAX_INPUTS = 100


def _check_table(text: str) -> None:
    if PLACEHOLDER.search(text):
        raise ValueError("`after` takes no placeholder, since there is no run yet. Name the table in full.")
    pattern = parse_pattern(text)
    if pattern.name.wildcard or (pattern.schema and pattern.schema.wildcard):
        raise ValueError("`after` takes no wildcard. Name each table, or the workflow that loads them.")


class InputTable(Spec):
    connection: Name
    """A connection to the table's database."""
    table: Annotated[Text, validate_with(_check_table)]
    """Its name. The schema is optional."""

    @model_validator(mode="before")
    @classmethod
    def _require_mapping(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("Write a table as {connection: warehouse, table: orders}.")
        return data


class AfterSpec(Spec):
    workflows: Annotated[tuple[Name, ...], Field(max_length=MAX_INPUTS), ONE_OR_MANY] = ()
    """Workflows of this tenant. Each must succeed with new data."""
    tables: Annotated[
        tuple[InputTable, ...],
        Field(max_length=MAX_INPUTS),
        BeforeValidator(lambda value: [value] if isinstance(value, dict | str) else value),
    ] = ()
    """Tables that this tenant's workflows write. Each must get new data."""
    enabled: bool | None = None
    """Sets the Enabled switch when this key is first saved or changes. A new `after` is otherwise on."""

    @model_validator(mode="before")
    @classmethod
    def _require_mapping(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError(
                "Write `after` as {workflows: [a, b]} or {tables: [{connection: warehouse, table: orders}]}."
            )
        return data

    @model_validator(mode="after")
    def _check_inputs(self) -> Self:
        if not (count := len(self.workflows) + len(self.tables)):
            raise ValueError("Say what to wait for: give `after` some `workflows` or `tables`.")
        if count > MAX_INPUTS:
            raise ValueError(f"`after` takes {MAX_INPUTS} workflows and tables at most.")
        tables = [f"{one.connection}: {one.table}" for one in self.tables]
        for key, names in ("workflows", self.workflows), ("tables", tables):
            for at, name in enumerate(names):
                if name in names[:at]:
                    raise LocatedError(f"`{name}` is named twice.", key, at)
        return self

    def describe(self) -> str:
        """Return a phrase without names, since some who read it may not see the inputs."""
        counts = (len(self.workflows), "workflow"), (len(self.tables), "table")
        return "After " + " and ".join(
            f"{count} {noun}{'s' * (count > 1)}" for count, noun in counts if count
        )
