"""Reads all pages of one request into a temporary file, again if need be, until it has every record once."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, compress
from tempfile import NamedTemporaryFile
from typing import IO

from apps.engine.connectors.web.consistency import count_complete_reads, find_inconsistency
from apps.engine.connectors.web.pagination import Pager
from apps.engine.connectors.web.record_hashes import mark_newest
from apps.engine.definition.copy import SourceSpec
from apps.engine.errors import StepError
from apps.engine.webclient import WebClient

MAX_TOTAL_BYTES = 5_000_000_000


@dataclass(frozen=True)
class Fetched:
    file: IO[bytes]  # JSON Lines, flushed and positioned at its end. Closing it deletes it.
    count: int  # of records
    pages: int


def fetch_pages(
    client: WebClient,
    source: SourceSpec,
    *,
    since: str | None = None,
    sample_rows: int = 0,
    name: str = "",
    log: Callable[[str], object] = lambda text: None,
) -> Fetched:
    """Read the source's `path`, with its `records` and `http`. Calls that share a client share its token.

    Messages call the request by `name`, where its path holds a value that they must not show.
    """
    reads: list[Pager] = []
    files: list[IO[bytes]] = []
    needed = 1
    with ExitStack() as closing:
        closing.callback(lambda: [file.close() for file in files])
        while True:
            reads.append(pager := Pager(client, source, since, name))
            files.append(file := _make_file())
            reached_end = _spool(pager, file, sample_rows)
            if sample_rows:
                if reached_end and (error := find_inconsistency(pager)):
                    raise error
                break
            if needed := count_complete_reads(reads):
                break
            log(f"Reading {pager.name} again, to see that no record moved between its pages.")
            if not pager.spec.key:
                file.close()
        count = pager.stats.count
        if needed > 1:
            log(f"Records keep leaving {pager.name}, so those of all {needed} reads are loaded.")
        elif repeats := pager.stats.received - count:
            log(f"Left out {repeats:,} record(s) whose key came again.")
        if needed > 1 or pager.stats.received > count:
            wanted, parts = mark_newest([read.stats for read in reads[-needed:]]), files[-needed:]
            for part in parts:
                part.seek(0)
            files.append(file := _make_file())
            file.writelines(compress(chain(*parts), wanted))
            count = sum(wanted)
        file.flush()
        log(f"Fetched {count:,} record(s) of {pager.name} in {pager.count:,} page(s).")
        return Fetched(files.pop(), count, pager.count)


def _make_file() -> IO[bytes]:
    return NamedTemporaryFile(prefix="towpath-pages-")


def _spool(pager: Pager, file: IO[bytes], sample_rows: int) -> bool:
    """Write each record to the file as a line. Return False if it stopped early, past `sample_rows`."""
    for _, lines in pager.read():
        # A lone surrogate is escaped again, so that the reader rejects only its record.
        file.write("\n".join([*lines, ""]).encode(errors="backslashreplace"))
        if file.tell() > MAX_TOTAL_BYTES:
            message = f"{pager.name} returns over {MAX_TOTAL_BYTES:,} bytes. Ask for less with `query`."
            raise StepError("response_too_large", message)
        if sample_rows and pager.stats.received > sample_rows:
            return False
    return True
