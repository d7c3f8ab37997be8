from datetime import datetime

from django.db import models

from apps.permissions.restrict import Ownership, RestrictedQuerySet
from apps.tenants.models import Tenant
from apps.workflows.models import Workflow

# In every time zone, hours and days begin on a quarter of a UTC hour.
QUARTER_SECONDS = 900
FIGURES = ("received", "loaded", "skipped", "failed", "undone")
ORIGIN = ("tenant_id", "workflow_id", "type", "starter", "nested_types", "source")
NO_SOURCE = "-"  # No connection can have this name.


def to_quarter(moment: datetime) -> int:
    return int(moment.timestamp()) // QUARTER_SECONDS


class Origin(models.Model):
    """A workflow and a source, with every field that decides who may see their figures."""

    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="+", db_index=False)
    workflow = models.ForeignKey(Workflow, models.CASCADE, related_name="+", db_index=False)
    type = models.CharField(max_length=100)
    starter = models.BigIntegerField(default=0)  # a user's id; NULL would escape the unique constraint
    nested_types = models.TextField(blank=True)
    source = models.CharField(max_length=100)  # a connection's name

    ownership = Ownership(tenant="tenant", type="type", starter="starter", node="")

    class Meta:
        abstract = True

    def __str__(self) -> str:
        return self.source


class Feed(Origin):
    """A source that a workflow has read at some time. It keeps a source listed after its last run."""

    objects = RestrictedQuerySet["Feed"].as_manager()

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["tenant", "workflow", "type", "starter", "nested_types", "source"], name="feed_unique"
            )
        ]


class Counted(Origin):
    quarter = models.IntegerField()  # quarters of an hour since 1970
    received = models.BigIntegerField(default=0)
    loaded = models.BigIntegerField(default=0)
    skipped = models.BigIntegerField(default=0)
    failed = models.BigIntegerField(default=0)
    undone = models.BigIntegerField(default=0, db_default=0)  # of those loaded

    class Meta:
        abstract = True


class Share(Counted):
    """One run's row counts from one source. They outlive the run, unless a user deletes the run."""

    run_id = models.BigIntegerField(db_index=True)
    is_failure = models.BooleanField(default=False)  # the run failed on this source

    objects = RestrictedQuerySet["Share"].as_manager()

    class Meta:
        indexes = [
            models.Index(fields=["workflow", "quarter"], name="share_by_workflow"),
            models.Index(fields=["quarter"], name="share_failures", condition=models.Q(is_failure=True)),
        ]


class Rollup(Counted):
    """The sum of the shares that have the same origin and quarter."""

    objects = RestrictedQuerySet["Rollup"].as_manager()

    class Meta:
        indexes = [
            models.Index(fields=["workflow", "quarter"], name="rollup_by_workflow"),
            models.Index(fields=["tenant", "quarter"], name="rollup_by_tenant"),
            models.Index(fields=["quarter"], name="rollup_by_quarter"),
        ]
