"""Follows a web service's pages. Messages quote no URL, since it may hold a secret."""

import json
from collections.abc import Iterator
from dataclasses import replace
from decimal import Decimal
from urllib.parse import quote

import httpx

from apps.engine.connectors.web.last_page import OR_IGNORE, explain_more_pages, says_last
from apps.engine.connectors.web.record_hashes import ReadStats
from apps.engine.connectors.web.request import PageRequest
from apps.engine.connectors.web.response import MISSING, Page, Signal, look_up, split_words, walk
from apps.engine.definition.copy import SourceSpec
from apps.engine.definition.pagination import PagingSpec
from apps.engine.errors import StepError, cite
from apps.engine.values.json_text import JsonObject, dump
from apps.engine.webclient import MAX_REDIRECTS, WebClient
from apps.engine.webclient.rate_limits import BUSY_STATUSES, TOO_LONG, Backoff

MAX_QUOTED_LENGTH = 300
MAX_MASKED_LENGTH = 100_000
# How Shopify and GitHub say, with status 200, that a GraphQL client must wait.
THROTTLED = (("extensions.code", "THROTTLED"), ("type", "RATE_LIMITED"))
# Some services link to a next page however far past the end the request is.
MAX_EMPTY_PAGES = 3
# After this many empty pages in a row, a field that announces more pages must mean something else.
MAX_PROMISED_PAGES = 100
# The statuses that services return for the page after the last.
PAST_THE_END = (400, 404, 416, 422)
# A parameter with one of these words is a keyset cursor, which stays valid when records shift.
KEYSET_WORDS = frozenset({"since", "after", "before", "id", "time"})
HOW_TO_PAGE = (
    "Under `http`, say how to reach them with `next`, `cursor` and `cursor_parameter`, `page_parameter` or "
    "`offset_parameter`. If this page is all that you want, set `one_page`"
)


class StatusError(StepError):
    """A page was answered with a status that is no success."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__("http_status", message, transient=status >= 500)
        self.status = status


class Pager:
    """One read of all pages."""

    def __init__(self, client: WebClient, source: SourceSpec, since: str | None, name: str = "") -> None:
        self.client, self.records_key, self.spec = client, source.records, source.http or PagingSpec()
        path = source.path or ""
        self.name, self.count = name or path, 0
        self.page: Page | None = None  # the last that was read
        self.stats = ReadStats(self.spec.key)
        # Whether pages are requested by position, so that a change at the source shifts records between them.
        self.is_positional = False
        self._lone_page_changed = False
        if "?" in path:
            raise StepError("bad_url", "`path` holds a `?`. Put the parameters in `query`, under `http`.")
        spec = self.spec
        first = PageRequest.make(client.locate(quote(path, safe="/:@,=+$()'%")), spec)
        for parameter in filter(None, (spec.since_parameter, spec.cursor and spec.cursor_parameter)):
            first.set(parameter, "")  # A name that fits nowhere fails before the run that needs it.
        if spec.since_parameter and since is not None:
            first = first.set_text(spec.since_parameter, since)
        if spec.limit:
            first = first.set_text(spec.limit_parameter, str(spec.limit))
        if spec.page_parameter:
            first = first.set_text(spec.page_parameter, str(spec.first_page))
        if offset := spec.offset_parameter:
            if not (start := dict(first.list_parameters()).get(offset, "0")).isdecimal():
                message = f"{offset} in `query` or the body is the first offset, and must be a number."
                raise StepError("bad_paging", message)
            self._first_offset, first = int(start), first.set_text(offset, start)
        self.first = first

    def read(self) -> Iterator[tuple[list[JsonObject], list[str]]]:
        """Yield each page's records, both parsed and as lines of JSON."""
        request: PageRequest | None = self.first
        requested: set[int] = set()
        previous: list[str] = []
        lone: list[str] = []  # the first page's records, unless it says that there are no others
        may_end = False
        while request is not None:
            if (mark := hash((str(request.url), dump(request.body)))) in requested:
                cause = "leads back to an earlier page, so the pages would never end"
                raise self._fail("paging_loop", cause + self._advise_on_body())
            if self.count == self.spec.max_pages:
                message = f"{self.name} has over {self.count:,} pages. Raise `max_pages`, or ask for less."
                raise StepError("too_many_pages", message)
            requested.add(mark)
            self.count += 1
            request, page, lines = self._get(request, may_end=may_end)
            if lines and lines == previous:
                if may_end:
                    break
                # Equal records can fill two pages, but a parameter that is ignored fills them all.
                if not self.spec.allow_repeats:
                    cause = "repeats the page before it. Check the name of the page parameter"
                    raise self._fail("paging_loop", cause + self._advise_on_body())
            previous, self.page = lines, page
            self.stats.add(self.count, page, lines)
            if following := self._find_next(request, page):
                self._note_position(page, request, following)
                if self.count == 1 and not page.find(Signal.NO_MORE, Signal.NO_NEXT):
                    lone = lines
                may_end = self.spec.counts_pages and says_last(page, self.stats, self.count)
            request = following
            yield page.records, lines
        if lone and self.spec.counts_pages and self.stats.pages == 1:
            # A deletion can pull all of the second page onto the first, however short the pages are.
            self._lone_page_changed = self._get(self.first, may_end=False)[2] != lone

    def _get(self, request: PageRequest, *, may_end: bool) -> tuple[PageRequest, Page, list[str]]:
        """Request a page, following redirects and rate limits. Return the last request with its page."""
        backoff, redirects = Backoff(self.client.monitor), 0
        while True:
            response = self.client.send(request.to_call(self.spec.headers))
            status = response.status_code
            # After a 301 or 302 a POST may only be repeated as a GET, without its filters.
            is_followed = request.method == "GET" or status not in (301, 302)
            if response.has_redirect_location and is_followed and redirects < MAX_REDIRECTS:
                url, redirects = self._follow(request.url, response.headers["Location"]), redirects + 1
                request = PageRequest(url) if status == 303 else replace(request, url=url)
                continue
            result = f"was answered with {status} {httpx.codes.get_reason_phrase(status)}".strip()
            if status == 204:
                response = httpx.Response(200, headers=response.headers, content=b"null")
            elif may_end and status in PAST_THE_END:
                response = httpx.Response(200, content=b"null")
            if response.status_code in (200, 206):
                page, lines = self._parse(request, response)
                errors = page.list_graphql_errors() if request.is_graphql else []
                if not any(look_up(one, key) == code for one in errors for key, code in THROTTLED):
                    self._check_records(page, errors, may_end=may_end)
                    return request, page, lines
                result = "was throttled"
            elif status not in BUSY_STATUSES:
                # Only the service can say what is wrong with a body.
                said = response.text if request.body is not None and status in (400, 422) else ""
                raise StatusError(self._explain(f"{result}. {self._advise(status)}", said), status)
            if not backoff.wait(response, f"Page {self.count:,} {result}"):
                raise self._fail("rate_limited", f"{result} {TOO_LONG}", transient=True)

    def _advise(self, status: int) -> str:
        if status in (401, 403):
            return "Check the connection's credentials"
        if status == 404 and self.spec.page_parameter and self.count > 1:
            return "If that is how this service ends its pages, follow its `next` key or Link header"
        if status in (301, 302):
            return "Give the `path` that it redirects to"
        if status >= 500:
            return "Run again later"
        return "Check the `path` and `query`" + ", and the body" * (self.first.body is not None)

    def _advise_on_body(self) -> str:
        return "" if self.first.body is None else ". A parameter in the body is named like body.offset"

    def _parse(self, request: PageRequest, response: httpx.Response) -> tuple[Page, list[str]]:
        sent = request.list_parameters() + [("limit", str(self.spec.limit))] * bool(self.spec.limit)
        try:
            body = json.loads(
                response.content, parse_float=Decimal, parse_constant=Decimal, object_pairs_hook=JsonObject
            )
            page = Page(request.url, response, body, self.records_key, sent)
            if isinstance(page.found, JsonObject) and self.records_key and self.spec.one_page:
                page.found = page.records = [page.found]
            return page, page.dump_records()
        except (ValueError, ArithmeticError):
            raise self._fail("invalid_json", "is not valid JSON. Check the `path`") from None
        except RecursionError:
            raise self._fail("invalid_json", "is nested too deeply") from None

    def _check_records(self, page: Page, errors: list[JsonObject], *, may_end: bool) -> None:
        # GraphQL returns records even so, with null for each field that failed.
        if errors and (page.records or not may_end):
            said = dict(errors[0]).get("message")
            raise self._fail("service_error", "reports `errors`", transient=True, said=str(said or ""))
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

    def _find_next(self, request: PageRequest, page: Page) -> PageRequest | None:
        spec = self.spec
        if spec.one_page:
            return None
        if spec.counts_pages:
            return self._find_next_by_number(page)
        if key := spec.next or spec.cursor:
            value = page.get(key)
            takes_json = spec.cursor and self.first.is_in_json(spec.cursor_parameter)
            if value is None or value is False or value == "" or (takes_json and value == []):
                self._check_is_last(page, has_ended=True)
                return None
            if type(value) in (str, int) and spec.next:
                return self._follow_link(request, str(value))
            if type(value) in (str, int) or (takes_json and isinstance(value, list | Decimal)):
                following = self.first.set(spec.cursor_parameter, value)
                # Some services signal the end by returning the cursor that was sent.
                is_exhausted = not page.records and not page.find(Signal.MORE)
                is_last = following == request and (is_exhausted or page.find(Signal.NO_MORE))
                return None if is_last else following
            if value is not MISSING:
                raise self._fail("bad_paging", f"has neither a text nor a whole number under {key}")
        elif link := page.next_link:
            return self._follow_link(request, link)
        self._check_is_last(page, has_ended=self.count > 1)
        return None

    def _find_next_by_number(self, page: Page) -> PageRequest | None:
        spec = self.spec
        if spec.offset_parameter and page.records:
            # By what was received, since the service may return fewer records than `limit`.
            return self.first.set_text(spec.offset_parameter, str(self._first_offset + self.stats.received))
        more, empty = page.find(Signal.MORE), self.count - self.stats.pages
        if spec.page_parameter and empty <= MAX_PROMISED_PAGES:
            pages = page.find(Signal.PAGES)
            is_promised = more or (pages and pages.value > self.count)
            if page.records or is_promised or (page.find(Signal.NEXT) and empty <= MAX_EMPTY_PAGES):
                return self.first.set_text(spec.page_parameter, str(spec.first_page + self.count))
        if more and spec.check_total:
            cause = f"is empty, yet says in {more.name} that there are more pages"
            raise self._fail("more_pages", f"{cause}. Follow them with `next` or `cursor`. {OR_IGNORE}")
        return None

    def _note_position(self, page: Page, request: PageRequest, following: PageRequest) -> None:
        changed, path = set(following.list_parameters()) - set(request.list_parameters()), following.url.path
        self.is_positional |= (
            self.spec.counts_pages
            or any(value.isdigit() and not split_words(name) & KEYSET_WORDS for name, value in changed)
            or (path != page.url.path and path.rstrip("/").rpartition("/")[2].isdigit())
        )

    @property
    def may_have_shifted(self) -> bool:
        """Whether a change at the source during this read could have hidden a record, or repeated one."""
        stats = self.stats
        if self.is_positional and (stats.pages > 1 or self._lone_page_changed or not self.spec.counts_pages):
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

    def _follow_link(self, request: PageRequest, link: str) -> PageRequest:
        """A link to the same path still needs the body's filters. Any other leads to a stored result."""
        url = self._follow(request.url, link)
        is_same = url.path.rstrip("/") == request.url.path.rstrip("/")
        return replace(request, url=url) if is_same else PageRequest(url)

    def _follow(self, url: httpx.URL, link: str) -> httpx.URL:
        try:
            found = url.join(link).copy_with(fragment=None)
        except (httpx.InvalidURL, ValueError):
            raise self._fail("bad_paging", "leads on to something that is not a URL") from None
        if (found.scheme, found.netloc, found.userinfo) != (
            self.first.url.scheme,
            self.first.url.netloc,
            b"",
        ):
            cause = "leads on to another host, port or scheme than the connection's, which is not followed"
            raise self._fail("paging_left_host", cause)
        return found

    def _fail(self, code: str, cause: str, *, transient: bool = False, said: str = "") -> StepError:
        return StepError(code, self._explain(cause, said), transient=transient)

    def _explain(self, cause: str, said: str) -> str:
        said = " ".join(self.client.mask(said[:MAX_MASKED_LENGTH]).split())[:MAX_QUOTED_LENGTH]
        ending = f". The service says{cite(said)}" if said else "."
        return f"Page {self.count:,} of {self.name} {cause}{ending}"
