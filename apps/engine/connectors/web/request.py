"""The request for one page, whose parameters are in its URL or its body."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, Self
from urllib.parse import urlencode

import httpx

from apps.engine.definition.pagination import PagingSpec
from apps.engine.errors import StepError
from apps.engine.values.json_text import JsonObject, dump
from apps.engine.webclient import Call

IN_BODY = "body."
GRAPHQL_NAMES = ("operationName", "variables")
NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")


@dataclass(frozen=True)
class PageRequest:
    url: httpx.URL
    method: str = "GET"
    body: Any = None  # parsed JSON, in which each object is a JsonObject. A form is one too.
    is_form: bool = False

    @classmethod
    def make(cls, url: httpx.URL, spec: PagingSpec) -> Self:
        given = spec.json_ if spec.form is None else spec.form
        body = json.loads(json.dumps(given), parse_float=Decimal, object_pairs_hook=JsonObject)
        method = spec.method or ("GET" if body is None else "POST")
        return cls(url.copy_merge_params(spec.query), method, body, spec.form is not None)

    @property
    def is_graphql(self) -> bool:
        """Whether it has a GraphQL query, in its body or URL, or names one that the service has stored."""
        members = dict(self.body) if isinstance(self.body, JsonObject) else {}
        has_query = isinstance(members.get("query"), str) or "{" in self.url.params.get("query", "")
        return has_query or any(name in members or name in self.url.params for name in GRAPHQL_NAMES)

    def is_in_json(self, name: str) -> bool:
        return self._is_in_body(name) and not self.is_form

    def list_parameters(self) -> list[tuple[str, str]]:
        """Return every value that is sent, as text, under the name that `set` takes."""
        in_body = ((name, value if type(value) is str else dump(value)) for name, value in _walk(self.body))
        return [*self.url.params.multi_items(), *in_body]

    def set(self, name: str, value: Any) -> Self:
        """Return the request with this value. In JSON it keeps its type."""
        if not self._is_in_body(name):
            return replace(self, url=self.url.copy_set_param(name, str(value)))
        key = name.removeprefix(IN_BODY)
        return replace(self, body=_put(self.body, [key] if self.is_form else key.split("."), value, name))

    def set_text(self, name: str, text: str) -> Self:
        """Like `set`, but digits become a number, unless the definition has a text in that place."""
        is_text = not self.is_in_json(name) or type(dict(_walk(self.body)).get(name)) is str
        return self.set(name, text if is_text or not NUMBER.fullmatch(text) else Decimal(text))

    def to_call(self, headers: Mapping[str, str]) -> Call:
        own, content = {"accept": "application/json"}, ""
        if self.is_form:
            own["content-type"] = "application/x-www-form-urlencoded"
            content = urlencode(self.body, doseq=True, errors="backslashreplace")
        elif self.body is not None:
            own["content-type"], content = "application/json", dump(self.body)
        own |= {name.lower(): value for name, value in headers.items()}
        encoded = content.encode(errors="backslashreplace")
        return Call(self.method, self.url, own, encoded, follow_redirects=False)

    def _is_in_body(self, name: str) -> bool:
        return self.body is not None and name.startswith(IN_BODY)


def _put(place: Any, keys: list[str], value: Any, name: str) -> Any:
    """Return a copy with the value at this path. Missing objects are made, and a number indexes an array."""
    if not keys:
        return value
    key, *rest = keys
    if place is None or isinstance(place, JsonObject):
        members = dict(place or ())
        return JsonObject({**members, key: _put(members.get(key), rest, value, name)}.items())
    if isinstance(place, list) and key in map(str, range(len(place))):
        return [_put(item, rest, value, name) if str(at) == key else item for at, item in enumerate(place)]
    raise StepError("bad_paging", f"{name} names no place in `json`, which has nothing that can hold {key}.")


def _walk(value: Any, name: str = "body") -> Iterator[tuple[str, Any]]:
    if isinstance(value, list):
        for key, item in value if isinstance(value, JsonObject) else enumerate(value):
            yield from _walk(item, f"{name}.{key}")
    elif value is not None:
        yield name, value
