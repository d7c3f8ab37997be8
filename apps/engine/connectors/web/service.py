"""Reads a web service's records. They are fetched to a temporary file, and read as JSON Lines."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from apps.engine.connectors.base import Connector
from apps.engine.connectors.reader import Reader
from apps.engine.connectors.web.fetch import fetch_pages
from apps.engine.connectors.web.parents import ParentRequests
from apps.engine.definition.copy import SourceSpec
from apps.engine.endpoints import Endpoint
from apps.engine.errors import StepError
from apps.engine.formats.read import SourceFile, open_files
from apps.engine.monitor import Monitor
from apps.engine.webclient import Call, WebClient


class WebService(Connector):
    source_key = "path"

    def __init__(self, endpoint: Endpoint, monitor: Monitor) -> None:
        super().__init__(endpoint, monitor)
        self.client = WebClient(endpoint.access, monitor, endpoint)
        self._closing = ExitStack()
        self._fetched: dict[str, list[SourceFile]] = {}
        self.answered: set[int] = set()  # of the last read with a `parent`, as in ParentRequests

    def describe(self) -> str:
        if self.client.oauth:
            self.client.oauth.renew()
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
        self,
        source: SourceSpec,
        *,
        since: str | None = None,
        known: Collection[int] = (),
        sample_rows: int = 0,
    ) -> list[SourceFile]:
        """Return one file that holds every record, or no file if there are none. The result is cached."""
        if source.path is None:
            message = f"Connection {self.endpoint.name} is a web service. Give the `path` to ask for."
            raise StepError("bad_source", message)
        if (key := source.model_dump_json(exclude={"flatten"})) not in self._fetched:
            try:
                self._fetched[key] = self._fetch_whole(source, since, known, sample_rows)
            except OSError as error:
                message = f"The pages could not be kept in the worker's temporary folder: {error.strerror}."
                raise StepError("unwritable_file", message) from None
        return self._fetched[key]

    def _fetch_whole(
        self, source: SourceSpec, since: str | None, known: Collection[int], sample_rows: int
    ) -> list[SourceFile]:
        if source.parent:
            requests = ParentRequests(self.client, source, since=since, known=known, sample_rows=sample_rows)
            fetched, self.answered = requests.fetch(), requests.answered
        else:
            fetched = fetch_pages(
                self.client, source, since=since, sample_rows=sample_rows, log=self.monitor.log
            )
        file, name = self._closing.enter_context(fetched.file), source.path or ""
        # The reader would decompress a file whose name ends with .gz.
        name = f"{name}/" if name.lower().endswith(".gz") else name
        spooled = SourceFile(name, file.tell(), lambda: Path(file.name).open("rb"), check=self.monitor.check)  # noqa: SIM115
        return [spooled] if fetched.count else []

    def close(self) -> None:
        self._closing.close()
