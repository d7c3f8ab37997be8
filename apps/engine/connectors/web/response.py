"""One page of a web service: its records, and what its other keys and headers say about further pages.

No two services use the same names, so a name is classified by its words: `hasMore`, `has_more` and the
header `X-Has-More` are all the same signal.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import Any

import httpx
import msgspec

from apps.engine.formats.read.jsondocument import TOP
from apps.engine.values.json_items import normalize_nested
from apps.engine.values.json_marks import mark_too_deep, pack_texts
from apps.engine.values.json_text import JsonObject, dump

MISSING = object()
MAX_DEPTH = 5
MAX_NAME_LENGTH = 80
# Socrata stops at this many records by default, and only a header identifies a Socrata server.
SOCRATA_HEADER, SOCRATA_LIMIT = "X-SODA2-Fields", 1000


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


MORE = _words("more next truncated exceeded continue continuation")
LAST = _words("last end final")
DONE = _words("done complete finished")
PARTIAL = _words("incomplete partial timed timeout")
CURSOR = _words("cursor continuation continue scroll bookmark marker locator resumption evaluated")
POSITION = _words("page offset skip start")
COUNT = _words("total count num nb number found matched matches hits")
SIZE = _words("limit per size len max top take first rows length count")
NOUNS = _words("records record results result items item rows row entries elements objects features docs")
# Words that do not change a name's meaning.
PLAIN = NOUNS.union(
    _words("has is of at to in out x odata pagination paging current data value stream transfer available"),
    _words("url uri link href token key id index str after batch set pages remaining filtered all"),
)
KNOWN = PLAIN.union(MORE, LAST, DONE, PARTIAL, CURSOR, POSITION, COUNT, SIZE)
# A name with one of these words is not about paging, and neither is anything nested under it.
UNRELATED = _words(
    "prev previous before sync delta shards clusters aggregations facets facet rate ratelimit quota usage "
    "credits retry"
)
NO_ERROR = re.compile(
    rf"0|ok|false|none|null|success|no (more |matching )?(errors?|data|{'|'.join(NOUNS)})( found)?\.?", re.I
)
UNITS = _words("ms seconds bytes cents")
_KNOWN_WORD = re.compile("|".join(sorted(KNOWN, key=len, reverse=True)))


class Signal(Enum):
    MORE = auto()  # has_more: true
    NO_MORE = auto()  # has_more: false
    PARTIAL = auto()  # timed_out: true
    NEXT = auto()  # next: "/orders?page=2"
    NO_NEXT = auto()  # next: null
    CURSOR = auto()  # cursor: "abc", which some services send on the last page too
    POSITION = auto()  # page: 1
    SIZE = auto()  # limit: 100
    TOTAL = auto()  # total: 250
    COUNT = auto()  # count: 250, which some services use for the records of this page
    PAGES = auto()  # total_pages: 3


@dataclass(frozen=True)
class PagingField:
    signal: Signal
    name: str
    value: Any


class Page:
    def __init__(
        self,
        url: httpx.URL,
        response: httpx.Response,
        body: Any,
        records_key: str | None,
        sent: Sequence[tuple[str, str]] | None = None,
    ) -> None:
        """`sent` lists the request's parameters, where the URL does not have them all."""
        self.url, self.response, self.body = url, response, body
        self._sent = url.params.multi_items() if sent is None else sent
        if records_key == TOP:  # The whole answer is one record, so none of its keys is about paging.
            self.body, records_key = [body] if isinstance(body, JsonObject) else body, None
        self._records_key = records_key
        self.found = look_up(body, records_key) if records_key and body is not None else self.body
        self.records: list[JsonObject] = self.found if type(self.found) is list else []
        # Recognize total_orders as the record count of /orders.
        nouns = split_words(records_key or "") | split_words(url.path.rstrip("/").rpartition("/")[2])
        self._nouns = (nouns | {noun.removesuffix("s") for noun in nouns}) - KNOWN
        self.fields = [*self._read_body(), *self._read_headers()]
        # Beside a limit, `size` is the number of records.
        if sum(field.signal is Signal.SIZE for field in self.fields) > 1:
            self.fields = [field for field in self.fields if field.name.rpartition(".")[2] != "size"]

    def dump_records(self) -> list[str]:
        """Return each record as a line of JSON. Where they can be, the lines are cut out of the answer."""
        if set(map(type, self.records)) == {JsonObject}:
            # msgspec refuses NaN, any encoding but UTF-8, and a record that is not in an array.
            with suppress(msgspec.DecodeError, TypeError, UnicodeError):
                text = msgspec.Raw(self.response.content)
                found = look_up(text, self._records_key) if self._records_key else text
                texts = pack_texts(msgspec.json.decode(found, type=list[msgspec.Raw]))
                if not mark_too_deep(texts).any():
                    return list(normalize_nested(texts).to_pylist())
        return [*map(dump, self.records)]

    def find(self, *signals: Signal) -> PagingField | None:
        return next((field for signal in signals for field in self.fields if field.signal is signal), None)

    def get(self, name: str) -> Any:
        """Return the value under a key in the body, or else the header of that name."""
        value = look_up(self.body, name)
        if (value is MISSING or self.body is None) and name.isascii() and name in self.response.headers:
            return None if (text := self.response.headers[name]) == "null" else text
        return value

    @property
    def next_link(self) -> str | None:
        for link in self.response.links.values():
            # Sentry always sends a next link, and says in `results` whether that page has records.
            if "next" in link.get("rel", "").lower().split() and link.get("results") != "false":
                return link["url"]
        return None

    def find_error(self) -> str | None:
        """Return the key that reports a failure. Some services fill it on success, or with "No records"."""
        for name, value in walk(self.body):
            key = name.partition(".")[0]
            if key in ("error", "errors") and value and not NO_ERROR.fullmatch(str(value)):
                return key
        return None

    def list_graphql_errors(self) -> list[JsonObject]:
        errors = look_up(self.body, "errors")
        return [one for one in errors if isinstance(one, JsonObject)] if type(errors) is list else []

    def find_full(self) -> str | None:
        """Return the name of the page size field or parameter, if the page has just that many records."""
        sizes = {field.name: field.value for field in self.fields if field.signal is Signal.SIZE}
        for name, text in self._sent:
            if (words := split_words(_strip_place(name))) & SIZE and words <= KNOWN:
                sizes[name] = _to_number(text)
        if not sizes and SOCRATA_HEADER in self.response.headers:
            sizes["$limit"] = SOCRATA_LIMIT
        return next((name for name, size in sizes.items() if size and size == len(self.records)), None)

    def _read_body(self) -> Iterator[PagingField]:
        sent = {_strip_place(name) for name, _ in self._sent}
        for name, value in walk(self.body):
            if value is self.found and type(value) is list:
                continue
            # Some services echo the request's parameters, as in filters: {done: false}.
            if type(value) is bool and name.rpartition(".")[2] in sent:
                continue
            *outer, words = (split_words(part) for part in name.split("."))
            if any(part & UNRELATED for part in outer):
                continue
            # As in next: {href: ...} and total: {value: ...}.
            if outer and words <= KNOWN and outer[-1] in ({"next"}, {"next", "page"}, {"total"}, {"pages"}):
                words |= outer[-1] if words <= PLAIN | COUNT or "next" in outer[-1] else set()
            if field := self._classify(name, words, value):
                yield field
            elif value and any(part & CURSOR for part in outer) and not words & UNRELATED:
                yield PagingField(Signal.CURSOR, name[:MAX_NAME_LENGTH], value)

    def _read_headers(self) -> Iterator[PagingField]:
        for name, text in self.response.headers.items():
            words = split_words(name)
            if name.startswith("x-") and words & {"total", "next", "more", "pages"} and not words & UNRELATED:
                words -= split_words(name.split("-")[1]) - KNOWN  # The vendor, as in X-WP-Total.
            if (words <= KNOWN or words & CURSOR) and (field := self._classify(name, words, text)):
                yield field
        if found := re.fullmatch(
            r"(?!bytes).*/(\d{1,18}|\*)", self.response.headers.get("Content-Range", "")
        ):
            total = _to_number(found[1])
            yield PagingField(Signal.POSITION if total is None else Signal.TOTAL, "Content-Range", total)
        if self.response.status_code == 206:
            yield PagingField(Signal.POSITION, "the status 206", None)
        if self.next_link:
            yield PagingField(Signal.NEXT, "Link", None)
        elif any(link.get("results") == "false" for link in self.response.links.values()):
            yield PagingField(Signal.NO_NEXT, "Link", None)
        elif last := self.response.links.get("last"):
            # GitLab sends both links when there is only one page.
            is_only = last["url"] == self.response.links.get("first", {}).get("url")
            yield PagingField(Signal.NO_NEXT if is_only else Signal.POSITION, "Link", None)

    def _classify(self, name: str, words: frozenset[str], value: Any) -> PagingField | None:
        words -= self._nouns
        if not words or words & UNRELATED:
            return None
        if type(value) is str:
            value = {"true": True, "false": False, "null": None}.get(value.lower(), value)
        if (number := _to_number(value)) is not None:
            value = bool(number) if words & {"has", "is"} else number
        if type(value) is bool:
            signal = _classify_flag(words, value)
        else:
            signal = _classify_known(words, value) if words <= KNOWN else _classify_unknown(words, value)
        return PagingField(signal, name[:MAX_NAME_LENGTH], value) if signal else None


def _strip_place(parameter: str) -> str:
    return parameter.rpartition(".")[2] if parameter.startswith("body.") else parameter


def _classify_flag(words: frozenset[str], value: bool) -> Signal | None:
    if not words <= KNOWN:
        return Signal.MORE if value and words & {"more", "truncated"} else None
    if words & PARTIAL:
        return Signal.PARTIAL if value else None
    if words & MORE:
        return Signal.MORE if value else Signal.NO_MORE
    if words & LAST:
        return Signal.NO_MORE if value else Signal.MORE
    return Signal.MORE if words & DONE and not value else None


def _classify_known(words: frozenset[str], value: Any) -> Signal | None:
    is_number, is_set = type(value) is int, bool(value) and value != -1
    if words & {"next", "more"}:
        return Signal.NEXT if is_set else Signal.NO_NEXT
    if is_number and not words & CURSOR:
        if "remaining" in words:
            return Signal.MORE if value > 0 else None
        if (
            "per" in words
            or words & {"limit", "max"}
            or words - PLAIN in ({"size"}, {"page", "size"}, {"page", "len"})
        ):
            return Signal.SIZE
        if "pages" in words or words - PLAIN in ({"page", "count"}, {"page", "total"}, {"page", "last"}):
            return Signal.PAGES
        if words & POSITION:
            return Signal.POSITION
        if words & {"total", "found", "matched", "hits"}:
            return Signal.TOTAL
        if words & COUNT - {"number"} or ("number" in words and words & NOUNS):
            return Signal.COUNT
    is_cursor = words & (CURSOR | {"token", "after", "offset"}) or ("last" in words and words & {"id", "key"})
    return Signal.CURSOR if is_cursor and is_set else None


def _classify_unknown(words: frozenset[str], value: Any) -> Signal | None:
    if words & (CURSOR | {"next"}) or words >= {"page", "token"}:
        # A date is more likely to be something like next_update than a cursor.
        is_date = type(value) is str and re.match(r"\d{4}-\d\d-\d\d", value) and not words & CURSOR
        return Signal.CURSOR if value and not is_date else None
    is_plural = all(word.endswith("s") and word not in UNITS for word in words - KNOWN)
    return Signal.COUNT if type(value) is int and "total" in words and is_plural else None


def _to_number(value: Any) -> int | None:
    if type(value) is str and re.fullmatch(r"-?[0-9]{1,18}", value):
        return int(value)
    return value if type(value) is int else None


@lru_cache(maxsize=4096)
def split_words(name: str) -> frozenset[str]:
    """Split a name such as totalPages, total_pages or totalpages into its words."""
    words: set[str] = set()
    for word in map(str.lower, re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name[:MAX_NAME_LENGTH])):
        parts = _KNOWN_WORD.findall(word)
        words.update(parts if "".join(parts) == word else [word])
    return frozenset(words)


def _list_members(value: Any) -> list[tuple[str, Any]]:
    """Return an object's members. An array of links, each with a `rel`, counts as an object of URLs."""
    if isinstance(value, JsonObject):
        return value
    if isinstance(value, msgspec.Raw):
        return list(msgspec.json.decode(value, type=dict[str, msgspec.Raw]).items())
    if not (isinstance(value, list) and value and isinstance(value[0], JsonObject)):
        return []
    links = (dict(item) for item in value if isinstance(item, JsonObject))
    pairs = ((link.get("rel") or link.get("relation"), link.get("href") or link.get("url")) for link in links)
    return [(rel, url) for rel, url in pairs if type(rel) is str]


def look_up(value: Any, key: str) -> Any:
    """Return the value at a dotted path. A key that itself has a dot, such as @odata.nextLink, wins.

    In an array, -1 is the last item.
    """
    if value is None:
        return None
    head, dot, rest = key.partition(".")
    if type(value) is list and head == "-1":
        members = {head: value[-1] if value else None}
    else:
        members = dict(_list_members(value))
    if key in members or not dot:
        return members.get(key, MISSING)
    return look_up(members.get(head, MISSING), rest)


def walk(body: Any, prefix: str = "", depth: int = MAX_DEPTH) -> Iterator[tuple[str, Any]]:
    """Yield the dotted keys and the values of a response, without descending into arrays of records."""
    if not depth or not (prefix or isinstance(body, JsonObject)):
        return
    for key, item in _list_members(body):
        is_nested = isinstance(item, JsonObject) or ("link" in key.lower() and _list_members(item))
        if is_nested and item:
            yield from walk(item, f"{prefix}{key}.", depth - 1)
        else:
            yield prefix + key, item
