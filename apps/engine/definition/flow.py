"""The keys that say whether, how often and for how long a step runs."""

from datetime import date, datetime, time
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from apps.engine.definition import formulas
from apps.engine.definition.base import Name, Spec, Text
from apps.engine.definition.parameters import ParameterName
from apps.engine.definition.placeholders import PLACEHOLDER

MAX_ITERATIONS = 200_000
MAX_PARALLEL = 200


def _read_formula(given: Any) -> str:
    """Validate a formula. Braces around all of it are a habit from other tools, and are dropped."""
    text = str(given).lower() if isinstance(given, bool) else str(given)
    formula = whole[1] if (whole := PLACEHOLDER.fullmatch(text.strip())) else text
    formulas.parse(formula)
    return formula


Formula = Annotated[str, BeforeValidator(_read_formula)]


def read_date(given: object) -> date:
    """Read a date, or a time at midnight, which is how some databases return one."""
    try:
        moment = datetime.fromisoformat(str(given).strip())
    except ValueError:
        moment = None
    if moment is None or moment.time() != time():
        raise ValueError(f"`date` must be a day, such as 2024-03-10, and is {str(given)[:50]!r}.")
    return moment.date()


def _read_call_date(given: Any) -> str:
    if isinstance(given, dict):
        raise ValueError('Put quotes around a placeholder, as in `date: "{{ item }}"`.')
    return given if isinstance(given, str) and PLACEHOLDER.search(given) else str(read_date(given))


class LoopSpec(Spec):
    """Run the step once for each item of a list, row of a query, or file."""

    items: Annotated[list[JsonValue], Field(max_length=MAX_ITERATIONS)] | str | None = None
    """A list, or a formula that returns one."""
    connection: Name | None = None
    query: Text | None = None
    """One SELECT statement. Each item is a row."""
    path: Text | None = None
    """A wildcard. Each item is a file's path."""
    name: ParameterName = Field("item", alias="as")
    """What placeholders and SQL call the item."""
    key: Text | None = None
    """The column that identifies a row, and so its watermarks. By default, the first."""
    parallel: int = Field(1, ge=1, le=MAX_PARALLEL)
    """How many iterations may be active at once."""
    stop_on_error: bool = False
    """Start no more iterations once one has failed."""

    @model_validator(mode="before")
    @classmethod
    def _expand_bare_items(cls, data: Any) -> Any:
        data = {"items": data} if isinstance(data, list | str) else data
        if isinstance(data, dict) and isinstance(data.get("items"), str):
            return {**data, "items": _read_formula(data["items"])}
        return data

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if [self.items, self.query, self.path].count(None) != 2:
            raise ValueError("Say what to loop over: give one of `items`, `query` and `path`.")
        if (self.items is None) == (self.connection is None):
            raise ValueError("`query` and `path` need a `connection`, and `items` takes none.")
        return self


class CallSpec(Spec):
    """Run another workflow of the tenant, in its newest version."""

    name: Name
    parameters: dict[ParameterName, JsonValue] = {}
    date: Annotated[str, BeforeValidator(_read_call_date)] | None = None
    """The day that it runs for, such as 2024-03-10 or a placeholder. By default, this run's."""
    wait: bool = True
    """True nests it in this run. False queues a run of its own, and goes on."""
    verify: bool = False
    """Queue a run that verifies the workflow's tables, in place of one that loads them."""

    @model_validator(mode="before")
    @classmethod
    def _expand_bare_name(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("verify") is True:
            return {"wait": False} | data
        return {"name": data} if isinstance(data, str) else data

    @model_validator(mode="after")
    def _check_verify(self) -> Self:
        if self.verify and self.wait:
            raise ValueError("`verify` queues a run of its own. Give `wait: false`.")
        return self
