"""What a run's replicate steps did to each of their tables, read in a fixed number of queries."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from django.db import models
from django.db.models import Case, Count, Q, QuerySet, Value, When

from apps.nodes.models import Kind, Node
from apps.runs.status import ACTIVE, ENDED_BADLY, ENDED_WELL, Status

TABLE_ADDED = "table_added"
HAS_SCHEMA_CHANGES = Q(outputs__has_key="schema_changes")


class Outcome(models.TextChoices):
    """What became of a table in a run, most urgent first."""

    FAILED = "failed"
    WARNING = "warning", "With warnings"
    RUNNING = "running"
    WAITING = "waiting"
    STOPPED = "stopped"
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


@dataclass(frozen=True)
class Summary:
    outcomes: dict[Outcome, int]  # only those that occur, most urgent first
    not_started: int  # tables that have no node, because a step starts only a few at a time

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
    tables = nodes.filter(is_replicate=True, is_current=True).exclude(iteration=None)
    return tables.annotate(outcome=outcome, urgency=urgency)


def find_steps(nodes: QuerySet[Node]) -> QuerySet[Node]:
    """Return the latest attempt at each replicate step."""
    return nodes.filter(kind=Kind.LOOP, is_replicate=True, is_current=True)


def summarise_tables(nodes: QuerySet[Node]) -> Summary:
    """Count the tables of the replicate steps among the nodes, by outcome."""
    found = Counter(dict(find_tables(nodes).order_by().values_list("outcome").annotate(Count("pk"))))
    not_started = 0
    for total, started, status in find_steps(nodes).values_list(
        "iterations", "iterations_started", "run__status"
    ):
        not_started += total - started if total else 0
        if status == Status.NO_WORK:  # Such a run keeps no nodes for its tables.
            found[Outcome.UNCHANGED] += started
    return Summary({one: found[one] for one in Outcome if found[one]}, not_started)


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
