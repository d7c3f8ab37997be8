"""Rejected rows. They are stored as files, in parts, and the database holds only their counts."""

import gzip
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from uuid import uuid4

from django.core.files.base import ContentFile
from django.db import transaction

from apps.engine.columns import Reject
from apps.engine.errors import StepError
from apps.engine.limits import make_storable
from apps.engine.worker.portal import RejectBatch
from apps.nodes.models import Node, RejectPart
from apps.permissions.models import Member
from apps.permissions.restrict import RestrictedQuerySet
from apps.runs.models import Run
from apps.storage.services import keep, storing


@dataclass(frozen=True)
class Cause:
    step: str
    code: str
    column: str
    reason: str
    rows: int


def store_batch(node: Node, batch: RejectBatch, is_wanted: Callable[[], bool] = lambda: True) -> None:
    """Store rejected rows as a part, if `is_wanted` says so inside the transaction."""
    causes = [[*map(make_storable, cause), rows] for *cause, rows in batch.causes]
    part = RejectPart(run_id=node.run_id, node=node, batch=batch.id, causes=causes, table=batch.table)
    name = f"{name_folder(node.tenant_id, node.run_id)}{uuid4()}.jsonl.gz" if batch.lines else ""
    content = ContentFile(gzip.compress("\n".join(batch.lines).encode(), compresslevel=1))
    try:
        with storing(name, content) if name else nullcontext(), transaction.atomic():
            if not is_wanted():
                return
            part.file.name = name
            part.save()
            if name:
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
        yield from ((part.node, Reject(**json.loads(line))) for line in read_lines(part)[skip:])
        skip = 0


def read_lines(part: RejectPart) -> list[str]:
    if not part.file:
        return []
    with part.file.open() as file:
        return gzip.decompress(file.read()).decode().splitlines()
