"""The definition of a dbt step, which runs a project that the site registered."""

import json
import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from apps.engine.definition.base import ONE_OR_MANY, TENANT_VARIABLE, LocatedError, Name, Names, StepSpec
from apps.engine.definition.placeholders import PLACEHOLDER

MAX_THREADS = 32
MAX_SELECTORS = 100
MAX_SELECTOR_LENGTH = 1000
MAX_VARS_LENGTH = 20_000
REFRESHING = ("build", "run", "seed")
# With no leading dash it cannot be an option, and with no leading slash or .. a path stays in the project.
SELECTOR = re.compile(r"(?![-/])(?!.*(\.\.|[:,+@]/))[\w@+*?\[\].:,/-]+")


def _check_selector(text: str) -> str:
    if "{{" in text:  # It is checked again once its placeholders are filled in.
        return text
    if len(text) > MAX_SELECTOR_LENGTH:
        raise ValueError(f"A selector has at most {MAX_SELECTOR_LENGTH:,} characters. Use a list of them.")
    if not (words := text.split()) or not all(map(SELECTOR.fullmatch, words)):
        raise ValueError("Write a dbt selector, such as orders+, tag:daily or path:models/marts.")
    return text


def _check_schema(text: str) -> str:
    name = text.replace(TENANT_VARIABLE, "t")  # It is checked again once the slug is in its place.
    if "{{" not in name and (not re.fullmatch(r"\w[\w-]*", name) or len(name.encode()) > 63):
        raise ValueError("A schema's name has up to 63 letters, digits, underscores and hyphens.")
    return text


def _read_switch(value: object) -> object:
    if isinstance(value, str) and PLACEHOLDER.fullmatch(value):
        return value
    if str(value).lower() not in ("true", "false"):
        raise ValueError("Write true, false or a placeholder.")
    return str(value).lower() == "true"


Switch = Annotated[bool | str, BeforeValidator(_read_switch)]
Selectors = Annotated[tuple[Annotated[str, AfterValidator(_check_selector)], ...], ONE_OR_MANY]


class DbtSpec(StepSpec):
    """Run a dbt project that the site registered."""

    project: Name
    """The name under which the site registered it."""
    connection: Name | None = None
    """The PostgreSQL database that it runs in. Only a project with its own profile needs none."""
    command: Literal["build", "run", "test", "seed", "snapshot", "source freshness"] = "build"
    select: Selectors = Field((), max_length=MAX_SELECTORS)
    """What to run, in dbt's selector syntax. Without it, the whole project runs."""
    exclude: Selectors = Field((), max_length=MAX_SELECTORS)
    vars: dict[str, JsonValue] = Field({}, max_length=100)
    """Values for the project's `var()`."""
    full_refresh: Switch = False
    """Rebuild incremental models and seeds from nothing."""
    schema_: Annotated[str, AfterValidator(_check_schema)] | None = Field(None, alias="schema")
    """Where models are built. Without it, in the connection's own schema."""
    threads: int | None = Field(None, ge=1, le=MAX_THREADS)
    """How many models run at once. The default is 4."""
    writes: Names = ()
    """Tables that other steps write too. They are locked while it runs."""

    @property
    def builds(self) -> bool:
        return self.command not in ("test", "source freshness")

    @model_validator(mode="after")
    def _fits_its_command(self) -> Self:
        if self.full_refresh and self.command not in REFRESHING:
            raise LocatedError(f"`full_refresh` is only for {', '.join(REFRESHING)}.", "full_refresh")
        if len(json.dumps(self.vars)) > MAX_VARS_LENGTH:
            raise LocatedError(f"`vars` may have {MAX_VARS_LENGTH:,} characters in all.", "vars")
        if sum(len(one) for one in (*self.select, *self.exclude)) > MAX_VARS_LENGTH:
            raise LocatedError(f"The selectors may have {MAX_VARS_LENGTH:,} characters in all.", "select")
        return self
