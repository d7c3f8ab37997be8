"""The keys that say how to ask a web service for all of its pages."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, JsonValue, model_validator

from apps.engine.definition.base import Names, Spec, Text
from apps.engine.definition.http import ANY_CASE, HeaderName, Value, check_headers

WAYS = ("next", "cursor", "page_parameter", "offset_parameter", "one_page")
NEEDS = {"cursor_parameter": "cursor", "first_page": "page_parameter", "limit_parameter": "limit"}


class PagingSpec(Spec):
    """How to ask for pages of JSON. Unless a key here says how pages follow, Link headers lead on."""

    model_config = ConfigDict(serialize_by_alias=True, populate_by_name=True)

    query: dict[str, Value | list[Value]] = Field({}, max_length=100)
    """Added to the URL, escaped."""
    headers: dict[HeaderName, Value] = Field({}, max_length=100)
    """Sent with each request. A secret one belongs on the connection."""
    method: Annotated[Literal["GET", "POST"] | None, ANY_CASE] = None
    """POST if there is `json` or `form`, and otherwise GET."""
    json_: JsonValue = Field(None, alias="json")
    """Sent as a JSON body. A paging parameter named like `body.variables.after` is set in it."""
    form: dict[str, Value | list[Value]] | None = Field(None, max_length=100)
    """Sent as a form's body. A paging parameter named like `body.offset` is set in it."""
    next: Text | None = None
    """The key or header that holds the next page's URL, such as `links.next`."""
    cursor: Text | None = None
    """The key or header that holds the next cursor: `meta.cursor`, or `data.-1.id` for the last id."""
    cursor_parameter: Text = "cursor"
    """The parameter that takes that cursor."""
    page_parameter: Text | None = None
    """The parameter that takes a page's number. The first empty page is the end."""
    first_page: int = Field(1, ge=0)
    """The number of the first page."""
    offset_parameter: Text | None = None
    """The parameter that takes the number of records to skip. The first empty page is the end."""
    limit: int | None = Field(None, ge=1, le=1_000_000)
    """How many records to ask for in a page. The service may return fewer."""
    limit_parameter: Text = "limit"
    """The parameter that takes that number."""
    one_page: bool = False
    """Read the first answer only, even if it says that there is more."""
    key: Names = ()
    """The keys that identify a record. One that comes twice is then loaded once, as it came last."""
    allow_repeats: bool = False
    """Load equal records on different pages, rather than take them for pages that overlap."""
    check_total: bool = True
    """Fail if the records do not add up to a stated total, or the last page seems to promise more."""
    since_parameter: Text | None = None
    """The parameter that takes the lowest value that an incremental copy still needs."""
    max_pages: int = Field(10_000, ge=1, le=1_000_000)
    """With more pages than this, the step fails and loads nothing."""

    @model_validator(mode="after")
    def check_one_way(self) -> Self:
        ways = [name for name in WAYS if getattr(self, name)]
        if len(ways) > 1:
            raise ValueError(f"Pages follow in one way. Keep only one of `{'` and `'.join(ways)}`.")
        for option, needed in NEEDS.items():
            if not getattr(self, needed) and getattr(self, option) != PagingSpec.model_fields[option].default:
                raise ValueError(f"`{option}` needs `{needed}`.")
        if self.key and self.allow_repeats:
            raise ValueError("`key` leaves repeated records out, and `allow_repeats` loads them. Keep one.")
        return self

    @model_validator(mode="after")
    def check_request(self) -> Self:
        if self.json_ is not None and self.form is not None:
            raise ValueError("Give `json` or `form`, not both.")
        if self.method == "GET" and (self.json_ is not None or self.form is not None):
            raise ValueError("A GET has no body. Remove `method`, or put the values in `query`.")
        if not isinstance(self.json_, dict | list | None):
            raise ValueError("`json` takes a mapping or a list. Write it as YAML, with no quotes around it.")
        check_headers(self.headers)
        if "authorization" in map(str.lower, self.headers):
            raise ValueError("Every viewer could read this Authorization header. Put it on the connection.")
        return self

    @property
    def counts_pages(self) -> bool:
        """Whether Towpath works out the next page by itself, and so goes on until one is empty."""
        return bool(self.page_parameter or self.offset_parameter)
