"""Follows a web service from page to page. Messages quote no URL or answer, since either may hold a key."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from email.utils import parsedate_to_datetime
from urllib.parse import quote

import httpx

from apps.engine.connectors.web.last_page import OR_IGNORE, find_doubt, says_last
from apps.engine.connectors.web.record_hashes import Tally
from apps.engine.connectors.web.response import MISSING, Answer, Sign, split_words, walk
from apps.engine.definition.copy import SourceSpec
from apps.engine.definition.pagination import PagingSpec
from apps.engine.errors import StepError
from apps.engine.formats.read.records import Members, dump
from apps.engine.webclient import MAX_REDIRECTS, Call, WebClient

MAX_WAITS = 8  # for one page
MAX_WAIT_SECONDS = 900  # for one page, in all
# Some services name a next page however far past the end they are asked.
MAX_EMPTY_PAGES = 3
# So many empty pages in a row show that what seems to promise more means something else.
MAX_PROMISED_PAGES = 100
# What services answer when they are asked for the page after the last.
PAST_THE_END = (400, 404, 416, 422)
# A lone page with fewer records is taken to have had room for more.
SMALLEST_FULL_PAGE = 10
# A parameter with one of these words names a record to go on from, and not a position that records can leave.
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
        self.tally = Tally(self.spec.key)
        # Whether pages are asked for by position, so that a change at the source moves records between them.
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

    def read(self) -> Iterator[tuple[list[Members], list[str]]]:
        """Each page's records, and each of them as a line of JSON."""
        url: httpx.URL | None = self.first
        asked: set[int] = set()
        previous: list[str] = []
        may_end = False
        while url is not None:
            if (mark := hash(str(url))) in asked:
                raise self._fail("paging_loop", "leads back to an earlier page, so the pages would never end")
            if self.count == self.spec.max_pages:
                message = f"{self.name} has over {self.count:,} pages. Raise `max_pages`, or ask for less."
                raise StepError("too_many_pages", message)
            asked.add(mark)
            self.count += 1
            url, response = self._get(url, may_end=may_end)
            answer, lines = self._parse(url, response, may_end=may_end)
            if lines and lines == previous:
                if may_end:
                    return
                # Equal records can fill two pages, but a parameter that is ignored fills them all.
                if not self.spec.allow_repeats:
                    cause = "repeats the page before it. Check the name of the parameter that turns the page"
                    raise self._fail("paging_loop", cause)
            previous = lines
            self.tally.add(self.count, answer, lines)
            if url := self._find_next(answer):
                self._note_position(answer, url)
                may_end = self.spec.counts_pages and says_last(answer, self.tally, self.count)
            yield answer.records, lines

    def _get(self, url: httpx.URL, *, may_end: bool) -> tuple[httpx.URL, httpx.Response]:
        """The answer, with the URL that gave it."""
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

    def _parse(self, url: httpx.URL, response: httpx.Response, *, may_end: bool) -> tuple[Answer, list[str]]:
        try:
            body = json.loads(
                response.content, parse_float=Decimal, parse_constant=Decimal, object_pairs_hook=Members
            )
            answer = Answer(url, response, body, self.records_key)
            self._check_records(answer, may_end=may_end)
            return answer, [*map(dump, answer.records)]
        except (ValueError, ArithmeticError):
            raise self._fail("invalid_json", "is not valid JSON. Check the `path`") from None
        except RecursionError:
            raise self._fail("invalid_json", "is nested too deeply") from None

    def _check_records(self, answer: Answer, *, may_end: bool) -> None:
        if not answer.records and not may_end and (name := answer.find_error()):
            cause = f"has no records, and reports a failure in {name}. Check the `path` and `query`"
            raise self._fail("service_error", cause, transient=True)
        if answer.found is not None and type(answer.found) is not list:
            lists = [key for key, value in walk(answer.body) if type(value) is list]
            choice = f", such as {self.client.mask(' or '.join(lists[:5]))[:200]}" if lists else ""
            place = f"under {self.records_key}" if self.records_key else "at its top"
            raise self._fail("no_records", f"has no array {place}. Set `records` to the array's key{choice}")
        if not all(isinstance(record, Members) for record in answer.records):
            raise self._fail("not_a_record", "lists something other than JSON objects. Check `records`")
        if not self.spec.one_page and (hint := answer.find(Sign.PARTIAL)):
            cause = f"says in {hint.name} that it is incomplete. Run again, or narrow the `query`"
            raise self._fail("partial_answer", cause, transient=True)

    def _find_next(self, answer: Answer) -> httpx.URL | None:
        spec = self.spec
        if spec.one_page:
            return None
        if spec.counts_pages:
            return self._count_on(answer)
        if key := spec.next or spec.cursor:
            value = answer.get(key)
            if value is None or value is False or value == "":
                self._check_is_last(answer, has_ended=True)
                return None
            if type(value) in (str, int) and spec.next:
                return self._follow(answer.url, str(value))
            if type(value) in (str, int):
                url = self.first.copy_set_param(spec.cursor_parameter, value)
                # Some services end by giving back the cursor that they were asked with.
                is_spent = not answer.records and not answer.find(Sign.MORE)
                return None if url == answer.url and (is_spent or answer.find(Sign.NO_MORE)) else url
            if value is not MISSING:
                raise self._fail("bad_paging", f"has neither a text nor a whole number under {key}")
        elif link := answer.next_link:
            return self._follow(answer.url, link)
        self._check_is_last(answer, has_ended=self.count > 1)
        return None

    def _count_on(self, answer: Answer) -> httpx.URL | None:
        spec = self.spec
        if spec.offset_parameter and answer.records:
            offset = self._first_offset + self.tally.received
            return self.first.copy_set_param(spec.offset_parameter, offset)
        more, empty = answer.find(Sign.MORE), self.count - self.tally.pages
        if spec.page_parameter and empty <= MAX_PROMISED_PAGES:
            pages = answer.find(Sign.PAGES)
            is_promised = more or (pages and pages.value > self.count)
            if answer.records or is_promised or (answer.find(Sign.NEXT) and empty <= MAX_EMPTY_PAGES):
                return self.first.copy_set_param(spec.page_parameter, spec.first_page + self.count)
        if more and spec.check_total:
            cause = f"is empty, yet says in {more.name} that there are more pages"
            raise self._fail("more_pages", f"{cause}. Follow them with `next` or `cursor`. {OR_IGNORE}")
        return None

    def _note_position(self, answer: Answer, following: httpx.URL) -> None:
        changed = set(following.params.multi_items()) - set(answer.url.params.multi_items())
        self.is_positional |= (
            self.spec.counts_pages
            or any(value.isdigit() and not split_words(name) & KEYSET_WORDS for name, value in changed)
            or (following.path != answer.url.path and following.path.rstrip("/").rpartition("/")[2].isdigit())
        )
        # A deletion can pull all of the second page onto the first, so one full page counts as several.
        is_full = len(answer.records) >= SMALLEST_FULL_PAGE or answer.find_full()
        self._spans_pages |= bool(is_full or not self.spec.counts_pages)

    @property
    def may_have_shifted(self) -> bool:
        """Whether a change at the source during this read could have hidden a record, or repeated one."""
        tally = self.tally
        if self.is_positional and (self._spans_pages or tally.pages > 1):
            return True
        if tally.pages < 2:
            return False
        is_repeated = not self.spec.key and not self.spec.allow_repeats and tally.find_repeated_ids()
        return bool(is_repeated or (self.spec.check_total and tally.total_changed()))

    def _check_is_last(self, answer: Answer, *, has_ended: bool) -> None:
        """Ending here quietly would pass a part of the records off as all of them."""
        if not (doubt := find_doubt(answer, self.tally, self.spec, has_ended=has_ended)):
            return
        key, advice = self.spec.next or self.spec.cursor, HOW_TO_PAGE
        if key or has_ended:
            advice = f"Yet it has no {key or 'Link header'} that leads on. {HOW_TO_PAGE}"
            advice += f". {OR_IGNORE}" if self.spec.check_total else ""
        raise self._fail("more_pages", f"{doubt}. {advice}")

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
    """It holds seconds or a date."""
    with suppress(ValueError):
        return seconds if (seconds := float(text)) >= 0 else default
    with suppress(ValueError, OverflowError):
        moment = parsedate_to_datetime(text)
        wait = moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.now(UTC)
        # The two clocks may differ, so a date that has passed is no reason to ask again at once.
        return max(math.ceil(wait.total_seconds()), default)
    return default
