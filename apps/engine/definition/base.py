"""What all parts of a definition share."""

from collections.abc import Callable
from difflib import get_close_matches
from functools import cache
from itertools import islice
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    GetCoreSchemaHandler,
    StringConstraints,
    model_validator,
)
from pydantic_core import CoreSchema

from apps.engine.definition.document import MAX_PROBLEMS

TENANT_VARIABLE = "$(tenant)"
# The name of a workflow, step or connection. It appears in URLs, file names and execution paths.
NAME_PATTERN = r"^[A-Za-z0-9_][A-Za-z0-9_.-]*$"
Name = Annotated[str, StringConstraints(pattern=NAME_PATTERN, max_length=100)]
Text = Annotated[str, StringConstraints(min_length=1)]
# One name may stand without the brackets of a list.
ONE_OR_MANY = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
Names = Annotated[tuple[Text, ...], ONE_OR_MANY]


@cache
def _find_limits(spec: type[BaseModel]) -> dict[str, int | None]:
    """Return each key of a spec, with the most items that it may hold."""
    return {
        field.alias or name: next(
            (one.max_length for one in field.metadata if hasattr(one, "max_length")), None
        )
        for name, field in spec.model_fields.items()
    }


def _fail_fast(schema: Any) -> None:
    """Have each list and mapping stop at its first bad item. A long one would otherwise fill the memory."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "tuple", "dict"):
            schema["fail_fast"] = True
        schema = [part for key, part in schema.items() if key not in ("default", "metadata")]
    for part in schema if isinstance(schema, list) else ():
        _fail_fast(part)


class Spec(BaseModel):
    """A part of a definition. An unknown key is an error, since a typo would silently change the load."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

    @classmethod
    def __get_pydantic_core_schema__(
        cls, source: type[BaseModel], handler: GetCoreSchemaHandler
    ) -> CoreSchema:
        schema = handler(source)
        _fail_fast(schema)
        return schema

    @model_validator(mode="before")
    @classmethod
    def _cut_excess(cls, data: Any) -> Any:
        """Truncate oversized input to just enough to be refused, since Pydantic would validate all of it."""
        if not isinstance(data, dict):
            return data
        limits = _find_limits(cls)
        if len(data) > len(limits) + MAX_PROBLEMS:
            unknown = set(islice((key for key in data if key not in limits), MAX_PROBLEMS))
            data = {key: value for key, value in data.items() if key in limits or key in unknown}
        for key, value in data.items():
            if isinstance(value, dict) and (limit := limits.get(key)) and len(value) > limit:
                data = data | {key: dict(islice(value.items(), limit + 1))}
        return data

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_keys(cls, data: Any) -> Any:
        """Drop the keys that have no value, so that they take their defaults."""
        if not isinstance(data, dict) or None not in data.values():
            return data
        defaulted = {
            field.alias or name for name, field in cls.model_fields.items() if field.default is not None
        }
        return {key: value for key, value in data.items() if value is not None or key not in defaulted}


class StepSpec(Spec):
    """The keys of one kind of step. By default, its work cannot be rolled back and no ledger records it."""

    @property
    def connections(self) -> set[str]:
        """The names of the connections that the step uses."""
        return {name} if (name := getattr(self, "connection", None)) else set()

    @property
    def target_connection(self) -> str | None:
        """The connection whose ledger decides the outcome."""
        return None

    @property
    def transactional(self) -> bool:
        """Whether a failure leaves nothing behind, so that the step can be retried, or run in a test."""
        return self.target_connection is not None


class ReadOnly(StepSpec):
    """A step that changes nothing, so it takes no locks and can always be repeated."""

    @property
    def transactional(self) -> bool:
        return True


class LedgerWrite(StepSpec):
    """A step that writes to one connection, whose ledger then decides its outcome."""

    connection: Name

    @property
    def target_connection(self) -> str | None:
        return self.connection


class LocatedError(ValueError):
    """A validation error whose `location` leads from the model that raised it to the offending line."""

    def __init__(self, message: str, *location: str | int) -> None:
        super().__init__(message)
        self.location = location


def suggest(word: str, choices: list[str]) -> str:
    """Return a sentence that suggests the right spelling of a mistyped name, or lists the choices."""
    if close := get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean `{close[0]}`?"
    return f"Choose from: {', '.join(choices[:30])}." if choices else ""


def validate_with(parse: Callable[[str], object]) -> AfterValidator:
    """Return a validator that keeps a text as it was written, unless `parse` raises ValueError for it."""

    def validate(text: str) -> str:
        parse(text)
        return text

    return AfterValidator(validate)
