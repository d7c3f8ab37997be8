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
from apps.engine.connectors.web.consistency import count_needed, find_fault
from apps.engine.connectors.web.pagination import Pager
from apps.engine.connectors.web.record_hashes import mark_newest
from apps.engine.definition.copy import SourceSpec
from apps.engine.endpoints import Endpoint
from apps.engine.errors import StepError
from apps.engine.formats.read import SourceFile, open_files
from apps.engine.formats.read.records import Members, dump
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
        return self.read_fetched(self.fetch(source, enough=rows), source, self.monitor)

    def read_fetched(self, files: Sequence[SourceFile], source: SourceSpec, monitor: Monitor) -> Reader:
        options = source.model_copy(update={"format": "jsonl", "records": None, "encoding": "utf-8"})
        return self._closing.enter_context(open_files(files, options, monitor, connection=self.endpoint.name))

    def fetch(
        self, source: SourceSpec, *, since: str | None = None, known: Sequence[str] = (), enough: int = 0
    ) -> list[SourceFile]:
        """One file with every record, or none where there are none. Asking again fetches nothing.

        `known` names the keys that earlier runs saw. One that no record has now is NULL, and not lost.
        """
        if source.path is None:
            message = f"Connection {self.endpoint.name} is a web service. Give the `path` to ask for."
            raise StepError("bad_source", message)
        if (key := source.model_dump_json()) not in self._fetched:
            try:
                self._fetched[key] = self._fetch_whole(source, since, known, enough)
            except OSError as error:
                message = f"The pages could not be kept in the worker's temporary folder: {error.strerror}."
                raise StepError("unwritable_file", message) from None
        return self._fetched[key]

    def _fetch_whole(
        self, source: SourceSpec, since: str | None, known: Sequence[str], enough: int
    ) -> list[SourceFile]:
        reads: list[Pager] = []
        files: list[IO[bytes]] = []
        needed = 1
        while True:
            reads.append(pager := Pager(self.client, source, since))
            files.append(file := self._make_file())
            reached_end = _spool(pager, file, known, enough)
            if enough:
                if reached_end and (fault := find_fault(pager)):
                    raise fault
                break
            if needed := count_needed(reads):
                break
            self.monitor.log(f"Reading {pager.name} again, to see that no record moved between its pages.")
            if not pager.spec.key:
                file.close()
        count = pager.tally.count
        if needed > 1:
            self.monitor.log(f"Records keep leaving {pager.name}, so those of all {needed} reads are loaded.")
        elif repeats := pager.tally.received - count:
            self.monitor.log(f"Left out {repeats:,} record(s) whose key came again.")
        if needed > 1 or pager.tally.received > count:
            wanted = mark_newest([read.tally for read in reads[-needed:]])
            file, count = self._keep_lines(files[-needed:], wanted), sum(wanted)
        for spent in set(files) - {file}:
            spent.close()
        self.monitor.log(f"Fetched {count:,} record(s) of {pager.name} in {pager.count:,} page(s).")
        file.flush()
        # The reader would unpack a file whose name ends with .gz.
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


def _spool(pager: Pager, file: IO[bytes], known: Sequence[str], enough: int) -> bool:
    """Fill the file with a line for each record. False where it stopped early, with `enough` of them."""
    for records, lines in pager.read():
        if records and known:
            # On a page's last record, since the very last one is never left out as a repeat.
            there = {fold_name(key) for key, _ in records[-1]}
            padded = Members(
                [*records[-1], *((name, None) for name in known if fold_name(name) not in there)]
            )
            lines = [*lines[:-1], dump(padded)]
        # Half a surrogate pair is escaped again, so that the reader rejects its record alone.
        file.writelines(f"{line}\n".encode(errors="backslashreplace") for line in lines)
        if file.tell() > MAX_TOTAL_BYTES:
            message = f"{pager.name} gives over {MAX_TOTAL_BYTES:,} bytes. Ask for less with `query`."
            raise StepError("response_too_large", message)
        if enough and pager.tally.received > enough:
            return False
    return True
