"""What a worker or a remote agent tells the portal about a node: its progress, and how it ended."""

import json
from dataclasses import dataclass, field
from enum import StrEnum
from hashlib import sha256
from typing import Annotated, Any
from uuid import UUID

from pydantic import Field

from apps.engine.job import Result, Table, Warnings
from apps.engine.limits import Code, Count, Digest, Line
from apps.engine.monitor import Activity, Counts, FileEvent, Message

MAX_EVENTS = 2_000  # in one report
MAX_ITEMS = 200_000
MAX_TABLES = 50_000
FAILED_TABLE = "failed_table"  # the output of a log node that has the item of the table that failed it

Items = Annotated[list[dict[str, Any]], Field(max_length=MAX_ITEMS)]
Tables = Annotated[list[Table], Field(max_length=MAX_TABLES)]


@dataclass(frozen=True)
class Progress:
    """A step's counts so far, and the log lines and file operations that the portal has not confirmed."""

    counts: Counts = field(default_factory=Counts)
    activity: Activity | None = None
    events: Annotated[list[Message | FileEvent], Field(max_length=MAX_EVENTS)] = field(default_factory=list)
    # How many events the claim had before these. By it the portal stores each once, however often it is sent.
    start: Count = 0


@dataclass(frozen=True)
class Listing:
    """A loop's items. Only a replicate step that follows a log has more than `items`."""

    items: Annotated[list[Any], Field(max_length=MAX_ITEMS)]
    logged: Items = field(default_factory=list)  # the tables that need no node of their own
    digest: Digest = ""  # of all the step's tables, if a log node is to follow the items
    # The copies of `logged`, if the listing has changed. A log node locks only those whose rows change.
    written: Tables = field(default_factory=list)


def choose_own(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return those of a replicate step's listed tables that the portal records as its own."""
    return [item for item in items if not (item.get("gone") or item.get("refusal"))]


def hash_items(items: list[dict[str, Any]]) -> str:
    return sha256(json.dumps(choose_own(items), sort_keys=True).encode()).hexdigest()[:32]


class Ended(StrEnum):
    """How an attempt ended."""

    FINISHED = "finished"
    NO_WORK = "no_work"  # a probe found nothing new
    FAILED = "failed"
    BROKEN = "broken"  # by an internal error
    STOPPED = "stopped"
    TIMED_OUT = "timed_out"
    SHUT_DOWN = "shut_down"
    AWAITING_FILE = "awaiting_file"
    IN_DOUBT = "in_doubt"  # a commit, a cancel or the portal went unanswered, so recovery must decide
    UNCLAIMED = "unclaimed"  # it waits for a table, or the claim was lost; there is nothing to record


@dataclass(frozen=True)
class Ending:
    """The end of one attempt. Its texts hold no secret of the step's connections."""

    how: Ended
    progress: Progress = field(default_factory=Progress)
    result: Result = field(default_factory=Result)
    warnings: Warnings = field(default_factory=list)
    error_code: Code = ""
    error: Line = ""
    trace: Line = ""
    listing: Listing | None = None  # of a loop
    awaited: Line = ""  # completes "Waiting for"
    is_under_way: bool = False  # the awaited file is being written
    adopted: UUID | None = None  # one of `Order.doubted_claims`, which had committed after all
    tables_read: Tables = field(default_factory=list)
