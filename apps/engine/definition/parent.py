"""The keys that make a web source send one request for each record of another."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, model_validator

from apps.engine.columns import fold_name
from apps.engine.definition.base import Names, Spec, Text
from apps.engine.definition.children import PARENT_PREFIX
from apps.engine.definition.files import SEPARATOR
from apps.engine.definition.pagination import PagingSpec

if TYPE_CHECKING:
    from apps.engine.definition.copy import CopySpec

# A key of the parent's record, as in orders/{id}/items. Double braces are a formula.
REFERENCE = re.compile(r"(?<!\{)\{([\w.@$-]{1,200})\}")
MAX_LEVELS = 3


def name_parent_column(key: str) -> str:
    return PARENT_PREFIX + key.replace(".", SEPARATOR)


def fill_http(http: PagingSpec | None, find: Callable[[str], str | int]) -> PagingSpec | None:
    """Put the parent's values in the query and the body.

    In JSON only a whole text is replaced, by a value of its own type, since a GraphQL query has braces too.
    """

    def fill(value: Any, *, is_json: bool) -> Any:
        if isinstance(value, dict):
            return {key: fill(item, is_json=is_json) for key, item in value.items()}
        if isinstance(value, list):
            return [fill(item, is_json=is_json) for item in value]
        if not isinstance(value, str):
            return value
        if is_json:
            return find(whole[1]) if (whole := REFERENCE.fullmatch(value)) else value
        return REFERENCE.sub(lambda found: str(find(found[1])), value)

    if http is None:
        return None
    parts = {name: fill(getattr(http, name), is_json=name == "json_") for name in ("query", "form", "json_")}
    return http.model_copy(update=parts)


def list_references(path: str, http: PagingSpec | None) -> list[str]:
    """Return the keys of the parent's record that a request is made with."""
    found = dict.fromkeys(REFERENCE.findall(path), "")
    fill_http(http, lambda key: found.setdefault(key, ""))
    return list(found)


def check_references(path: str, http: PagingSpec | None) -> None:
    if not list_references(path, http):
        example = "`path: orders/{id}/items`"
        raise ValueError(
            f"With `parent`, the request must name a key of the parent's record, as in {example}."
        )


class ParentSpec(Spec):
    """The records, of the same web service, for each of which the request is sent."""

    path: Text
    """The path that lists them."""
    records: Text | None = None
    """The key of their array, unless the response is the array."""
    http: PagingSpec | None = None
    """How to ask for their pages."""
    parent: "ParentSpec | None" = None
    """The records for each of which this list is asked for in turn."""
    columns: Names = Field((), max_length=200)
    """Their keys to add to each row, as `_parent_KEY`. Those that the request names are always added."""
    concurrency: int = Field(4, ge=1, le=16)
    """How many of them are asked about at once."""
    max_records: int = Field(100_000, ge=1, le=1_000_000)
    """With more of them than this, the step fails and loads nothing."""
    not_found: Literal["check", "skip"] = "check"
    """After a 404, `check` goes on only if the record has left the list, and `skip` goes on anyway."""

    @model_validator(mode="after")
    def check_parent(self) -> Self:
        if self.parent:
            check_references(self.path, self.http)
            if self.levels > MAX_LEVELS:
                raise ValueError(f"`parent` may be nested at most {MAX_LEVELS} deep.")
            if self.parent.since_parameter:
                raise ValueError("Only the nearest `parent` can have a `since_parameter`.")
        return self

    @property
    def levels(self) -> int:
        return 1 + (self.parent.levels if self.parent else 0)

    @property
    def since_parameter(self) -> str | None:
        return self.http.since_parameter if self.http else None


def check_cursor(copy: "CopySpec") -> None:
    """Refuse an incremental copy that could lose or double the records of a request for each parent."""
    source, parent = copy.source, copy.source.parent
    if not (parent and copy.incremental and copy.incremental.column):
        return
    if copy.target.mode != "merge":
        raise ValueError("A new parent may have old records, so `incremental` needs `mode: merge` here.")
    keys = (*list_references(source.path or "", source.http), *parent.columns)
    is_parents = fold_name(copy.incremental.column) in {fold_name(name_parent_column(key)) for key in keys}
    if parent.since_parameter and not is_parents:
        raise ValueError(
            "The parent's `since_parameter` needs a cursor of the parent's. Add its key to the parent's "
            "`columns`, and follow it as in `column: _parent_updated_at`."
        )
    if is_parents and source.http and source.http.since_parameter:
        raise ValueError("The cursor is the parent's, so `since_parameter` belongs in the parent's `http`.")
