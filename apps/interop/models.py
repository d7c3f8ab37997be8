from django.db import models

from apps.nodes.models import Node
from apps.runs.models import Run
from apps.tenants.models import Tenant


class Report(models.Model):
    """The merged events of one OpenLineage run, and the run or node that shows them."""

    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="+", db_index=False)
    host = models.BigIntegerField(default=0)  # the node of the step whose program sent it, if one did
    uid = models.CharField(max_length=200)
    facts = models.JSONField(default=dict)  # see `events.merge`

    above = models.CharField(max_length=200, blank=True)  # the parent report's `uid`
    run = models.ForeignKey(Run, models.CASCADE, null=True, related_name="+")
    # NULL for a root. A report is deleted with its run, so deleting a run need not look at each node.
    node = models.ForeignKey(
        Node, models.DO_NOTHING, null=True, related_name="+", db_constraint=False, db_index=False
    )
    # Rows read and written, and how many reports gave a count. `below` sums the children's, to save a query.
    totals = models.JSONField(default=list)
    below = models.JSONField(default=list)
    heard_at = models.DateTimeField(null=True)  # NULL once the job has ended or gone silent

    class Meta:
        constraints = [models.UniqueConstraint(fields=["tenant", "host", "uid"], name="report_unique")]
        indexes = [
            models.Index(fields=["tenant", "host", "above"], name="report_by_parent"),
            models.Index(fields=["heard_at"], name="report_open", condition=models.Q(heard_at__isnull=False)),
        ]

    def __str__(self) -> str:
        return self.uid
