"""The keys that say how to ask a web service for all of its pages."""

from typing import Self

from pydantic import Field, model_validator

from apps.engine.definition.base import Spec, Text


class PagingSpec(Spec):
    """How to ask for pages of JSON. Without `next`, `cursor` or `page_parameter`, Link headers lead on."""

    query: dict[str, str | list[str]] = Field({}, max_length=100)
    """Added to the URL, escaped."""
    next: Text | None = None
    """The key that holds the next page's URL, such as `links.next`."""
    cursor: Text | None = None
    """The key that holds the next page's cursor, such as `meta.next_cursor`."""
    cursor_parameter: Text = "cursor"
    """The query parameter that takes that cursor."""
    page_parameter: Text | None = None
    """The query parameter that takes a page's number. The first empty page is the end."""
    first_page: int = Field(1, ge=0)
    """The number of the first page."""
    one_page: bool = False
    """Read the first answer only, even if it says that there is more."""
    since_parameter: Text | None = None
    """The query parameter that takes the lowest value that an incremental copy still needs."""
    max_pages: int = Field(10_000, ge=1, le=1_000_000)
    """With more pages than this, the step fails and loads nothing."""

    @model_validator(mode="after")
    def check_one_way(self) -> Self:
        ways = [name for name in ("next", "cursor", "page_parameter", "one_page") if getattr(self, name)]
        if len(ways) > 1:
            raise ValueError(f"Pages follow in one way. Keep only one of `{'` and `'.join(ways)}`.")
        for option, needed in (("cursor_parameter", "cursor"), ("first_page", "page_parameter")):
            if needed not in ways and getattr(self, option) != PagingSpec.model_fields[option].default:
                raise ValueError(f"`{option}` needs `{needed}`.")
        return self
