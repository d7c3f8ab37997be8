"""What verify runs found, as one member may see it."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.db import models
from django.db.models import Case, Count, Max, Q, QuerySet, Value, When
from django.db.models.functions import Coalesce, NullIf

from apps.nodes.models import Kind, Node
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.runs.models import Run
from apps.runs.status import ACTIVE, Status
from apps.verification.models import Verification

NOT_CHOSEN = "Its table is not among those that were chosen."


class Outcome(models.TextChoices):
    """How a table's verification went, most urgent first."""

    DIFFERENT = "different", "Different"
    FAILED = "failed", "Not verified"
    EXPLAINED = "explained", "Explained"  # only rows that were rejected, or have changed since the load
    ACTIVE = "active", "In progress"
    EQUAL = "equal", "Equal"


def find_tables(member: Member, run: Run) -> QuerySet[Node]:
    """Return the run's node for each table, and any other node that failed and so kept tables unverified."""
    has_own_error = ~Q(error_code="") & Q(error_step="")
    is_table = Q(kind=Kind.VERIFY) & (~Q(status=Status.SKIPPED) | Q(is_blocked=True))
    conditions = {
        Outcome.DIFFERENT: Q(verification__differences__gt=0),
        Outcome.EQUAL: Q(verification__equal_at=models.F("verification__verified_at")),
        Outcome.EXPLAINED: Q(verification__isnull=False),
        Outcome.ACTIVE: Q(status__in=ACTIVE),
        Outcome.FAILED: Q(pk__isnull=False),
    }
    nodes = Node.objects.restrict(member).filter(is_table | has_own_error, run=run, is_current=True)
    text: Any = models.TextField()
    found: QuerySet[Node] = nodes.annotate(
        outcome=Case(*(When(test, then=Value(one.value)) for one, test in conditions.items())),
        urgency=Case(*(When(test, then=list(Outcome).index(one)) for one, test in conditions.items())),
        table=Coalesce(
            "verification__table",
            Case(When(is_replicate=True, then=NullIf("label", Value(""), output_field=text))),
            "path",
            output_field=text,
        ),
    )
    return found.select_related("verification").defer("trace", "context").order_by("urgency", "table", "pk")


def find_outcome(verification: Verification) -> Outcome:
    if verification.differences:
        return Outcome.DIFFERENT
    return Outcome.EQUAL if verification.is_equal else Outcome.EXPLAINED


def explain_unverified(node: Node) -> str:
    return node.error or node.skip_reason or node.warning or "It was stopped."


def count_outcomes(tables: QuerySet[Node]) -> dict[Outcome, int]:
    counts = dict(tables.order_by().values_list("outcome").annotate(Count("pk")))  # type: ignore[misc]
    return {one: counts[one.value] for one in Outcome if one.value in counts}


def find_skipped(member: Member, run: Run) -> QuerySet[Node]:
    """Return the copies that the run left out, as they cannot be verified or their condition is false."""
    skipped = Node.objects.restrict(member).filter(
        run=run, is_current=True, status=Status.SKIPPED, is_blocked=False
    )
    copies = skipped.filter(Q(kind=Kind.VERIFY) | Q(is_replicate=True)).exclude(skip_reason=NOT_CHOSEN)
    return (
        copies.filter(Q(step__in=run.only_steps) | Q(context__has_key="parameters"))
        if run.only_steps
        else copies
    )


def list_readable_samples(member: Member, verifications: Iterable[Verification]) -> set[int]:
    """Return the ids of the verifications whose keys and values the member may see."""
    readable = Verification.objects.restrict(member, Action.VIEW_OBJECTS)
    return set(readable.filter(pk__in=[one.pk for one in verifications]).values_list("pk", flat=True))


@dataclass(frozen=True)
class Proof:
    """What is known of one table. Several steps or loop items may each load, and verify, a part of it."""

    last: Verification  # the part that differs most, or else the last that was verified
    equal_at: datetime | None
    is_outdated: bool  # as after Undo or Truncate, until the table is verified again

    @property
    def differs(self) -> bool | None:
        return None if self.is_outdated else bool(self.last.differences)


def find_proofs(member: Member, identities: Iterable[str]) -> dict[str, Proof]:
    """Return the state of each of these tables that has been verified, by identity."""
    visible = Verification.objects.restrict(member).filter(identity__in=identities).defer("samples")
    newest = dict(visible.order_by().values_list("identity").annotate(Max("run")))
    parts: dict[str, list[Verification]] = {}
    for one in visible.filter(Q(run__in=newest.values()) | Q(is_latest=True, differences__gt=0)):
        if one.run_id == newest[one.identity] or (one.is_latest and one.differences):
            parts.setdefault(one.identity, []).append(one)
    proofs = {}
    for identity, found in parts.items():
        # A restart verifies a part again within the same run.
        found = list(
            {(one.workflow_id, one.part): one for one in sorted(found, key=lambda one: one.pk)}.values()
        )
        times = [one.equal_at for one in found if one.equal_at]
        last = max(found, key=lambda one: (one.differences, not one.is_equal, one.pk))
        is_outdated = not (last.is_latest if last.differences else all(one.is_latest for one in found))
        proofs[identity] = Proof(last, min(times) if len(times) == len(found) else None, is_outdated)
    return proofs
