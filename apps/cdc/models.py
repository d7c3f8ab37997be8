from datetime import timedelta
from typing import Any, Self

from django.db import models
from django.db.models.signals import post_delete, post_save
from django.utils import timezone

from apps.connections.models import Connection
from apps.permissions.restrict import Ownership, RestrictedQuerySet
from apps.tenants.models import Tenant
from apps.workflows.models import DEFAULT_AGENT, Workflow

SOURCE_FIELDS = ("name", "scheme", "host", "port", "database", "username", "path", "options")
# A slot that is no longer needed goes within seconds, unless something is wrong.
LEFTOVER_AFTER = timedelta(minutes=5)


class SubscriptionQuerySet(RestrictedQuerySet["Subscription"]):
    def live(self) -> Self:
        return self.filter(retired_at=None, is_stray=False)

    def releasing(self) -> Self:
        return self.filter(retired_at__isnull=False, is_stray=False)

    def leftovers(self) -> Self:
        """Return those whose slot no step uses, and that Towpath may not drop or has not managed to."""
        is_late = models.Q(retired_at__lt=timezone.now() - LEFTOVER_AFTER)
        has_failed = models.Q(retired_at__isnull=False, problem__gt="")
        return self.filter(is_late | has_failed | models.Q(is_stray=True), has_slot=True)


class Subscription(models.Model):
    """One step's use of a source's log. It stays until its slot has gone, even if its tenant does not."""

    tenant = models.ForeignKey(Tenant, models.SET_NULL, null=True, related_name="+")
    workflow = models.ForeignKey(Workflow, models.SET_NULL, null=True, related_name="subscriptions")
    tenant_slug = models.CharField(max_length=50)
    workflow_name = models.CharField(max_length=100, blank=True)
    step = models.TextField(blank=True)  # its id in the newest version that has it
    stream = models.TextField(blank=True)  # the step's name in the ledger, then any loop item
    created_at = models.DateTimeField(auto_now_add=True)

    # Which slot it is.
    identity = models.CharField(max_length=64)  # a hash of `location` and `options`
    options = models.JSONField()  # the fields of `LogOptions`
    slot = models.CharField(max_length=63)
    has_slot = models.BooleanField()  # MySQL keeps no log for a reader's sake.
    # For a slot that the database's owner made: a hash of its name and server, whatever address leads there.
    owners_key = models.CharField(max_length=64, blank=True)
    # No step reads it, and it is only measured: its owner made it, or it was found after a restore.
    is_stray = models.BooleanField(default=False)

    # How to reach it.
    location = models.TextField()
    source = models.JSONField()  # the connection's fields, from `copy_source`
    sealed_secrets = models.TextField(blank=True, editable=False)
    networks = models.JSONField(default=list)  # the tenant's allowed addresses, for when it is gone
    agent = models.CharField(max_length=100, default=DEFAULT_AGENT)

    # Whether it is still needed.
    settings = models.CharField(max_length=64, blank=True)  # a hash of those whose change ends it
    reviewed_version = models.BigIntegerField(null=True)  # the id of the last one that it was compared with
    retired_at = models.DateTimeField(null=True)
    retired_because = models.TextField(blank=True)

    # What the guard found.
    max_retained = models.BigIntegerField()
    retained = models.BigIntegerField(null=True)  # in bytes, or none while the source has no such slot
    measured_at = models.DateTimeField(null=True)
    problem = models.TextField(blank=True)  # with the last check
    check_at = models.DateTimeField()
    released_at = models.DateTimeField(null=True)  # for passing the limit, until a run has recovered
    released_because = models.TextField(blank=True)
    has_news = models.BooleanField(default=False)  # Its release, or its being left over, awaits an alert.

    # The target holds all that the source had committed by then. It is on the portal's clock.
    synced_at = models.DateTimeField(null=True)

    ownership = Ownership(tenant="tenant", type="workflow__type")
    objects = SubscriptionQuerySet.as_manager()

    class Meta:
        ordering = ["id"]
        constraints = [
            models.UniqueConstraint(fields=["workflow", "stream", "identity"], name="subscription_unique"),
            models.UniqueConstraint(
                fields=["owners_key"], condition=~models.Q(owners_key=""), name="owners_slot_read_once"
            ),
        ]

    def __str__(self) -> str:
        return self.slot

    @property
    def label(self) -> str:
        """The step's id, then any loop item."""
        return self.step + "".join(self.stream.partition("[")[1:])

    @property
    def is_owners(self) -> bool:
        return bool(self.options["slot"])

    @property
    def lag(self) -> timedelta:
        """The age of the snapshot that the target is known to equal, or of the first load so far."""
        return max(timezone.now() - (self.synced_at or self.created_at), timedelta())

    @property
    def lag_seconds(self) -> float:
        return round(self.lag.total_seconds(), 3)

    @property
    def is_filling(self) -> bool:
        return 2 * (self.retained or 0) >= self.max_retained

    @property
    def drop_sql(self) -> str:
        """What the database's owner can run in Towpath's place."""
        statements = [f"SELECT pg_drop_replication_slot('{self.slot}');"]
        if not (self.options["publication"] or (self.is_owners and self.is_stray)):
            statements.append(f"DROP PUBLICATION IF EXISTS {self.options['name']};")
        return "\n".join(statements)

    @property
    def drop_advice(self) -> str:
        return f"If nothing will read it, the database’s owner can run: {' '.join(self.drop_sql.split())}"

    def explain_leftover(self) -> str:
        slot = f"The replication slot {self.slot} in {self.source['name']}"
        if not self.retired_at:
            return (
                f"{slot} is not in the restored backup. Towpath does not drop it, since another site may be "
                "using it, so it retains WAL without limit until its workflow runs or someone drops it."
            )
        unneeded = f"{slot} is no longer needed, since {self.retired_because}."
        if self.is_stray:
            return f"{unneeded} The database’s owner made it, so it stays, and retains WAL without limit."
        return f"{unneeded} It retains WAL until Towpath manages to release it."


def copy_source(connection: Connection) -> dict[str, Any]:
    """Return the fields with which a subscription reaches its slot without the connection."""
    source = {
        name: getattr(connection, name) for name in (*SOURCE_FIELDS, "is_trusted", "agent", "shared_with")
    }
    return {"source": source, "sealed_secrets": connection.sealed_secrets}


def _follow_connection(instance: Connection, **details: Any) -> None:
    """Keep up with a new password, even if the connection is deleted before the guard looks again."""
    own = Subscription.objects.filter(tenant=instance.tenant_id)
    if own.update(reviewed_version=None):
        there = own.filter(location=instance.location, has_slot=True).values_list("pk", "source")
        same = own.filter(pk__in=[pk for pk, source in there if source["name"] == instance.name])
        same.update(**copy_source(instance), check_at=timezone.now())


# Signals, since connections are in a lower layer.
post_save.connect(_follow_connection, sender=Connection)
post_delete.connect(_follow_connection, sender=Connection)
