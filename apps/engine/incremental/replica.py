"""Decides whether a replicated table follows a cursor, and when it must compare all rows instead."""

import json
import re
import time
from collections.abc import Mapping
from hashlib import sha256
from typing import Any

from apps.engine.columns import find_name
from apps.engine.connectors.base import Connector
from apps.engine.connectors.database import Database, SqlSource
from apps.engine.connectors.sql.row_batches import FetchingReader
from apps.engine.definition.copy import CopySpec
from apps.engine.definition.incremental import IncrementalSpec
from apps.engine.errors import StepError
from apps.engine.incremental.cursor import Cursor
from apps.engine.incremental.retries import Retries
from apps.engine.incremental.rows import open_rows
from apps.engine.job import Job
from apps.engine.replicate.schema import hash_source, hash_target
from apps.engine.transform.reader import TransformedReader

COMPARE_SECONDS = 24 * 3600
REPAIR = "this is a repair"


def choose_cursor(spec: CopySpec, source: Connector, job: Job) -> CopySpec:
    """Return a replica's copy with `incremental` set, or unchanged if its table cannot follow a cursor."""
    if not spec.replica or not spec.replica.cursor or spec.replica.is_gone:
        return spec
    reader = open_rows(source, spec.source, job)
    transformed = TransformedReader(reader, spec, job)
    column = next(filter(None, (find_name(name, reader.names) for name in spec.replica.cursor)), None)
    if not column:
        obstacle = f"it has no column {' or '.join(spec.replica.cursor)}"
    elif not (spec.target.key or transformed.key):
        obstacle = "it has no key"
    else:
        try:
            Cursor(reader, column, None, None)
            return spec.model_copy(update={"incremental": IncrementalSpec(column=column)})
        except StepError as error:
            if error.code != "bad_cursor":
                raise
        obstacle = f"{column} holds no times, numbers or row versions"
    job.monitor.log(f"{spec.source.label} is compared in full on every run, since {obstacle}.")
    return spec


class Baseline:
    """What a replica's last full comparison covered. A cursor can be trusted only while that is unchanged."""

    def __init__(
        self, source: Connector, target: Database, spec: CopySpec, job: Job, state: Mapping[str, Any]
    ) -> None:
        self.target, self.spec, self.job, self.state = target, spec, job, state
        self.old: Mapping[str, Any] = state.get("baseline", {})
        self.digests = {
            "address": _digest(source.endpoint.full_address),
            "options": hash_options(spec, job),
            "source": _hash_source(source, spec, job),
        }
        self.began_at = time.time()

    def explain_change(self) -> str:
        """Return why the cursor must start afresh, or "" if it can go on from its watermark."""
        if not self.old or "rows" not in self.state:
            return "there is no watermark yet"
        if self.digests["address"] != self.old["address"]:
            return "the source has another address"
        if self.digests["options"] != self.old["options"]:
            return "the table's options or its cursor have changed"
        if self.digests["source"] != self.old["source"]:
            return "the source's columns or key have changed"
        if hash_target(self.target, self.spec) != self.old["target"]:
            return "the target table was dropped or altered"
        return ""

    def explain_due(self, retries: Retries) -> str:
        """Return why all rows must be compared although nothing has changed, or "" if they need not be."""
        if self.job.is_repair:
            return REPAIR
        if not 0 <= self.began_at - self.old["compared_at"] < COMPARE_SECONDS:
            return "they were last compared over a day ago"
        if not retries.knows_earlier:
            return "the last run rejected rows that cannot be found by their cursor"
        return ""

    def renew(self) -> dict[str, Any]:
        """Return the baseline to store after a full comparison."""
        return self.digests | {"target": hash_target(self.target, self.spec), "compared_at": self.began_at}


def hash_options(spec: CopySpec, job: Job) -> str:
    """Return a hash that changes with whatever a copy's rows depend on, other than its source."""
    options = spec.model_dump(mode="json", exclude={"max_error_percent", "max_delete_percent"})
    formulas = " ".join([spec.where or "", *spec.compute.values()])
    bound = {name: job.parameters.get(name) for name in re.findall(r":(\w+)", formulas)}
    return _digest([options, bound, job.mask_key if spec.mask else None])


def _hash_source(source: Connector, spec: CopySpec, job: Job) -> str:
    if isinstance(source, SqlSource):
        return hash_source(source, spec)
    # A source that is reached through SQLAlchemy shows its columns only to a reader.
    reader = source.read(spec.source, job.parameters)
    assert isinstance(reader, FetchingReader)
    return _digest([[(one.name, one.kind, one.native_type) for one in reader.columns.values()], reader.key])


def _digest(value: object) -> str:
    return sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()[:16]
