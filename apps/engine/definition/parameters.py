"""The values that a run is given when it starts."""

import re
from collections.abc import Callable, Mapping
from datetime import date, datetime
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import StringConstraints, TypeAdapter, model_validator

from apps.engine.definition.base import Spec

ParameterName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$", max_length=60)]
Value = str | int | bool | None
MAX_TEXT_LENGTH = 10_000


def _read_text(text: str) -> str:
    if len(text) > MAX_TEXT_LENGTH or re.search("[\0\ud800-\udfff]", text):
        raise ValueError
    return text


def _read_integer(text: str) -> int:
    if not -(2**63) <= int(text) < 2**63:
        raise ValueError
    return int(text)


def _read_decimal(text: str) -> str:
    if not re.fullmatch(r"\s*[-+]?([0-9]{1,100}(\.[0-9]{0,100})?|\.[0-9]{1,100})\s*", text):
        raise ValueError
    return f"{Decimal(text):f}"


# How each type is read from what was typed, and what the error asks for. Whatever JSON cannot hold exactly
# is kept as text.
TYPES: dict[str, tuple[Callable[[str], Value], str]] = {
    "text": (_read_text, f"text of at most {MAX_TEXT_LENGTH:,} characters"),
    "integer": (_read_integer, "a whole number, such as 42"),
    "decimal": (_read_decimal, "a number, such as 12.50"),
    "boolean": (lambda text: TypeAdapter(bool).validate_python(text.strip()), "true or false"),
    "date": (lambda text: str(date.fromisoformat(text.strip())), "a date, such as 2024-03-10"),
    "timestamp": (lambda text: str(datetime.fromisoformat(text.strip())), "a time, such as 2024-03-10 02:30"),
}


class Parameter(Spec):
    """A value that SQL and expressions name as `:name`."""

    type: Literal["text", "integer", "decimal", "boolean", "date", "timestamp"] = "text"
    default: Value | float = None
    """Without a default, every start must give a value."""
    description: str = ""
    own_watermark: bool | None = None
    """Whether each value has watermarks of its own. Needed if it changes what an incremental copy reads."""

    @model_validator(mode="before")
    @classmethod
    def _expand_bare_default(cls, data: Any) -> Any:
        if isinstance(data, dict | Parameter):
            return data
        types: dict[object, str] = {bool: "boolean", int: "integer", float: "decimal"}
        return {} if data is None else {"type": types.get(type(data), "text"), "default": data}

    @model_validator(mode="after")
    def _has_readable_default(self) -> Self:
        self.read("default", self.default)
        return self

    @property
    def is_required(self) -> bool:
        return "default" not in self.model_fields_set

    def read(self, name: str, value: object) -> Value:
        if value is None:
            return None
        read, wanted = TYPES[self.type]
        try:
            if not isinstance(value, dict | list):
                return read(str(value))
        except ValueError:
            pass
        raise ValueError(f"`{name}` must be {wanted}.")


def read_parameters(declared: Mapping[str, Parameter], given: Mapping[str, object]) -> dict[str, Value]:
    """Return a value for every declared parameter. Raises ValueError with a message for the user."""
    if unknown := sorted(given.keys() - declared.keys()):
        known = f"It has: {', '.join(declared)}." if declared else "It has none."
        raise ValueError(f"The workflow has no parameter `{unknown[0]}`. {known}")
    if missing := [name for name, one in declared.items() if one.is_required and given.get(name) is None]:
        raise ValueError(f"The parameter `{missing[0]}` has no default, so give it a value.")
    return {name: one.read(name, given.get(name, one.default)) for name, one in declared.items()}
