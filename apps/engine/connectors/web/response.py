"""One answer of a web service: its records, and what its other keys and headers say about further pages.

No two services use the same names, so a name is judged by its words: `hasMore`, `has_more` and the header
`X-Has-More` are all the same sign.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import Any

import httpx

from apps.engine.formats.read.records import Members

MISSING = object()
MAX_DEPTH = 5
MAX_NAME_LENGTH = 80
# Socrata cuts an answer here unless it is asked for more, and only its headers tell that it is Socrata.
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
# Words that leave a name's meaning as it is.
PLAIN = NOUNS.union(
    _words("has is of at to in out x odata pagination paging current data value stream transfer available"),
    _words("url uri link href token key id index str after batch set pages remaining filtered all"),
)
KNOWN = PLAIN.union(MORE, LAST, DONE, PARTIAL, CURSOR, POSITION, COUNT, SIZE)
# Names with these words are about something else than the records that follow, and so is all under them.
UNRELATED = _words(
    "prev previous before sync delta shards clusters aggregations facets facet rate ratelimit quota usage "
    "credits retry"
)
NO_ERROR = re.compile(
    rf"0|ok|false|none|null|success|no (more |matching )?(errors?|data|{'|'.join(NOUNS)})( found)?\.?", re.I
)
UNITS = _words("ms seconds bytes cents")
_GLUED = re.compile("|".join(sorted(KNOWN, key=len, reverse=True)))


class Sign(Enum):
    MORE = auto()  # has_more: true
    NO_MORE = auto()  # has_more: false
    PARTIAL = auto()  # timed_out: true
    NEXT = auto()  # next: "/orders?page=2"
    NO_NEXT = auto()  # next: null
    CURSOR = auto()  # cursor: "abc", which some services give on the last page too
    POSITION = auto()  # page: 1
    SIZE = auto()  # limit: 100
    TOTAL = auto()  # total: 250
    COUNT = auto()  # count: 250, which some services use for the records of this page
    PAGES = auto()  # total_pages: 3


@dataclass(frozen=True)
class Hint:
    sign: Sign
    name: str
    value: Any


class Answer:
    def __init__(self, url: httpx.URL, response: httpx.Response, body: Any, records_key: str | None) -> None:
        self.url, self.response, self.body = url, response, body
        self.found = look_up(body, records_key) if records_key and body is not None else body
        self.records: list[Members] = self.found if type(self.found) is list else []
        # So that total_orders counts the records of /orders.
        nouns = split_words(records_key or "") | split_words(url.path.rstrip("/").rpartition("/")[2])
        self._nouns = (nouns | {noun.removesuffix("s") for noun in nouns}) - KNOWN
        self.hints = [*self._read_body(), *self._read_headers()]
        # Beside a limit, `size` is the number of records.
        if sum(hint.sign is Sign.SIZE for hint in self.hints) > 1:
            self.hints = [hint for hint in self.hints if hint.name.rpartition(".")[2] != "size"]

    def find(self, *signs: Sign) -> Hint | None:
        return next((hint for sign in signs for hint in self.hints if hint.sign is sign), None)

    def get(self, name: str) -> Any:
        """The value under a key, or else that of the header with this name."""
        value = look_up(self.body, name)
        if (value is MISSING or self.body is None) and name.isascii() and name in self.response.headers:
            return None if (text := self.response.headers[name]) == "null" else text
        return value

    @property
    def next_link(self) -> str | None:
        for link in self.response.links.values():
            # Sentry always gives a link, and says beside it whether it leads to anything.
            if "next" in link.get("rel", "").lower().split() and link.get("results") != "false":
                return link["url"]
        return None

    def find_error(self) -> str | None:
        """The key that reports a failure. Some services fill it on success too, or to say "No records"."""
        for name, value in walk(self.body):
            key = name.partition(".")[0]
            if key in ("error", "errors") and value and not NO_ERROR.fullmatch(str(value)):
                return key
        return None

    def find_full(self) -> str | None:
        """What set the page's size, if the page holds just that many records."""
        sizes = {hint.name: hint.value for hint in self.hints if hint.sign is Sign.SIZE}
        for name, text in self.url.params.multi_items():
            if (words := split_words(name)) & SIZE and words <= KNOWN:
                sizes[name] = _to_number(text)
        if not sizes and SOCRATA_HEADER in self.response.headers:
            sizes["$limit"] = SOCRATA_LIMIT
        return next((name for name, size in sizes.items() if size and size == len(self.records)), None)

    def _read_body(self) -> Iterator[Hint]:
        for name, value in walk(self.body):
            if value is self.found and type(value) is list:
                continue
            # Some services repeat what they were asked, as in filters: {done: false}.
            if type(value) is bool and name.rpartition(".")[2] in self.url.params:
                continue
            *outer, words = (split_words(part) for part in name.split("."))
            if any(part & UNRELATED for part in outer):
                continue
            # As in next: {href: ...} and total: {value: ...}.
            if outer and words <= KNOWN and outer[-1] in ({"next"}, {"next", "page"}, {"total"}, {"pages"}):
                words |= outer[-1] if words <= PLAIN | COUNT or "next" in outer[-1] else set()
            if hint := self._judge(name, words, value):
                yield hint
            elif value and any(part & CURSOR for part in outer) and not words & UNRELATED:
                yield Hint(Sign.CURSOR, name[:MAX_NAME_LENGTH], value)

    def _read_headers(self) -> Iterator[Hint]:
        for name, text in self.response.headers.items():
            words = split_words(name)
            if name.startswith("x-") and words & {"total", "next", "more", "pages"} and not words & UNRELATED:
                words -= split_words(name.split("-")[1]) - KNOWN  # The vendor, as in X-WP-Total.
            if (words <= KNOWN or words & CURSOR) and (hint := self._judge(name, words, text)):
                yield hint
        if found := re.fullmatch(
            r"(?!bytes).*/(\d{1,18}|\*)", self.response.headers.get("Content-Range", "")
        ):
            total = _to_number(found[1])
            yield Hint(Sign.POSITION if total is None else Sign.TOTAL, "Content-Range", total)
        if self.response.status_code == 206:
            yield Hint(Sign.POSITION, "the status 206", None)
        if self.next_link:
            yield Hint(Sign.NEXT, "Link", None)
        elif any(link.get("results") == "false" for link in self.response.links.values()):
            yield Hint(Sign.NO_NEXT, "Link", None)
        elif last := self.response.links.get("last"):
            # GitLab gives both links on an only page.
            is_only = last["url"] == self.response.links.get("first", {}).get("url")
            yield Hint(Sign.NO_NEXT if is_only else Sign.POSITION, "Link", None)

    def _judge(self, name: str, words: frozenset[str], value: Any) -> Hint | None:
        words -= self._nouns
        if not words or words & UNRELATED:
            return None
        if type(value) is str:
            value = {"true": True, "false": False, "null": None}.get(value.lower(), value)
        if (number := _to_number(value)) is not None:
            value = bool(number) if words & {"has", "is"} else number
        if type(value) is bool:
            sign = _judge_flag(words, value)
        else:
            sign = _judge_known(words, value) if words <= KNOWN else _judge_unknown(words, value)
        return Hint(sign, name[:MAX_NAME_LENGTH], value) if sign else None


def _judge_flag(words: frozenset[str], value: bool) -> Sign | None:
    if not words <= KNOWN:
        return Sign.MORE if value and words & {"more", "truncated"} else None
    if words & PARTIAL:
        return Sign.PARTIAL if value else None
    if words & MORE:
        return Sign.MORE if value else Sign.NO_MORE
    if words & LAST:
        return Sign.NO_MORE if value else Sign.MORE
    return Sign.MORE if words & DONE and not value else None


def _judge_known(words: frozenset[str], value: Any) -> Sign | None:
    is_number, is_set = type(value) is int, bool(value) and value != -1
    if words & {"next", "more"}:
        return Sign.NEXT if is_set else Sign.NO_NEXT
    if is_number and not words & CURSOR:
        if "remaining" in words:
            return Sign.MORE if value > 0 else None
        if (
            "per" in words
            or words & {"limit", "max"}
            or words - PLAIN in ({"size"}, {"page", "size"}, {"page", "len"})
        ):
            return Sign.SIZE
        if "pages" in words or words - PLAIN in ({"page", "count"}, {"page", "total"}, {"page", "last"}):
            return Sign.PAGES
        if words & POSITION:
            return Sign.POSITION
        if words & {"total", "found", "matched", "hits"}:
            return Sign.TOTAL
        if words & COUNT - {"number"} or ("number" in words and words & NOUNS):
            return Sign.COUNT
    is_cursor = words & (CURSOR | {"token", "after", "offset"}) or ("last" in words and words & {"id", "key"})
    return Sign.CURSOR if is_cursor and is_set else None


def _judge_unknown(words: frozenset[str], value: Any) -> Sign | None:
    if words & (CURSOR | {"next"}) or words >= {"page", "token"}:
        # A date is more likely to be next_update than a place to go on from.
        is_date = type(value) is str and re.match(r"\d{4}-\d\d-\d\d", value) and not words & CURSOR
        return Sign.CURSOR if value and not is_date else None
    is_plural = all(word.endswith("s") and word not in UNITS for word in words - KNOWN)
    return Sign.COUNT if type(value) is int and "total" in words and is_plural else None


def _to_number(value: Any) -> int | None:
    if type(value) is str and re.fullmatch(r"-?[0-9]{1,18}", value):
        return int(value)
    return value if type(value) is int else None


@lru_cache(maxsize=4096)
def split_words(name: str) -> frozenset[str]:
    """The words of totalPages, total_pages or totalpages."""
    words: set[str] = set()
    for word in map(str.lower, re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name[:MAX_NAME_LENGTH])):
        parts = _GLUED.findall(word)
        words.update(parts if "".join(parts) == word else [word])
    return frozenset(words)


def _list_members(value: Any) -> list[tuple[str, Any]]:
    """An object's members. An array of links, each with a `rel`, counts as an object of their URLs."""
    if isinstance(value, Members):
        return value
    if not (isinstance(value, list) and value and isinstance(value[0], Members)):
        return []
    links = (dict(item) for item in value if isinstance(item, Members))
    pairs = ((link.get("rel") or link.get("relation"), link.get("href") or link.get("url")) for link in links)
    return [(rel, url) for rel, url in pairs if type(rel) is str]


def look_up(value: Any, key: str) -> Any:
    """A dot leads into an object, unless a key has that very name, as @odata.nextLink does.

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
    """What an answer holds outside its arrays of records, by dotted key."""
    if not depth or not (prefix or isinstance(body, Members)):
        return
    for key, item in _list_members(body):
        is_nested = isinstance(item, Members) or ("link" in key.lower() and _list_members(item))
        if is_nested and item:
            yield from walk(item, f"{prefix}{key}.", depth - 1)
        else:
            yield prefix + key, item
