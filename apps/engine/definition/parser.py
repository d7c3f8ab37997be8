"""Parses YAML text into a validated definition, with errors that name the line and the fix."""

from collections.abc import Iterator
from functools import lru_cache, reduce
from itertools import islice, pairwise
from operator import getitem
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from apps.engine.definition.base import LocatedError, suggest
from apps.engine.definition.document import (
    MAX_PROBLEMS,
    DefinitionError,
    Document,
    Location,
    Problem,
    read_document,
)
from apps.engine.definition.outline import MAX_STEPS
from apps.engine.definition.step import Step
from apps.engine.definition.workflow import Definition

STEP_LISTS = ("steps", "on_error")
# Checking an expression takes most of a millisecond, so they are counted first.
MAX_DISTINCT_EXPRESSIONS = 5_000


def check_document(document: Document) -> Definition:
    if not isinstance(document.data, dict):
        raise DefinitionError(Problem(1, "A definition starts with `name:` and has a list of `steps:`."))
    if excess := next(islice(_locate_steps(document.data, ()), MAX_STEPS, None), None):
        message = f"A workflow may have {MAX_STEPS:,} steps at most."
        raise DefinitionError(Problem(document.find_line(excess), message))
    expressions: set[str] = set()
    for location in _locate_steps(document.data, ()):
        expressions.update(_list_expressions(reduce(getitem, location, document.data)))
        if len(expressions) > MAX_DISTINCT_EXPRESSIONS:
            message = f"A workflow may have {MAX_DISTINCT_EXPRESSIONS:,} different expressions at most."
            raise DefinitionError(Problem(document.find_line(location), message))
    try:
        return Definition.model_validate(document.data)
    except ValidationError as error:
        errors = islice(_list_errors(error, document.data, ()), 5 * MAX_PROBLEMS)
        problems = dict.fromkeys(_describe(details, document) for details in errors)
        raise DefinitionError(*sorted(problems, key=lambda problem: problem.line)) from None


@lru_cache(maxsize=256)
def load_definition(text: str) -> Definition:
    return check_document(read_document(text))


def _locate_steps(holder: Any, location: Location) -> Iterator[Location]:
    for key in STEP_LISTS:
        if isinstance(holder, dict) and isinstance(steps := holder.get(key), list):
            for index, step in enumerate(steps):
                yield (*location, key, index)
                yield from _locate_steps(step, (*location, key, index))


def _list_expressions(step: Any) -> list[str]:
    def get(holder: Any, key: str) -> dict[str, Any]:
        return found if isinstance(holder, dict) and isinstance(found := holder.get(key), dict) else {}

    copies = [get(step, "copy"), *get(get(step, "replicate"), "tables").values()]
    return [text for copy in copies for text in get(copy, "compute").values() if isinstance(text, str)]


def _list_errors(error: ValidationError, data: Any, location: Location) -> Iterator[ErrorDetails]:
    """Yield all errors. Pydantic stops at a list's first bad step, so later ones are validated singly."""
    bad_steps: dict[Location, int] = {}
    for details in error.errors():
        place = details["loc"]
        yield {**details, "loc": (*location, *place)}
        for at in range(0, len(place) - 1, 2):
            if place[at] not in STEP_LISTS or not isinstance(index := place[at + 1], int):
                break
            bad_steps[place[: at + 1]] = index
    for place, bad in bad_steps.items():
        for index, step in islice(enumerate(reduce(getitem, place, data)), bad + 1, None):
            try:
                Step.model_validate(step)
            except ValidationError as later:
                yield from _list_errors(later, step, (*location, *place, index))


def _describe(details: ErrorDetails, document: Document) -> Problem:
    location, message = explain_error(details, Definition)
    return Problem(document.find_line(location), message)


def explain_error(details: ErrorDetails, model: type[BaseModel]) -> tuple[Location, str]:
    """Return where in the model's data an error is, and a message that says how to fix it."""
    location: Location = details["loc"]
    cause = details.get("ctx", {}).get("error")
    key = next((part for part in reversed(location) if isinstance(part, str)), "")[:100]
    match details["type"]:
        case _ if isinstance(cause, LocatedError):
            location, message = (*location, *cause.location), str(cause)
        case "value_error":
            message = str(cause)
        case "extra_forbidden":
            advice = suggest(key, list_keys(model, location[:-1]))
            message = f"`{key}` is not a key that can stand here. {advice}"
        case "missing":
            message = f"`{key}` is missing. Add it."
        case "string_pattern_mismatch":
            message = f"`{key}` may hold only letters, digits, `_`, `-` and dots."
        case "list_type" | "tuple_type":
            message = f"`{key}` must be a list, such as `[a, b]`."
        case "model_type" | "dict_type":
            message = f"`{key}` must hold keys and values, such as `{{key: value}}`. Check the indentation."
        case _:
            message = f"`{key}`: {details['msg']}."
    return location, message.strip()


def list_keys(model: type[BaseModel], location: Location) -> list[str]:
    """Return the keys that the schema allows in the mapping at a location."""
    for before, part in pairwise(("", *location)):
        fields = {field.alias or name: field for name, field in model.model_fields.items()}
        # What follows `tables` is a table's name, which may be that of a key.
        if isinstance(part, str) and part in fields and before != "tables":
            model = next(_find_models(fields[part].annotation), model)
    return [field.alias or name for name, field in model.model_fields.items()]


def _find_models(annotation: Any) -> Iterator[type[BaseModel]]:
    if arguments := get_args(annotation):
        for argument in arguments:
            yield from _find_models(argument)
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
