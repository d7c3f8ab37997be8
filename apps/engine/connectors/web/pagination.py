"""Follows a web service's pages. Messages quote no URL or response, since either may hold a secret."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from email.utils import parsedate_to_datetime
from urllib.parse import quote

import httpx

from apps.engine.connectors.web.last_page import OR_IGNORE, explain_more_pages, says_last
from apps.engine.connectors.web.record_hashes import ReadStats
from apps.engine.connectors.web.response import MISSING, Page, Signal, split_words, walk
from apps.engine.definition.copy import SourceSpec
from apps.engine.definition.pagination import PagingSpec
from apps.engine.errors import StepError
from apps.engine.formats.read.records import JsonObject, dump
from apps.engine.webclient import MAX_REDIRECTS, Call, WebClient

MAX_WAITS = 8  # for one page
MAX_WAIT_SECONDS = 900  # for one page, in all
# Some services link to a next page however far past the end the request is.
MAX_EMPTY_PAGES = 3
# After this many empty pages in a row, a field that announces more pages must mean something else.
MAX_PROMISED_PAGES = 100
# The statuses that services return for the page after the last.
PAST_THE_END = (400, 404, 416, 422)
# A single page with fewer records is assumed not to be full.
SMALLEST_FULL_PAGE = 10
# A parameter with one of these words is a keyset cursor, which stays valid when records shift.
KEYSET_WORDS = frozenset({"since", "after", "before", "id", "time"})
HOW_TO_PAGE = (
    "Under `http`, say how to reach them with `next`, `cursor` and `cursor_parameter`, `page_parameter` or "
    "`offset_parameter`. If this page is all that you want, set `one_page`"
)


class Pager:
    """One read of all pages."""

    def __init__(self, client: WebClient, source: SourceSpec, since: str | None) -> None:
        self.client, self.records_key, self.spec = client, source.records, source.http or PagingSpec()
        self.name, self.count = source.path or "", 0
        self.stats = ReadStats(self.spec.key)
        # Whether pages are requested by position, so that a change at the source shifts records between them.
        self.is_positional = False
        self._spans_pages = False
        if "?" in self.name:
            raise StepError("bad_url", "`path` holds a `?`. Put the parameters in `query`, under `http`.")
        query = dict(self.spec.query)
        if self.spec.since_parameter and since is not None:
            query[self.spec.since_parameter] = since
        if self.spec.page_parameter:
            query[self.spec.page_parameter] = str(self.spec.first_page)
        if name := self.spec.offset_parameter:
            if not str(start := query.setdefault(name, "0")).isdecimal():
                raise StepError("bad_paging", f"{name} in `query` is the first offset, and must be a number.")
            self._first_offset = int(str(start))
        self.first = client.locate(quote(self.name, safe="/:@,=+$()'%")).copy_merge_params(query)

    def read(self) -> Iterator[tuple[list[JsonObject], list[str]]]:
        """Yield each page's records, both parsed and as lines of JSON."""
        url: httpx.URL | None = self.first
        requested: set[int] = set()
        previous: list[str] = []
        may_end = False
        while url is not None:
            if (mark := hash(str(url))) in requested:
                raise self._fail("paging_loop", "leads back to an earlier page, so the pages would never end")
            if self.count == self.spec.max_pages:
                message = f"{self.name} has over {self.count:,} pages. Raise `max_pages`, or ask for less."
                raise StepError("too_many_pages", message)
            requested.add(mark)
            self.count += 1
            url, response = self._get(url, may_end=may_end)
            page, lines = self._parse(url, response, may_end=may_end)
            if lines and lines == previous:
                if may_end:
                    return
                # Equal records can fill two pages, but a parameter that is ignored fills them all.
                if not self.spec.allow_repeats:
                    cause = "repeats the page before it. Check the name of the page parameter"
                    raise self._fail("paging_loop", cause)
            previous = lines
            self.stats.add(self.count, page, lines)
            if url := self._find_next(page):
                self._note_position(page, url)
                may_end = self.spec.counts_pages and says_last(page, self.stats, self.count)
            yield page.records, lines

    def _get(self, url: httpx.URL, *, may_end: bool) -> tuple[httpx.URL, httpx.Response]:
        """Request a page, following redirects and rate limits. Return the final URL and its response."""
        waits, waited, redirects = 0, 0.0, 0
        while True:
            call = Call("GET", url, {"Accept": "application/json"}, follow_redirects=False)
            response = self.client.send(call)
            status = response.status_code
            if status in (200, 206):
                return url, response
            if status == 204:
                return url, httpx.Response(200, headers=response.headers, content=b"null")
            if may_end and status in PAST_THE_END:
                return url, httpx.Response(200, content=b"null")
            if response.has_redirect_location and redirects < MAX_REDIRECTS:
                url, redirects = self._follow(url, response.headers["Location"]), redirects + 1
                continue
            result = f"was answered with {status} {httpx.codes.get_reason_phrase(status)}".strip()
            if status not in (429, 503):
                raise self._fail("http_status", f"{result}. {self._advise(status)}", transient=status >= 500)
            seconds = _read_retry_after(response.headers.get("Retry-After", ""), 2.0**waits)
            waits, waited = waits + 1, waited + seconds
            if waits > MAX_WAITS or waited > MAX_WAIT_SECONDS:
                limit = f"{MAX_WAITS} times and {MAX_WAIT_SECONDS // 60} minutes"
                cause = f"{result} for longer than Towpath waits ({limit}). Run again later"
                raise self._fail("rate_limited", cause, transient=True)
            self.client.monitor.log(f"Page {self.count:,} {result}. Trying again in {seconds:g} s.")
            self.client.monitor.stopped.wait(seconds)

    def _advise(self, status: int) -> str:
        if status in (401, 403):
            return "Check the connection's credentials"
        if status == 404 and self.spec.page_parameter and self.count > 1:
            return "If that is how this service ends its pages, follow its `next` key or Link header"
        return "Run again later" if status >= 500 else "Check the `path` and `query`"

    def _parse(self, url: httpx.URL, response: httpx.Response, *, may_end: bool) -> tuple[Page, list[str]]:
        try:
            body = json.loads(
                response.content, parse_float=Decimal, parse_constant=Decimal, object_pairs_hook=JsonObject
            )
            page = Page(url, response, body, self.records_key)
            self._check_records(page, may_end=may_end)
            return page, [*map(dump, page.records)]
        except (ValueError, ArithmeticError):
            raise self._fail("invalid_json", "is not valid JSON. Check the `path`") from None
        except RecursionError:
            raise self._fail("invalid_json", "is nested too deeply") from None

    def _check_records(self, page: Page, *, may_end: bool) -> None:
        if not page.records and not may_end and (name := page.find_error()):
            cause = f"has no records, and reports a failure in {name}. Check the `path` and `query`"
            raise self._fail("service_error", cause, transient=True)
        if page.found is not None and type(page.found) is not list:
            lists = [key for key, value in walk(page.body) if type(value) is list]
            choice = f", such as {self.client.mask(' or '.join(lists[:5]))[:200]}" if lists else ""
            place = f"under {self.records_key}" if self.records_key else "at its top"
            raise self._fail("no_records", f"has no array {place}. Set `records` to the array's key{choice}")
        if not all(isinstance(record, JsonObject) for record in page.records):
            raise self._fail("not_a_record", "lists something other than JSON objects. Check `records`")
        if not self.spec.one_page and (field := page.find(Signal.PARTIAL)):
            cause = f"says in {field.name} that it is incomplete. Run again, or narrow the `query`"
            raise self._fail("partial_answer", cause, transient=True)

    def _find_next(self, page: Page) -> httpx.URL | None:
        spec = self.spec
        if spec.one_page:
            return None
        if spec.counts_pages:
            return self._find_next_by_number(page)
        if key := spec.next or spec.cursor:
            value = page.get(key)
            if value is None or value is False or value == "":
                self._check_is_last(page, has_ended=True)
                return None
            if type(value) in (str, int) and spec.next:
                return self._follow(page.url, str(value))
            if type(value) in (str, int):
                url = self.first.copy_set_param(spec.cursor_parameter, value)
                # Some services signal the end by returning the cursor that was sent.
                is_exhausted = not page.records and not page.find(Signal.MORE)
                return None if url == page.url and (is_exhausted or page.find(Signal.NO_MORE)) else url
            if value is not MISSING:
                raise self._fail("bad_paging", f"has neither a text nor a whole number under {key}")
        elif link := page.next_link:
            return self._follow(page.url, link)
        self._check_is_last(page, has_ended=self.count > 1)
        return None

    def _find_next_by_number(self, page: Page) -> httpx.URL | None:
        spec = self.spec
        if spec.offset_parameter and page.records:
            offset = self._first_offset + self.stats.received
            return self.first.copy_set_param(spec.offset_parameter, offset)
        more, empty = page.find(Signal.MORE), self.count - self.stats.pages
        if spec.page_parameter and empty <= MAX_PROMISED_PAGES:
            pages = page.find(Signal.PAGES)
            is_promised = more or (pages and pages.value > self.count)
            if page.records or is_promised or (page.find(Signal.NEXT) and empty <= MAX_EMPTY_PAGES):
                return self.first.copy_set_param(spec.page_parameter, spec.first_page + self.count)
        if more and spec.check_total:
            cause = f"is empty, yet says in {more.name} that there are more pages"
            raise self._fail("more_pages", f"{cause}. Follow them with `next` or `cursor`. {OR_IGNORE}")
        return None

    def _note_position(self, page: Page, following: httpx.URL) -> None:
        changed = set(following.params.multi_items()) - set(page.url.params.multi_items())
        self.is_positional |= (
            self.spec.counts_pages
            or any(value.isdigit() and not split_words(name) & KEYSET_WORDS for name, value in changed)
            or (following.path != page.url.path and following.path.rstrip("/").rpartition("/")[2].isdigit())
        )
        # A deletion can pull all of the second page onto the first, so one full page counts as several.
        is_full = len(page.records) >= SMALLEST_FULL_PAGE or page.find_full()
        self._spans_pages |= bool(is_full or not self.spec.counts_pages)

    @property
    def may_have_shifted(self) -> bool:
        """Whether a change at the source during this read could have hidden a record, or repeated one."""
        stats = self.stats
        if self.is_positional and (self._spans_pages or stats.pages > 1):
            return True
        if stats.pages < 2:
            return False
        is_repeated = not self.spec.key and not self.spec.allow_repeats and stats.find_repeated_ids()
        return bool(is_repeated or (self.spec.check_total and stats.total_changed()))

    def _check_is_last(self, page: Page, *, has_ended: bool) -> None:
        """Raise if there may be more pages, since stopping here would silently load only some records."""
        if not (reason := explain_more_pages(page, self.stats, self.spec, has_ended=has_ended)):
            return
        key, advice = self.spec.next or self.spec.cursor, HOW_TO_PAGE
        if key or has_ended:
            advice = f"Yet it has no {key or 'Link header'} that leads on. {HOW_TO_PAGE}"
            advice += f". {OR_IGNORE}" if self.spec.check_total else ""
        raise self._fail("more_pages", f"{reason}. {advice}")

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


def _read_retry_after(text: str, default: float) -> float:
    """Return the seconds to wait for a Retry-After header, which holds seconds or a date."""
    with suppress(ValueError):
        return seconds if (seconds := float(text)) >= 0 else default
    with suppress(ValueError, OverflowError):
        moment = parsedate_to_datetime(text)
        wait = moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.now(UTC)
        # The two clocks may differ, so a date in the past is no reason to retry at once.
        return max(math.ceil(wait.total_seconds()), default)
    return default
