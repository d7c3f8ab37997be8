"""Rejected rows. They are stored as files, in parts, and the database holds only their counts."""

import gzip
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from uuid import uuid4

from django.core.files.base import ContentFile
from django.db import transaction

from apps.engine.columns import Reject
from apps.engine.errors import StepError
from apps.nodes.logs import make_storable
from apps.nodes.models import Node, RejectPart
from apps.permissions.models import Member
from apps.permissions.restrict import RestrictedQuerySet
from apps.runs.models import Run
from apps.storage.services import keep, storing

PART_CHARACTERS = 8_000_000


@dataclass(frozen=True)
class Cause:
    step: str
    code: str
    column: str
    reason: str
    rows: int


class RejectWriter:
    def __init__(self, node: Node, *, keep_rows: bool, table: str = "") -> None:
        self.node, self.keep_rows, self.table = node, keep_rows, table
        self._lines: list[str] = []
        self._size = 0
        self._causes: Counter[tuple[str, str, str]] = Counter()

    def add(self, rejects: Sequence[Reject]) -> None:
        self._causes.update((one.code, one.column, one.reason) for one in rejects)
        if self.keep_rows:
            lines = [json.dumps(vars(one)) for one in rejects]
            self._lines += lines
            self._size += sum(map(len, lines))
            if self._size > PART_CHARACTERS:
                self.save()

    def save(self) -> None:
        if not self._causes:
            return
        causes = [[*map(make_storable, cause), rows] for cause, rows in self._causes.items()]
        part = RejectPart(run_id=self.node.run_id, node=self.node, causes=causes, table=self.table)
        if self._lines:
            self._store(part)
        else:
            part.save()
        self._lines, self._size, self._causes = [], 0, Counter()

    def _store(self, part: RejectPart) -> None:
        name = f"{name_folder(self.node.tenant_id, self.node.run_id)}{uuid4()}.jsonl.gz"
        content = ContentFile(gzip.compress("\n".join(self._lines).encode(), compresslevel=1))
        try:
            with storing(name, content), transaction.atomic():
                part.file.name = name
                part.save()
                keep(name)
        except OSError as error:
            cause = error.strerror or type(error).__name__
            message = f"The rejected rows cannot be stored, so nothing was loaded: {cause}."
            raise StepError("storage_failed", message, transient=True) from error


def name_folder(tenant_id: int, run_id: int) -> str:
    return f"rejects/{tenant_id}/{run_id}/"


def find_parts(run: Run) -> RestrictedQuerySet[RejectPart]:
    """Return the reject parts of each step's latest attempt."""
    return RejectPart.objects.filter(run=run, node__is_current=True).select_related("node")


def summarise_rejects(run: Run, *, member: Member) -> list[Cause]:
    """Count rejected rows by cause, commonest first. The result holds no row values."""
    totals: Counter[tuple[str, str, str, str]] = Counter()
    parts = find_parts(run).restrict(member)
    for path, causes in parts.values_list("node__path", "causes"):
        for code, column, reason, rows in causes:
            totals[path, code, column, reason] += rows
    return [Cause(*cause, rows) for cause, rows in totals.most_common()]


def read_rejects(parts: Iterable[RejectPart], *, skip: int = 0) -> Iterator[tuple[Node, Reject]]:
    for part in parts:
        if not part.file:
            continue
        if skip >= part.rows:
            skip -= part.rows
            continue
        with part.file.open() as file:
            lines = gzip.decompress(file.read()).splitlines()
        yield from ((part.node, Reject(**json.loads(line))) for line in lines[skip:])
        skip = 0
