"""Reads a web service's records. They are fetched to a temporary file, and read as JSON Lines."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain, compress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, Any

from apps.engine.columns import fold_name
from apps.engine.connectors.base import Connector
from apps.engine.connectors.reader import Reader
from apps.engine.connectors.web.consistency import count_complete_reads, find_inconsistency
from apps.engine.connectors.web.pagination import Pager
from apps.engine.connectors.web.record_hashes import mark_newest
from apps.engine.definition.copy import SourceSpec
from apps.engine.endpoints import Endpoint
from apps.engine.errors import StepError
from apps.engine.formats.read import SourceFile, open_files
from apps.engine.formats.read.records import JsonObject, dump
from apps.engine.monitor import Monitor
from apps.engine.webclient import Call, WebClient

MAX_TOTAL_BYTES = 5_000_000_000


class WebService(Connector):
    source_key = "path"

    def __init__(self, endpoint: Endpoint, monitor: Monitor) -> None:
        super().__init__(endpoint, monitor)
        self.client = WebClient(endpoint.access, monitor, endpoint)
        self._closing = ExitStack()
        self._fetched: dict[str, list[SourceFile]] = {}

    def describe(self) -> str:
        response = self.client.send(Call("HEAD", self.client.locate(""), seconds=10))
        if response.status_code == 401:
            message = f"Connection {self.endpoint.name} was answered with 401. Check its credentials."
            raise StepError("connection_failed", message)
        return f"A web server, which answers {response.status_code} {response.reason_phrase} at the base URL"

    def read(self, source: SourceSpec, parameters: Mapping[str, Any]) -> Reader:
        return self.read_fetched(self.fetch(source), source, self.monitor)

    def read_sample(self, source: SourceSpec, rows: int) -> Reader:
        return self.read_fetched(self.fetch(source, sample_rows=rows), source, self.monitor)

    def read_fetched(self, files: Sequence[SourceFile], source: SourceSpec, monitor: Monitor) -> Reader:
        options = source.model_copy(update={"format": "jsonl", "records": None, "encoding": "utf-8"})
        return self._closing.enter_context(open_files(files, options, monitor, connection=self.endpoint.name))

    def fetch(
        self, source: SourceSpec, *, since: str | None = None, known: Sequence[str] = (), sample_rows: int = 0
    ) -> list[SourceFile]:
        """Return one file that holds every record, or no file if there are no records. The result is cached.

        `known` lists the keys that earlier runs saw. If no record has one of them, it is read as NULL.
        """
        if source.path is None:
            message = f"Connection {self.endpoint.name} is a web service. Give the `path` to ask for."
            raise StepError("bad_source", message)
        if (key := source.model_dump_json()) not in self._fetched:
            try:
                self._fetched[key] = self._fetch_whole(source, since, known, sample_rows)
            except OSError as error:
                message = f"The pages could not be kept in the worker's temporary folder: {error.strerror}."
                raise StepError("unwritable_file", message) from None
        return self._fetched[key]

    def _fetch_whole(
        self, source: SourceSpec, since: str | None, known: Sequence[str], sample_rows: int
    ) -> list[SourceFile]:
        reads: list[Pager] = []
        files: list[IO[bytes]] = []
        needed = 1
        while True:
            reads.append(pager := Pager(self.client, source, since))
            files.append(file := self._make_file())
            reached_end = _spool(pager, file, known, sample_rows)
            if sample_rows:
                if reached_end and (error := find_inconsistency(pager)):
                    raise error
                break
            if needed := count_complete_reads(reads):
                break
            self.monitor.log(f"Reading {pager.name} again, to see that no record moved between its pages.")
            if not pager.spec.key:
                file.close()
        count = pager.stats.count
        if needed > 1:
            self.monitor.log(f"Records keep leaving {pager.name}, so those of all {needed} reads are loaded.")
        elif repeats := pager.stats.received - count:
            self.monitor.log(f"Left out {repeats:,} record(s) whose key came again.")
        if needed > 1 or pager.stats.received > count:
            wanted = mark_newest([read.stats for read in reads[-needed:]])
            file, count = self._keep_lines(files[-needed:], wanted), sum(wanted)
        for unused in set(files) - {file}:
            unused.close()
        self.monitor.log(f"Fetched {count:,} record(s) of {pager.name} in {pager.count:,} page(s).")
        file.flush()
        # The reader would decompress a file whose name ends with .gz.
        name = f"{pager.name}/" if pager.name.lower().endswith(".gz") else pager.name
        spooled = SourceFile(name, file.tell(), lambda: Path(file.name).open("rb"), check=self.monitor.check)  # noqa: SIM115
        return [spooled] if count else []

    def _make_file(self) -> IO[bytes]:
        return self._closing.enter_context(NamedTemporaryFile(prefix="towpath-pages-"))

    def _keep_lines(self, files: Sequence[IO[bytes]], wanted: Iterable[bool]) -> IO[bytes]:
        for file in files:
            file.seek(0)
        kept = self._make_file()
        kept.writelines(compress(chain(*files), wanted))
        return kept

    def close(self) -> None:
        self._closing.close()


def _spool(pager: Pager, file: IO[bytes], known: Sequence[str], sample_rows: int) -> bool:
    """Write each record to the file as a line. Return False if it stopped early, past `sample_rows`."""
    for records, lines in pager.read():
        if records and known:
            # Pad a page's last record, since the very last record is never dropped as a repeat.
            there = {fold_name(key) for key, _ in records[-1]}
            padded = JsonObject(
                [*records[-1], *((name, None) for name in known if fold_name(name) not in there)]
            )
            lines = [*lines[:-1], dump(padded)]
        # A lone surrogate is escaped again, so that the reader rejects only its record.
        file.writelines(f"{line}\n".encode(errors="backslashreplace") for line in lines)
        if file.tell() > MAX_TOTAL_BYTES:
            message = f"{pager.name} returns over {MAX_TOTAL_BYTES:,} bytes. Ask for less with `query`."
            raise StepError("response_too_large", message)
        if sample_rows and pager.stats.received > sample_rows:
            return False
    return True
