"""Sends a request for each record of a parent, a few at a time, and joins the answers in one file."""

import copy
import threading
import time
from collections import deque
from collections.abc import Collection, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from tempfile import NamedTemporaryFile
from typing import IO, Any
from urllib.parse import quote

from xxhash import xxh3_64_intdigest

from apps.engine.columns import fold_name
from apps.engine.connectors.web.fetch import MAX_TOTAL_BYTES, Fetched, fetch_pages
from apps.engine.connectors.web.pagination import StatusError
from apps.engine.connectors.web.response import MISSING, look_up
from apps.engine.definition.children import PARENT_PREFIX
from apps.engine.definition.copy import SourceSpec
from apps.engine.definition.parent import REFERENCE, fill_http, list_references, name_parent_column
from apps.engine.errors import StepError
from apps.engine.formats.read.json_records import free_name
from apps.engine.monitor import POLL_SECONDS
from apps.engine.values.json_text import JsonObject, decode, dump
from apps.engine.webclient import WebClient

GONE = (404, 410)
# The parents are listed again after this many 404s, then twice as many, so that a wrong path fails early.
FIRST_CHECK = 20
SAMPLE_PARENTS = 8
PROGRESS_SECONDS = 30


@dataclass(frozen=True)
class Parent:
    number: int  # in the list
    values: dict[str, Any]  # by key, for its columns
    request: int  # a hash of those that the request is made with


class ParentRequests:
    """One read. `since` goes to whichever of the two has a `since_parameter`.

    A parent whose request is not among the `known` ones is asked for all its records, since they may be old.
    """

    def __init__(
        self,
        client: WebClient,
        source: SourceSpec,
        *,
        since: str | None = None,
        known: Collection[int] = (),
        sample_rows: int = 0,
    ) -> None:
        assert source.parent and source.path
        self.client, self.source, self.spec, self.path = client, source, source.parent, source.path
        self.since, self.known, self.sample_rows = since, known, sample_rows
        self.keys = list_references(source.path, source.http)
        self.columns = {key: name_parent_column(key) for key in (*self.keys, *self.spec.columns)}
        self.answered: set[int] = set()  # the requests that were read to their end
        self._listed = self._count = self._pages = self._skipped = 0
        self._absent = set(self.spec.columns)  # the keys that no parent has had
        self._gone: dict[int, tuple[Parent, StatusError]] = {}
        self._checked = 0  # how many of those are known to have left the list

    def fetch(self) -> Fetched:
        monitor, logged_at = self.client.monitor, time.monotonic()
        with ExitStack() as stack:
            file = stack.enter_context(NamedTemporaryFile(prefix="towpath-pages-"))
            with closing(self._ask_each()) as answers:
                for parent, answer in answers:
                    self._take(parent, answer, file)
                    if self.sample_rows and self._count > self.sample_rows:
                        break
                    if time.monotonic() > logged_at + PROGRESS_SECONDS:
                        logged_at = time.monotonic()
                        monitor.log(f"Asked about {parent.number:,} of {self._listed:,} in {self.spec.path}.")
            self._check_gone()
            self._report()
            file.flush()
            stack.pop_all()
        return Fetched(file, self._count, self._pages)

    def list_parents(self) -> Generator[Parent, None, None]:
        """Yield each parent once. The whole list is read first, so that its pages have less time to move."""
        spec = self.spec
        given = {name: getattr(spec, name) for name in ("path", "records", "http", "parent")}
        listing = SourceSpec(connection=self.source.connection, **given)
        since, rows = self.since if spec.since_parameter else None, SAMPLE_PARENTS * bool(self.sample_rows)
        if spec.parent:
            fetched = ParentRequests(self.client, listing, sample_rows=rows).fetch()
        else:
            fetched = fetch_pages(self.client, listing, since=since, sample_rows=rows)
        with fetched.file as file:
            if fetched.count > spec.max_records and not rows:
                raise StepError(
                    "too_many_parents",
                    f"{spec.path} has {fetched.count:,} records, and each needs a request. Under `parent`, "
                    f"narrow the `query`, or raise `max_records` from {spec.max_records:,}.",
                )
            self._listed = fetched.count
            file.seek(0)
            yield from self._read_parents(file, rows or fetched.count)

    def _read_parents(self, file: IO[bytes], count: int) -> Iterator[Parent]:
        seen: set[int] = set()
        for number, line in zip(range(1, count + 1), file, strict=False):
            self.client.monitor.check()
            record = decode(line.decode())
            found = {key: look_up(record, key) for key in self.columns}
            self._absent -= {key for key, value in found.items() if value is not MISSING}
            values = {key: None if value is MISSING else value for key, value in found.items()}
            if (mark := _hash(list(values.values()))) not in seen and self._can_ask(number, values):
                seen.add(mark)
                yield Parent(number, values, _hash([values[key] for key in self.keys]))

    def _can_ask(self, number: int, values: dict[str, Any]) -> bool:
        for key in self.keys:
            value = values[key]
            if value in (None, "") and self.spec.not_found == "skip":
                self._skipped += 1
                return False
            if value in (None, ""):
                cause = f"has no {key}. Check the name or, to pass over such records, set `not_found: skip`"
            elif type(value) not in (str, int):
                cause = f"has neither a text nor a whole number under {key}"
            elif value in (".", "..") and f"{{{key}}}" in self.path:
                cause = f"has only dots under {key}, which would lead to another path"
            else:
                continue
            raise StepError("bad_parent", f"Record {number:,} of {self.spec.path} {cause}.")
        return True

    def make_request(self, parent: Parent) -> SourceSpec:
        def escape(key: str) -> str:
            return quote(str(parent.values[key]), safe="", errors="surrogatepass")

        path = REFERENCE.sub(lambda found: escape(found[1]), self.path)
        http = fill_http(self.source.http, parent.values.__getitem__)
        return self.source.model_copy(update={"path": path, "http": http, "parent": None})

    def _ask_each(self) -> Generator[tuple[Parent, Future[Fetched]], None, None]:
        """Yield the finished requests in the parents' order. Only a few answers wait at a time, on disk."""
        monitor = copy.copy(self.client.monitor)
        monitor.stopped = threading.Event()  # A failure ends the other requests, and is not a Stop.
        client = replace(self.client, monitor=monitor)
        waiting: deque[tuple[Parent, Future[Fetched]]] = deque()
        pool = ThreadPoolExecutor(self.spec.concurrency, "towpath-parent")

        def ask(parent: Parent) -> Fetched:
            since = self.since if parent.request in self.known else None
            request = self.make_request(parent)
            return fetch_pages(client, request, since=since, sample_rows=self.sample_rows, name=self.path)

        def take_first() -> tuple[Parent, Future[Fetched]]:
            while not wait([waiting[0][1]], POLL_SECONDS).done:
                self.client.monitor.check()
            return waiting.popleft()

        try:
            with closing(self.list_parents()) as parents:
                for parent in parents:
                    waiting.append((parent, pool.submit(ask, parent)))
                    if len(waiting) > 2 * self.spec.concurrency:
                        yield take_first()
            while waiting:
                yield take_first()
        finally:
            monitor.stopped.set()
            pool.shutdown(cancel_futures=True)
            for _, answer in waiting:
                with suppress(Exception):
                    answer.result().file.close()

    def _take(self, parent: Parent, answer: Future[Fetched], file: IO[bytes]) -> None:
        try:
            fetched = answer.result()
        except StepError as error:
            if not isinstance(error, StatusError) or error.status not in GONE:
                raise self._blame(parent, error) from None
            self._gone[parent.request] = parent, error
            if len(self._gone) >= max(FIRST_CHECK, 2 * self._checked):
                self._check_gone()
            return
        added = JsonObject((self.columns[key], value) for key, value in parent.values.items())
        with fetched.file as lines:
            lines.seek(0)
            file.writelines(_add_members(added, lines))
        if file.tell() > MAX_TOTAL_BYTES:
            message = f"{self.path} returns over {MAX_TOTAL_BYTES:,} bytes in all. Ask for less with `query`."
            raise StepError("response_too_large", message)
        self.answered.add(parent.request)
        self._count, self._pages = self._count + fetched.count, self._pages + fetched.pages

    def _check_gone(self) -> None:
        """Fail if a parent that was not found is still listed, or its records would silently be missing."""
        if self.spec.not_found == "skip" or len(self._gone) == self._checked:
            return
        again = ParentRequests(self.client, self.source, since=self.since, sample_rows=self.sample_rows)
        for listed in again.list_parents():
            if gone := self._gone.get(listed.request):
                parent, error = gone
                raise StepError(
                    "parent_not_found",
                    f"{self.path} was answered with {error.status} for record {parent.number:,} of "
                    f"{self.spec.path}, which is still listed. Check the `path`. If that is how the service "
                    "says that there is nothing, set `not_found: skip` under `parent`.",
                    transient=bool(self.answered),
                )
        self._checked = len(self._gone)

    def _blame(self, parent: Parent, error: StepError) -> StepError:
        message = f"For record {parent.number:,} of {self.spec.path}: {error.message}"
        return StepError(error.code, message, transient=error.transient)

    def _report(self) -> None:
        monitor = self.client.monitor
        monitor.log(
            f"Fetched {self._count:,} record(s) of {self.path} in {self._pages:,} page(s), "
            f"for {len(self.answered):,} record(s) of {self.spec.path}."
        )
        if self._absent and self._listed and self.since is None:
            absent = ", ".join(sorted(self._absent))
            monitor.warn(f"No record of {self.spec.path} has {absent}. Check `columns`, under `parent`.")
        if missed := len(self._gone) + self._skipped:
            is_odd = self.spec.not_found == "skip" and not self.answered and self.since is None
            why = "have gone meanwhile" if self.spec.not_found == "check" else "were not found"
            (monitor.warn if is_odd else monitor.log)(f"{missed:,} record(s) of {self.spec.path} {why}.")


def _hash(values: list[Any]) -> int:
    return xxh3_64_intdigest(dump(values).encode(errors="backslashreplace"))


def _add_members(added: JsonObject, lines: IO[bytes]) -> Iterator[bytes]:
    """Yield the lines with the parent's values in front. Only one whose keys may clash is parsed."""
    start, taken = dump(added)[:-1].encode(errors="backslashreplace"), {fold_name(key) for key, _ in added}
    for line in lines:
        if line.startswith(b"{}") or PARENT_PREFIX.encode() in line.lower():
            record = JsonObject(
                [*added, *((free_name(key, taken), one) for key, one in decode(line.decode()))]
            )
            yield f"{dump(record)}\n".encode(errors="backslashreplace")
        else:
            yield b"%s, %s" % (start, line[1:])
