import json
from typing import Any, Self

from django.db import models

from apps.nodes.models import THROUGH_RUN, Node
from apps.permissions.restrict import RestrictedQuerySet
from apps.runs.models import Run
from apps.workflows.models import Workflow

DIFFERENCES = ("missing", "extra", "different")
# Rows that are not equal, but for a known reason.
EXPLAINED = ("rejected", "changed_since", "kept")
COUNTS = ("rows", *DIFFERENCES, *EXPLAINED)


class VerificationQuerySet(RestrictedQuerySet["Verification"]):
    def differing(self) -> Self:
        return self.filter(differences__gt=0)

    def outstanding(self) -> Self:
        """Return the differences that no later verification has superseded."""
        return self.differing().filter(is_latest=True)


class Verification(models.Model):
    """What one node of a verify run found in one table."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="verifications")
    node = models.OneToOneField(Node, models.CASCADE, related_name="verification")
    # The workflow that has the step, which may be nested in the run's.
    workflow = models.ForeignKey(Workflow, models.CASCADE, related_name="+", db_index=False)
    identity = models.CharField(max_length=64, db_index=True)  # as in TableUse
    # A digest of the table, the stream and the scope. Several streams may each load a part of one table.
    part = models.CharField(max_length=64)
    is_latest = models.BooleanField(default=True)  # of its part
    table = models.TextField()  # as the definition names it
    source = models.TextField()
    verified_at = models.DateTimeField()
    # When the part was last proved equal. It is carried forward, since retention removes earlier runs.
    equal_at = models.DateTimeField(null=True)

    rows = models.BigIntegerField(default=0)
    missing = models.BigIntegerField(default=0)
    extra = models.BigIntegerField(default=0)
    different = models.BigIntegerField(default=0)
    rejected = models.BigIntegerField(default=0)
    changed_since = models.BigIntegerField(default=0)
    kept = models.BigIntegerField(default=0)
    differences = models.GeneratedField(
        expression=models.F("missing") + models.F("extra") + models.F("different"),
        output_field=models.BigIntegerField(),
        db_persist=True,
    )
    columns = models.JSONField(default=dict)  # how many rows differ in each
    left_out = models.JSONField(default=dict)  # the columns that were not compared, each with the reason
    notes = models.JSONField(default=list)
    # Keys and values, which need the permission view objects. JSON as text, since jsonb would reorder a
    # key's columns and refuse a NUL.
    samples = models.TextField(blank=True)

    ownership = THROUGH_RUN
    objects = VerificationQuerySet.as_manager()

    class Meta:
        ordering = ["-differences", "table", "id"]
        constraints = [
            models.UniqueConstraint(
                fields=["workflow", "part"], condition=models.Q(is_latest=True), name="verification_latest"
            )
        ]

    def __str__(self) -> str:
        return self.table

    @property
    def is_equal(self) -> bool:
        return self.equal_at == self.verified_at

    def read_samples(self) -> list[dict[str, Any]]:
        samples: list[dict[str, Any]] = json.loads(self.samples or "[]")
        return samples


class SchemaChange(models.Model):
    """A change of a source table's schema, as the load that met it reported it."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="schema_changes")
    node = models.ForeignKey(Node, models.CASCADE, related_name="+")
    identity = models.CharField(max_length=64, db_index=True)  # of the target table, as in TableUse
    kind = models.CharField(max_length=40)
    table = models.TextField()
    column = models.TextField(blank=True)
    message = models.TextField()
    at = models.DateTimeField()

    ownership = THROUGH_RUN
    objects = RestrictedQuerySet["SchemaChange"].as_manager()

    class Meta:
        ordering = ["id"]

    def __str__(self) -> str:
        return self.message
