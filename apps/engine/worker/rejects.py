"""Send a step's rejected rows to the portal in batches, and read them back for a reload."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from uuid import uuid4

from apps.engine.columns import Reject
from apps.engine.worker.portal import MAX_CAUSES, Portal, RejectBatch

BATCH_CHARACTERS = 8_000_000


class RejectWriter:
    def __init__(self, portal: Portal, *, keep_rows: bool, table: str = "") -> None:
        self.portal, self.keep_rows, self.table = portal, keep_rows, table
        self._lines: list[str] = []
        self._size = 0
        self._causes: Counter[tuple[str, str, str]] = Counter()

    def add(self, rejects: Sequence[Reject]) -> None:
        for one in rejects:
            self._causes[one.code, one.column, one.reason] += 1
            if self.keep_rows:
                self._lines.append(json.dumps(vars(one)))
                self._size += len(self._lines[-1])
            if self._size > BATCH_CHARACTERS or len(self._causes) == MAX_CAUSES:
                self.save()

    def save(self) -> None:
        if self._causes:
            causes = [(*cause, rows) for cause, rows in self._causes.items()]
            self.portal.keep_rejects(RejectBatch(uuid4(), causes, self._lines, self.table))
            self._lines, self._size, self._causes = [], 0, Counter()


def read_rejects(portal: Portal) -> Iterator[Reject]:
    page = 0
    while (lines := portal.read_rejects(page)) is not None:
        yield from (Reject(**json.loads(line)) for line in lines)
        page += 1
