"""What a run's replicate steps did to each of their tables, read in a fixed number of queries."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from django.db import models
from django.db.models import Case, Count, OuterRef, Q, QuerySet, Subquery, TextField, Value, When

from apps.nodes.models import LISTING, TABLES, Kind, Node
from apps.runs.status import ACTIVE, ENDED_BADLY, ENDED_WELL, OUTCOME_UNKNOWN, SUCCEEDED, Status

TABLE_ADDED = "table_added"
HAS_SCHEMA_CHANGES = Q(outputs__has_key="schema_changes")


class Outcome(models.TextChoices):
    """What became of a table in a run, most urgent first."""

    FAILED = "failed"
    WARNING = "warning", "With warnings"
    RUNNING = "running"
    WAITING = "waiting"
    STOPPED = "stopped"
    NOT_APPLIED = "not_applied", "Not applied"
    SKIPPED = "skipped"
    GONE = "gone", "Gone from the source"
    CHANGED = "changed"
    UNCHANGED = "unchanged"


# A table has the first outcome whose condition holds.
CONDITIONS = {
    Outcome.FAILED: Q(status__in=ENDED_BADLY),
    Outcome.WARNING: Q(status=Status.WARNING),
    Outcome.RUNNING: Q(status__in=(Status.RUNNING, Status.STOPPING)),
    Outcome.WAITING: Q(status__in=ACTIVE),
    Outcome.STOPPED: Q(status=Status.CANCELLED),
    Outcome.SKIPPED: Q(status=Status.SKIPPED),
    Outcome.GONE: Q(outputs__has_key="gone"),
    Outcome.CHANGED: Q(loaded__gt=0) | Q(deleted__gt=0) | HAS_SCHEMA_CHANGES,
    Outcome.UNCHANGED: Q(status__in=ENDED_WELL),
}
# The outcome of the tables that have no node, by the status of their log node.
AFTER_LOG: dict[str, Outcome] = {
    **dict.fromkeys((*ENDED_BADLY, Status.CANCELLED), Outcome.NOT_APPLIED),
    **dict.fromkeys(ACTIVE, Outcome.WAITING),
    **dict.fromkeys((Status.RUNNING, Status.STOPPING), Outcome.RUNNING),
    **dict.fromkeys(SUCCEEDED, Outcome.UNCHANGED),
    OUTCOME_UNKNOWN: Outcome.FAILED,
}


@dataclass(frozen=True)
class Summary:
    outcomes: dict[Outcome, int]  # only those that occur, most urgent first
    not_started: int  # tables that have no node, because a step starts only a few at a time
    unlisted: int = 0  # tables among the outcomes that have no node, because they follow a log

    @property
    def total(self) -> int:
        return sum(self.outcomes.values()) + self.not_started


@dataclass(frozen=True)
class SchemaChange:
    node: int
    kind: str
    table: str
    column: str
    message: str


def find_tables(nodes: QuerySet[Node]) -> QuerySet[Any]:
    """Return the latest attempt at each table, with its `outcome` and an `urgency` to sort by."""
    outcome = Case(*(When(test, then=Value(one.value)) for one, test in CONDITIONS.items()))
    urgency = Case(*(When(test, then=Value(rank)) for rank, test in enumerate(CONDITIONS.values())))
    tables = nodes.filter(TABLES, is_current=True)
    return tables.annotate(outcome=outcome, urgency=urgency)


def find_steps(nodes: QuerySet[Node]) -> QuerySet[Node]:
    """Return the latest attempt at each replicate step."""
    return nodes.filter(kind=Kind.LOOP, is_replicate=True, is_current=True)


def summarise_tables(nodes: QuerySet[Node]) -> Summary:
    """Count the tables of the replicate steps among the nodes, by outcome."""
    found, with_nodes, not_started, unlisted = Counter[str](), Counter[int](), 0, 0
    groups = find_tables(nodes).order_by().values_list("parent", "outcome").annotate(Count("pk"))
    for step, outcome, count in groups:
        found[outcome] += count
        with_nodes[step] += 0 if outcome == Outcome.SKIPPED else count
    log = Node.objects.filter(parent=OuterRef("pk"), run=OuterRef("run"), kind=Kind.LOG, is_current=True)
    ending = Case(
        When(error_code=OUTCOME_UNKNOWN, then="error_code"), default="status", output_field=TextField()
    )
    steps = find_steps(nodes).annotate(
        log_status=Subquery(log.filter(awaits_redo=False).values(ending=ending)[:1])
    )
    for pk, total, started, listed, listing, log_status, status in steps.values_list(
        "pk",
        "iterations",
        "iterations_started",
        "listed_tables",
        f"context__{LISTING}",
        "log_status",
        "run__status",
    ):
        is_idle = status == Status.NO_WORK  # Such a run keeps no nodes for its tables.
        if not listed:
            not_started += total - started if total else 0
            found[Outcome.UNCHANGED] += started if is_idle else 0
            continue
        found[Outcome.GONE] += listing["gone"]
        unlisted += listing["gone"]
        rest = max(listed - listing["gone"] - with_nodes[pk], 0)
        if outcome := Outcome.UNCHANGED if is_idle else AFTER_LOG.get(log_status):
            found[outcome] += rest
            unlisted += rest
        else:
            not_started += rest
    return Summary({one: found[one] for one in Outcome if found[one]}, not_started, unlisted)


def read_schema_changes(node: Node) -> list[SchemaChange]:
    return _parse_changes(node.pk, node.outputs.get("schema_changes", []))


def list_schema_changes(nodes: QuerySet[Node]) -> list[SchemaChange]:
    """Return the schema changes that the nodes made or found. New tables, which can be many, come last.

    Earlier attempts count, since a change is reported only once.
    """
    reported = nodes.filter(HAS_SCHEMA_CHANGES, is_replicate=True).values_list(
        "pk", "outputs__schema_changes"
    )
    changes = (change for pk, found in reported for change in _parse_changes(pk, found))
    return sorted(changes, key=lambda change: (change.kind == TABLE_ADDED, change.table))


def _parse_changes(node: int, found: list[dict[str, str]]) -> list[SchemaChange]:
    return [
        SchemaChange(node, one["kind"], one["table"], one.get("column") or "", one["message"])
        for one in found
    ]
