"""The definition of an http step."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    StringConstraints,
    field_validator,
    model_validator,
)

from apps.engine.definition.base import Name, StepSpec, Text
from apps.engine.web_credentials import HEADER_NAME, OWN_HEADERS

HeaderName = Annotated[str, StringConstraints(pattern=f"^{HEADER_NAME}$")]
# YAML reads a bare true or false as a flag, and a URL or a header takes only text.
Value = Annotated[
    str, BeforeValidator(lambda value: str(value).lower() if isinstance(value, bool) else value)
]
ANY_CASE = BeforeValidator(lambda method: method.upper() if isinstance(method, str) else method)


def check_headers(names: Iterable[str]) -> None:
    if own := sorted(name for name in names if name.lower() in OWN_HEADERS):
        raise ValueError(f"Towpath sets the header {own[0]} itself. Remove it.")


class HttpSpec(StepSpec):
    """Make one HTTP request."""

    model_config = ConfigDict(serialize_by_alias=True, populate_by_name=True)

    url: Text | None = None
    """The whole address, for a call that needs no credentials."""
    connection: Name | None = None
    """An http or https connection, which holds the base URL and the credentials."""
    path: str = ""
    """What follows the connection's base URL."""
    method: Annotated[Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"] | None, ANY_CASE] = None
    """Without it, POST where there is something to send, and otherwise GET."""
    query: dict[str, Value | list[Value]] = Field({}, max_length=100)
    """Added to the URL, escaped."""
    headers: dict[HeaderName, Value] = Field({}, max_length=100)
    json_: JsonValue = Field(None, alias="json")
    """Sent as JSON."""
    body: str | None = None
    """Sent as it is, in UTF-8."""
    expect: tuple[Annotated[int, Field(ge=200, le=599)], ...] = ()
    """The statuses that count as success. Without it, 200 to 299."""
    wait_seconds: float = Field(60, gt=0, le=3600)
    """How long the whole call may take."""

    @field_validator("expect", mode="before")
    @classmethod
    def _take_one(cls, expect: Any) -> Any:
        return [expect] if isinstance(expect, int | str) else expect

    @model_validator(mode="after")
    def _is_one_request(self) -> Self:
        if (self.url is None) == (self.connection is None):
            raise ValueError("An http step needs either a `url`, or a `connection` and a `path`.")
        if self.url and self.path:
            raise ValueError("`path` goes with a `connection`. Put it in the `url`.")
        if self.url and not self.url.lower().startswith(("http://", "https://", "{{")):
            raise ValueError("`url` must start with https:// or http://.")
        if self.url and "@" in self.url.partition("://")[2].partition("/")[0].partition("?")[0]:
            raise ValueError("`url` holds credentials, which every viewer could read. Use a `connection`.")
        if self.json_ is not None and self.body is not None:
            raise ValueError("Give `json` or `body`, not both.")
        check_headers(self.headers)
        return self
