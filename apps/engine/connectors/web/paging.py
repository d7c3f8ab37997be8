"""Follows a web service from page to page. Messages quote no URL or answer, since either may hold a key."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from email.utils import parsedate_to_datetime
from hashlib import blake2b
from typing import Any
from urllib.parse import quote

import httpx

from apps.engine.definition.copy import SourceSpec
from apps.engine.definition.paging import PagingSpec
from apps.engine.errors import StepError
from apps.engine.files.records import Members, dump
from apps.engine.webclient import MAX_REDIRECTS, Call, WebClient

MAX_WAITS = 8  # for one page
MAX_WAIT_SECONDS = 900  # for one page, in all
MISSING = object()
# Keys that say that there is another page, in lower case and with only their letters.
MORE = {"next", "nexturl", "nextlink", "nextpage", "nextpageurl", "nextpagetoken", "nextcursor", "nexttoken"}
MORE |= {"hasmore", "hasnext", "hasnextpage", "odatanextlink", "nextrecordsurl"}
PAGE_COUNTS = {"totalpages", "lastpage", "pagecount"}


class Pager:
    def __init__(self, client: WebClient, source: SourceSpec, since: str | None) -> None:
        self.client, self.records_key, self.spec = client, source.records, source.http or PagingSpec()
        self.name, self.count = source.path or "", 0
        if "?" in self.name:
            raise StepError("bad_url", "`path` holds a `?`. Put the parameters in `query`, under `http`.")
        query = dict(self.spec.query)
        if self.spec.since_parameter and since is not None:
            query[self.spec.since_parameter] = since
        if self.spec.page_parameter:
            query[self.spec.page_parameter] = str(self.spec.first_page)
        self.first = client.locate(quote(self.name, safe="/:@,=+$()'%")).copy_merge_params(query)

    def read(self) -> Iterator[list[Members]]:
        url: httpx.URL | None = self.first
        asked: set[bytes] = set()
        previous = b""
        while url is not None:
            if (mark := _digest(str(url))) in asked:
                raise self._fail("paging_loop", "leads back to an earlier page, so the pages would never end")
            if self.count == self.spec.max_pages:
                message = f"{self.name} has over {self.count:,} pages. Raise `max_pages`, or ask for less."
                raise StepError("too_many_pages", message)
            asked.add(mark)
            self.count += 1
            url, response = self._get(url)
            try:
                body = json.loads(
                    response.content, parse_float=Decimal, parse_constant=Decimal, object_pairs_hook=Members
                )
                records = self._find_records(body)
                content = _digest(dump(records))
            except (ValueError, ArithmeticError):
                raise self._fail("invalid_json", "is not valid JSON. Check the `path`") from None
            except RecursionError:
                raise self._fail("invalid_json", "is nested too deeply") from None
            if records and content == previous:
                cause = "repeats the page before it. Check the name of the parameter that turns the page"
                raise self._fail("paging_loop", cause)
            previous = content
            url = self._find_next(url, response, body, is_empty=not records)
            yield records

    def _get(self, url: httpx.URL) -> tuple[httpx.URL, httpx.Response]:
        """The answer, with the URL that gave it."""
        waits, waited, redirects = 0, 0.0, 0
        while True:
            call = Call("GET", url, {"Accept": "application/json"}, follow_redirects=False)
            response = self.client.send(call)
            status = response.status_code
            if status == 200:
                return url, response
            if status == 204:
                return url, httpx.Response(200, headers=response.headers, content=b"null")
            if response.has_redirect_location and redirects < MAX_REDIRECTS:
                url, redirects = self._follow(url, response.headers["Location"]), redirects + 1
                continue
            answer = f"was answered with {status} {httpx.codes.get_reason_phrase(status)}".strip()
            if status not in (429, 503):
                raise self._fail("http_status", f"{answer}. {self._advise(status)}", transient=status >= 500)
            seconds = _read_retry_after(response.headers.get("Retry-After", ""), 2.0**waits)
            waits, waited = waits + 1, waited + seconds
            if waits > MAX_WAITS or waited > MAX_WAIT_SECONDS:
                limit = f"{MAX_WAITS} times and {MAX_WAIT_SECONDS // 60} minutes"
                cause = f"{answer} for longer than Towpath waits ({limit}). Run again later"
                raise self._fail("rate_limited", cause, transient=True)
            self.client.monitor.log(f"Page {self.count:,} {answer}. Asking again in {seconds:g} s.")
            self.client.monitor.stopped.wait(seconds)

    def _advise(self, status: int) -> str:
        if status in (401, 403):
            return "Check the connection's credentials"
        if status == 404 and self.spec.page_parameter and self.count > 1:
            return "If that is how this service ends its pages, follow its `next` key or Link header"
        return "Run again later" if status >= 500 else "Check the `path` and `query`"

    def _find_records(self, body: Any) -> list[Members]:
        found = _look_up(body, self.records_key) if self.records_key and body is not None else body
        if found is None:
            return []
        if not isinstance(found, list) or isinstance(found, Members):
            lists = [key for key, value in _walk(body) if type(value) is list]
            choice = f", such as {self.client.mask(' or '.join(lists[:5]))[:200]}" if lists else ""
            place = f"under {self.records_key}" if self.records_key else "at its top"
            raise self._fail("no_records", f"has no array {place}. Set `records` to the array's key{choice}")
        if not all(isinstance(record, Members) for record in found):
            raise self._fail("not_a_record", "lists something other than JSON objects. Check `records`")
        return found

    def _find_next(
        self, url: httpx.URL, response: httpx.Response, body: Any, *, is_empty: bool
    ) -> httpx.URL | None:
        spec = self.spec
        if spec.one_page or (spec.page_parameter and is_empty):
            return None
        if spec.page_parameter:
            return self.first.copy_set_param(spec.page_parameter, spec.first_page + self.count)
        if key := spec.next or spec.cursor:
            value = _look_up(body, key)
            if value is None or value is False or value == "":
                return None
            if type(value) in (str, int):
                if spec.next:
                    return self._follow(url, str(value))
                return self.first.copy_set_param(spec.cursor_parameter, value)
            if value is not MISSING:
                raise self._fail("bad_paging", f"has neither a text nor a whole number under {key}")
        else:
            for link in response.links.values():
                if "next" in link.get("rel", "").lower().split():
                    return self._follow(url, link["url"])
        self._check_is_last(body)
        return None

    def _check_is_last(self, body: Any) -> None:
        """Ending here quietly would pass a part of the records off as all of them."""
        for key, value in _walk(body):
            word = "".join(filter(str.isalpha, key.rpartition(".")[2].lower()))
            if (word in MORE and value) or (
                word in PAGE_COUNTS and type(value) is int and value > self.count
            ):
                raise self._fail(
                    "more_pages",
                    f"says in {key[:100]} that there are more pages. Under `http`, say how to reach them "
                    "with `next`, `cursor` or `page_parameter`, or set `one_page`",
                )

    def _follow(self, url: httpx.URL, link: str) -> httpx.URL:
        try:
            found = url.join(link).copy_with(fragment=None)
        except (httpx.InvalidURL, ValueError):
            raise self._fail("bad_paging", "leads on to something that is not a URL") from None
        if (found.scheme, found.netloc, found.userinfo) != (self.first.scheme, self.first.netloc, b""):
            cause = "leads on to another host, port or scheme than the connection's, which is not followed"
            raise self._fail("paging_left_host", cause)
        return found

    def _fail(self, code: str, cause: str, *, transient: bool = False) -> StepError:
        return StepError(code, f"Page {self.count:,} of {self.name} {cause}.", transient=transient)


def _digest(text: str) -> bytes:
    return blake2b(text.encode(errors="backslashreplace"), digest_size=16).digest()


def _look_up(value: Any, key: str) -> Any:
    """A dot leads into an object, unless a key has that very name, as @odata.nextLink does."""
    if not isinstance(value, Members):
        return None if value is None else MISSING
    members = dict(value)
    head, dot, rest = key.partition(".")
    if key in members or not dot:
        return members.get(key, MISSING)
    return _look_up(members.get(head, MISSING), rest)


def _walk(value: Any, prefix: str = "", depth: int = 3) -> Iterator[tuple[str, Any]]:
    """What an answer holds outside its arrays, by dotted key."""
    if depth and isinstance(value, Members):
        for key, item in value:
            yield prefix + key, item
            yield from _walk(item, f"{prefix}{key}.", depth - 1)


def _read_retry_after(text: str, default: float) -> float:
    """It holds seconds or a date."""
    with suppress(ValueError):
        return seconds if (seconds := float(text)) >= 0 else default
    with suppress(ValueError, OverflowError):
        moment = parsedate_to_datetime(text)
        wait = moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.now(UTC)
        # The two clocks may differ, so a date that has passed is no reason to ask again at once.
        return max(math.ceil(wait.total_seconds()), default)
    return default
