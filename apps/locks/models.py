from django.db import models

from apps.nodes.models import Node
from apps.permissions.restrict import Ownership, RestrictedQuerySet


class Lock(models.Model):
    """A node's hold on a table, or its place in the queue for one. Ids give the queue's order."""

    class State(models.TextChoices):
        WAITING = "waiting"
        HELD = "held"
        RELEASING = "releasing"  # its worker was lost, and recovery is checking its outcome
        UNSETTLED = "unsettled"  # free, but the next holder must first find out this node's outcome

    node = models.ForeignKey(Node, models.CASCADE, related_name="locks")
    key = models.CharField(max_length=64, db_index=True)  # a digest of the physical table's identity
    label = models.TextField()
    state = models.CharField(max_length=10, choices=State)
    requested_at = models.DateTimeField()
    acquired_at = models.DateTimeField(null=True)

    ownership = Ownership(
        tenant="node__tenant", type="node__run__type", starter="node__run__starter", node="node__"
    )
    objects = RestrictedQuerySet["Lock"].as_manager()

    class Meta:
        ordering = ["id"]
        constraints = [
            models.UniqueConstraint(
                fields=["key"], condition=models.Q(state__in=["held", "releasing"]), name="lock_one_holder"
            )
        ]

    def __str__(self) -> str:
        return self.label
