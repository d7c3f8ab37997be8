"""Works out from real responses where a web service keeps its records, and how its pages follow."""

import re
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from typing import Any

from apps.engine.connectors.web.last_page import says_last
from apps.engine.connectors.web.pagination import Pager, StatusError
from apps.engine.connectors.web.parents import GONE, ParentRequests
from apps.engine.connectors.web.record_hashes import IDS, ReadStats
from apps.engine.connectors.web.response import (
    CURSOR,
    MISSING,
    NOUNS,
    Page,
    Signal,
    look_up,
    split_words,
    walk,
)
from apps.engine.definition.copy import SourceSpec
from apps.engine.definition.pagination import WAYS, PagingSpec
from apps.engine.errors import StepError
from apps.engine.formats.read.jsondocument import TOP
from apps.engine.values.json_text import JsonObject, dump
from apps.engine.webclient import WebClient

Paging = dict[str, str | int | bool]  # keys under `http`

MAX_TRIES = 16
TRY_SECONDS = 7  # after which no other way is tried, since someone is waiting
USUAL_ARRAYS = NOUNS | {"data", "value", "values", "hits", "edges", "nodes", "content", "list"}
OTHER_ARRAYS = frozenset({"errors", "warnings", "links", "included", "facets", "columns", "fields"})
CURSOR_PARAMETERS = ("cursor", "after", "page_token", "pageToken", "start_cursor")


@dataclass
class Suggestion:
    """What the source lacks. `note` says what was found, and is empty if the first request failed."""

    records: str | None = None
    paging: Paging = field(default_factory=dict)
    note: str = ""
    is_checked: bool = False  # a second page came, with other records than the first


def suggest(client: WebClient, source: SourceSpec) -> Suggestion:
    try:
        return _choose_request(client, source).suggest()
    except StepError:
        return Suggestion()  # The preview says what is wrong.


def _choose_request(client: WebClient, source: SourceSpec) -> "_Probe":
    """Of the first few parents, take the one that is likeliest to have a second page."""
    if not source.parent:
        return _Probe(client, source)
    requests, probes, began = ParentRequests(client, source, sample_rows=1), [], time.monotonic()
    with closing(requests.list_parents()) as parents:
        for parent in parents:
            try:
                probes.append(_Probe(client, requests.make_request(parent)))
            except StatusError as error:
                if error.status not in GONE:
                    raise
            if time.monotonic() > began + TRY_SECONDS / 2:
                break
    if not probes:
        raise StepError("no_records", "No parent has an answer.")
    best = max(probes, key=lambda probe: (probe.has_more, not probe.is_last, len(probe.page.records)))
    best.began = began
    return best


class _Probe:
    def __init__(self, client: WebClient, source: SourceSpec) -> None:
        self.client, self.source, self.began = client, source, time.monotonic()
        self.http = source.http or PagingSpec()
        plain = self.http.model_copy(update=dict.fromkeys(WAYS) | {"one_page": True, "key": ()})
        pager = Pager(client, source.model_copy(update={"records": TOP, "http": plain}), None)
        next(pager.read())
        assert pager.page
        self.request, response = pager.first, pager.page.response
        body = pager.page.records[0] if response.text.lstrip("\ufeff \t\r\n")[:1] == "{" else pager.page.body
        self.records = source.records or _find_records(body, source.path or "")
        self.page = Page(pager.page.url, response, body, self.records, self.request.list_parameters())
        if not all(isinstance(record, JsonObject) for record in self.page.records):
            raise StepError("not_a_record", "`records` names an array of plain values.")
        self.ids = _identify(self.page.records)

    @property
    def has_more(self) -> bool:
        return bool(self.page.next_link or self.page.find(Signal.MORE, Signal.NEXT))

    @cached_property
    def is_last(self) -> bool:
        stats = ReadStats(())
        stats.add(1, self.page, self.page.dump_records())
        return says_last(self.page, stats, 1)

    def suggest(self) -> Suggestion:
        found = Suggestion(self.records)
        if self.records == TOP or isinstance(self.page.found, JsonObject):
            is_set = self.records == TOP or any(getattr(self.http, way) for way in WAYS)
            found.paging = {} if is_set else {"one_page": True}
            found.note = "The response is one record."
            return found
        if self.http.one_page:
            outcome = "Only the first page is read."
        elif any(getattr(self.http, way) for way in WAYS) or self.page.next_link:
            outcome = self._check_given(found)
        else:
            outcome = self._search(found)
        place = f"under `{self.records}`" if self.records else "in the response"
        found.note = f"The first page has {_count(len(self.page.records))} {place}. {outcome}"
        return found

    def _check_given(self, found: Suggestion) -> str:
        way = _describe(self.http.model_dump(include={*WAYS, "cursor_parameter"}))
        if (count := self._try({})) is None:
            return f"Following {way} did not lead to a second page of other records."
        found.is_checked = bool(count)
        return _report(way, count)

    def _search(self, found: Suggestion) -> str:
        if self.is_last and (ending := self._read_ending()):
            found.paging = ending
            return _report(_describe(ending), 0)
        for paging in islice(_drop_repeats(self._list_ways()), MAX_TRIES if self.page.records else 0):
            if time.monotonic() > self.began + TRY_SECONDS:
                break
            if (count := self._try(paging)) is None:
                continue
            if count or not found.paging:
                found.paging, found.is_checked = paging, bool(count)
            if count or self.is_last:
                return _report(_describe(paging), count)
        if found.paging and not self.page.find(Signal.MORE):
            return _report(_describe(found.paging), 0)
        found.paging = {}
        return "No usual way of paging led to a second page. If the service has one, set it in the options."

    def _try(self, paging: Paging) -> int | None:
        """Return the number of records on the second page, or None if this way of paging is wrong."""
        source = self.source.model_copy(
            update={"records": self.records, "http": self.http.model_copy(update=paging)}
        )
        try:
            first, *rest = (
                _identify(records) for records, _ in islice(Pager(self.client, source, None).read(), 2)
            )
        except StepError:
            return None
        if first and not rest and source.http and source.http.counts_pages:
            return None  # The page after the last was the same again, so the parameter is ignored.
        second = rest[0] if rest else set()
        # A first page that is not the plain request's would leave that one's records out.
        is_same_start = 2 * len(first & self.ids) >= min(len(first), len(self.ids)) and bool(first) == bool(
            self.ids
        )
        return (
            len(second) if is_same_start and 2 * len(first & second) <= len(second) - bool(second) else None
        )

    def _read_ending(self) -> Paging:
        """Return the paging that a field such as `next: null` points to."""
        for one in self.page.fields:
            if one.signal is Signal.NO_NEXT and look_up(self.page.body, one.name) is not MISSING:
                if split_words(one.name) & (CURSOR | {"token", "offset", "after"}):
                    return _by_cursor(one.name, self._place(_name_parameter(one.name))[0])
                if not split_words(one.name.rpartition(".")[2]) & {"page"}:
                    return {"next": one.name}
        return {}

    def _list_ways(self) -> Iterator[Paging]:
        """Yield the ways that the page's own fields point to, and then the usual ones."""
        fields = [one for one in self.page.fields if one.signal in (Signal.NEXT, Signal.CURSOR)]
        for one in sorted(
            fields, key=lambda one: (one.signal is not Signal.NEXT, "start" in one.name.lower())
        ):
            if type(one.value) is str and re.match(r"https?://|/\w+[/?]|\?", one.value):
                yield {"next": one.name}
                continue
            for name in (_name_parameter(one.name), *self._list_variables(), *CURSOR_PARAMETERS):
                yield from (_by_cursor(one.name, place) for place in self._place(name))
        echoed = [one.name.rpartition(".")[2] for one in self.page.fields if one.signal is Signal.POSITION]
        pages = [name for name in echoed if "page" in split_words(name)]
        offsets = [name for name in echoed if name not in pages and name.isidentifier()]
        by_page = (
            {"page_parameter": place} | start
            for name in (*pages, "page")
            for place in self._place(name)
            for start in ({}, {"first_page": 0})
        )
        by_offset = (
            {"offset_parameter": place}
            for name in (*offsets, "offset", "skip")
            for place in self._place(name)
        )
        ways: Any = chain(by_offset, by_page) if offsets else chain(by_page, by_offset)
        yield from chain(self._list_keysets(), ways) if self.page.find(Signal.MORE) else ways

    def _list_keysets(self) -> Iterator[Paging]:
        if look_up(self.page.records[-1], "id") is not MISSING:
            key = ".".join(filter(None, (self.records, "-1.id")))
            yield from (_by_cursor(key, self._place(name)[0]) for name in ("starting_after", "after"))

    def _list_variables(self) -> list[str]:
        """Return the variables that a GraphQL query passes as `after`."""
        query = dict(self.request.body)["query"] if self.request.is_graphql else ""
        return re.findall(r"\bafter\s*:\s*\$(\w+)", query)

    def _place(self, name: str) -> list[str]:
        """Return where a parameter may go, the likeliest place first."""
        if self.request.is_graphql:
            return [f"body.variables.{name}"]
        return [name] if self.request.body is None else [f"body.{name}", name]


def _find_records(body: Any, path: str) -> str | None:
    if not isinstance(body, JsonObject):
        return None
    nouns = split_words(path.rstrip("/").rpartition("/")[2])
    arrays = {
        key: (bool(split_words(key.rpartition(".")[2]) & (nouns | USUAL_ARRAYS)), len(value))
        for key, value in walk(body)
        if type(value) is list
        and all(isinstance(item, JsonObject) for item in value)
        and key.rpartition(".")[2].lower() not in OTHER_ARRAYS
    }
    wrapped = [key for key, value in body if isinstance(value, JsonObject) and _has_id(value)]
    if _has_id(body) and not any(split_words(key) & nouns for key in arrays):
        return TOP
    if len(body) == 1 and wrapped and not any(split_words(key.partition(".")[2]) & nouns for key in arrays):
        return wrapped[0]
    return max(arrays, key=arrays.__getitem__, default=TOP)


def _has_id(record: JsonObject) -> bool:
    return any(key.lower() in IDS for key, _ in record)


def _identify(records: list[JsonObject]) -> set[str]:
    """Return the records' ids where they have them, since other values may change between two requests."""
    return {dump(next((value for key, value in one if key.lower() in IDS), one)) for one in records}


def _name_parameter(field_name: str) -> str:
    """Return the parameter that a field suggests: pageToken for nextPageToken, and after for next.after."""
    name = re.sub(r"^(x-)?next[-_]?", "", field_name.rpartition(".")[2], flags=re.IGNORECASE) or "cursor"
    return name[0].lower() + name[1:]


def _by_cursor(key: str, parameter: str) -> Paging:
    return {"cursor": key} if parameter == "cursor" else {"cursor": key, "cursor_parameter": parameter}


def _drop_repeats(ways: Iterator[Paging]) -> Iterator[Paging]:
    seen = []
    for way in ways:
        if way not in seen:
            seen.append(way)
            yield way


def _describe(paging: dict[str, Any]) -> str:
    if key := paging.get("cursor"):
        return f"the cursor `{key}`, sent as `{paging.get('cursor_parameter', 'cursor')}`"
    for way, words in (
        ("next", "the URL"),
        ("page_parameter", "the page number"),
        ("offset_parameter", "the offset"),
    ):
        if paging.get(way):
            return f"{words} in `{paging[way]}`"
    return "the Link header"


def _count(records: int) -> str:
    return f"{records:,} {'record' if records == 1 else 'records'}"


def _report(way: str, count: int) -> str:
    if count:
        return f"Pages follow by {way}. That was checked: the second page has {_count(count)} more."
    return f"Pages seem to follow by {way}, but there is no second page to check that with."
