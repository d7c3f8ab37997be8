from uuid import uuid4

from django.db import models

from apps.connections.models import Connection
from apps.engine.worker import wire
from apps.nodes.models import Node


class RpcRequest(models.Model):
    """A `Call` for a worker or a remote agent. The row is deleted once its reply has been used."""

    tenant_id = models.BigIntegerField(default=0)
    connection = models.ForeignKey(Connection, models.CASCADE, related_name="+", null=True)
    unsaved = models.JSONField(default=dict)  # or the fields of a connection that is tried before it is added
    agent = models.CharField(max_length=100)
    question = models.CharField(max_length=200)  # the handler's name
    arguments = models.JSONField()
    then = models.CharField(max_length=200, default="")  # as module:function
    context = models.JSONField(default=dict)
    is_awaited = models.BooleanField(default=True)  # by a page or a call, which reads `reply`
    keep_until = models.DateTimeField(null=True)  # if set, it is offered again until it is answered
    asked_at = models.DateTimeField(auto_now_add=True)
    is_taken = models.BooleanField(default=False)
    reply = models.TextField(blank=True)  # JSON, as text: a value from a source may hold what jsonb refuses
    # A page that is sent again finds its earlier requests by these two.
    page_token = models.CharField(max_length=32, blank=True)
    digest = models.CharField(max_length=64, blank=True)

    class Meta:
        db_table = "execution_errand"

    def __str__(self) -> str:
        return self.question


class UnsettledClaim(models.Model):
    """A node whose outcome was declared unknown. Its agent goes on asking the target, ever less often."""

    node = models.OneToOneField(Node, models.CASCADE, primary_key=True, related_name="+")
    agent = models.CharField(max_length=100)
    attempts = models.PositiveIntegerField(default=0)
    retry_at = models.DateTimeField(db_index=True)

    def __str__(self) -> str:
        return f"Node {self.node_id}"


class ProcessHeartbeat(models.Model):
    """The latest heartbeat of a worker or scheduler. A process that shuts down cleanly deletes its row."""

    class Kind(models.TextChoices):
        WORKER = "worker"
        SCHEDULER = "clock"

    id = models.UUIDField(primary_key=True)
    kind = models.CharField(max_length=10, choices=Kind)
    agent = models.CharField(max_length=100, blank=True)
    host = models.CharField(max_length=255)
    pid = models.PositiveIntegerField()
    concurrency = models.PositiveIntegerField(null=True)
    version = models.CharField(max_length=40, blank=True)  # only of a remote agent's process
    started_at = models.DateTimeField()
    seen_at = models.DateTimeField()

    class Meta:
        db_table = "execution_pulse"

    def __str__(self) -> str:
        return f"{self.host}:{self.pid}"

    @property
    def has_wrong_version(self) -> bool:
        return bool(self.version) and not wire.is_compatible(self.version)


class Consumer(models.TextChoices):
    """The readers of the outbox."""

    ROLLUPS = "rollups"
    ALERTS = "alerts"
    AFTER = "after"


class RunChange(models.Model):
    """An entry in the outbox: a change to a run that one consumer has yet to process."""

    consumer = models.CharField(max_length=20, default=Consumer.ROLLUPS)
    run_id = models.BigIntegerField()
    is_deletion = models.BooleanField(default=False)

    class Meta:
        indexes = [models.Index(fields=["consumer", "id"], name="run_change_pending")]

    def __str__(self) -> str:
        return f"Run {self.run_id}"


class TenantDispatch(models.Model):
    """When a worker last took one of a tenant's nodes. Tenants that are equally busy take turns by this."""

    # With a constraint, a claim would wait for whoever has locked the tenant's row.
    tenant = models.OneToOneField(
        "tenants.Tenant", models.CASCADE, primary_key=True, related_name="dispatch", db_constraint=False
    )
    served_at = models.DateTimeField()

    def __str__(self) -> str:
        return f"Tenant {self.tenant_id}"


class TableLoad(models.Model):
    """A record that a node was granted a target table to write."""

    node = models.ForeignKey(Node, models.CASCADE, related_name="table_loads", db_index=False)
    identity = models.CharField(max_length=64)  # as in TableUse
    counts = models.JSONField(null=True)  # this table's part of the node's, if that has child tables

    class Meta:
        constraints = [models.UniqueConstraint(fields=["node", "identity"], name="table_load_unique")]
        indexes = [models.Index(fields=["identity", "node"], name="table_load_by_table")]

    def __str__(self) -> str:
        return f"Node {self.node_id}"


class StartKey(models.Model):
    """A caller's idempotency key for starting a run. It outlives the run, which may be deleted."""

    workflow = models.ForeignKey("workflows.Workflow", models.CASCADE, related_name="+", db_index=False)
    user = models.ForeignKey("auth.User", models.CASCADE, related_name="+")
    key = models.CharField(max_length=200)
    request_digest = models.CharField(max_length=64)
    run_number = models.BigIntegerField()
    used_at = models.DateTimeField(db_index=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["workflow", "user", "key"], name="start_key_unique")]

    def __str__(self) -> str:
        return self.key


class DoubtedRun(models.Model):
    """A run that was unfinished in a restored backup. The row lasts until someone restarts the run."""

    run = models.OneToOneField("runs.Run", models.CASCADE, primary_key=True, related_name="+")

    def __str__(self) -> str:
        return f"Run {self.run_id}"


class SiteState(models.Model):
    """The single row that distinguishes this database from an older copy of it."""

    id = models.UUIDField(primary_key=True, default=uuid4)
    location = models.JSONField()  # what identifies the file, or the cluster and the database
    position = models.BigIntegerField(default=0)  # it grows with each claim
    advanced_at = models.DateTimeField()
    reconciled_at = models.DateTimeField(null=True)

    def __str__(self) -> str:
        return f"Position {self.position}"

    def is_behind(self, positions: dict[str, int]) -> bool:
        if not self.location:
            # The site has just been upgraded, so any witness was written after this copy was made.
            return bool(positions)
        return self.position < positions.get(str(self.pk), 0)
