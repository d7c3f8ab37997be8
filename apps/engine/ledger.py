"""The table in each target that says which claims committed. The portal only keeps a copy of its verdict."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, Literal
from uuid import UUID

from apps.engine.connectors import connect_database
from apps.engine.connectors.database import Database, RowRefused, TableName
from apps.engine.endpoints import Endpoint
from apps.engine.errors import CommitInDoubt, StepError
from apps.engine.job import Job, Result
from apps.engine.monitor import Counts

NAME = "towpath_ledger"
COLUMNS = (
    "claim TEXT PRIMARY KEY, outcome TEXT NOT NULL, stream TEXT, seq BIGINT, state TEXT, counts TEXT, "
    "claimed_at TIMESTAMP WITH TIME ZONE NOT NULL DEFAULT CURRENT_TIMESTAMP, UNIQUE (stream, seq)"
)
CLAIM = "INSERT INTO {} (claim, outcome) VALUES (:claim, :outcome) ON CONFLICT (claim) DO NOTHING"
SETTLE_ATTEMPTS = 4


@dataclass(frozen=True)
class Settlement:
    # done: committed. fenced: did not commit, and now never can. open: partly committed.
    outcome: Literal["done", "fenced", "open"]
    counts: Counts = field(default_factory=Counts)
    warnings: list[str] = field(default_factory=list)
    result: Result = field(default_factory=Result)


@dataclass
class Entry:
    """What a step records together with its rows."""

    stream: str | None = None
    state: dict[str, Any] | None = None
    result: Result = field(default_factory=Result)


@contextmanager
def writing(database: Database, job: Job, *, transactional: bool = True) -> Iterator[Entry]:
    """Run the block under the job's claim, and commit. After an error, closing the database rolls back."""
    ledger = _find_or_create(database)
    if transactional:
        database.begin()
    database.tag_session(_tag(job.claim))
    # First, so that settling must either wait for this transaction or have fenced it out already.
    if not database.execute(CLAIM.format(ledger.sql), claim=str(job.claim), outcome="open"):
        if _read(database, ledger, job.claim).outcome == "fenced":
            raise StepError("claim_fenced", "This attempt was given up before it began, so it wrote nothing.")
        raise CommitInDoubt("This attempt has run before.")
    entry = Entry()
    yield entry
    _record(database, ledger, job, entry)
    if transactional:
        database.commit()


def settle(endpoint: Endpoint, claim: UUID) -> Settlement:
    """Make a claim's outcome final, and give it. Raises StepError while that cannot be done."""
    attempts_left = SETTLE_ATTEMPTS
    while True:
        attempts_left -= 1
        try:
            return _fence(endpoint, claim)
        except StepError as error:
            if not attempts_left or error.code not in ("lock_not_available", "database_locked"):
                raise


def _tag(claim: UUID) -> str:
    return f"towpath {claim}"


def _fence(endpoint: Endpoint, claim: UUID) -> Settlement:
    with connect_database(endpoint) as database:
        database.end_session(_tag(claim))
        database.begin(impatient=True)
        ledger = database.locate(NAME)
        if not database.inspect(ledger):
            database.execute("ROLLBACK")
            ledger = _find_or_create(database)
            database.begin(impatient=True)
        database.execute(CLAIM.format(ledger.sql), claim=str(claim), outcome="fenced")
        settlement = _read(database, ledger, claim)
        try:
            database.commit()
        except CommitInDoubt as doubt:
            raise StepError("connection_failed", str(doubt), transient=True) from None
        return settlement


def _find_or_create(database: Database) -> TableName:
    ledger = database.locate(NAME)
    if database.inspect(ledger):
        return ledger
    definition = f"CREATE TABLE {ledger.sql} ({COLUMNS})"
    try:
        database.execute(definition)
    except StepError as error:
        # Another step may have created it just now.
        if database.inspect(ledger):
            return ledger
        if error.code not in ("insufficient_privilege", "invalid_schema_name"):
            raise
        raise StepError(
            "no_ledger",
            f"Connection {database.endpoint.name} may not create the table in which Towpath records what it "
            f"has committed. Have the database's owner run: {definition}; "
            f"and grant SELECT, INSERT and UPDATE on it to the connection's user.",
        ) from None
    return ledger


def _read(database: Database, ledger: TableName, claim: UUID) -> Settlement:
    [(outcome, recorded)] = database.query(
        f"SELECT outcome, counts FROM {ledger.sql} WHERE claim = :claim", claim=str(claim)
    )
    if not recorded:
        return Settlement(outcome)
    counts = json.loads(recorded)
    warnings, outputs = counts.pop("warnings"), counts.pop("outputs")
    return Settlement(outcome, Counts(**counts), warnings, Result(outputs))


def _record(database: Database, ledger: TableName, job: Job, entry: Entry) -> None:
    counts = asdict(job.monitor.counts) | {"warnings": job.monitor.warnings, "outputs": entry.result.outputs}
    following = f"(SELECT coalesce(max(seq), 0) + 1 FROM {ledger.sql} WHERE stream = :stream)"
    try:
        recorded = database.execute(
            f"UPDATE {ledger.sql} SET outcome = 'done', stream = :stream, state = :state, counts = :counts, "
            f"seq = {following if entry.stream else 'NULL'} WHERE claim = :claim",
            claim=str(job.claim),
            stream=entry.stream,
            state=None if entry.state is None else json.dumps(entry.state),
            counts=json.dumps(counts),
        )
    except RowRefused:
        message = "Another attempt at this step committed first, so this one wrote nothing."
        raise StepError("overtaken", message, transient=True) from None
    if not recorded:
        raise StepError(
            "ledger_changed", f"The step removed its own entry from {NAME}. Leave that table alone."
        )
