from array import array
from datetime import timedelta, tzinfo
from typing import Any
from uuid import uuid4
from zoneinfo import ZoneInfo

from django.conf import settings
from django.db import models
from django.db.models.functions import Now
from django.db.models.signals import post_delete
from django.dispatch import receiver
from django.utils import timezone

from apps.permissions.restrict import Ownership, RestrictedQuerySet
from apps.storage.services import discard
from apps.tenants.models import Tenant

KEPT = timedelta(hours=24)


def make_lease() -> Any:
    # Nothing renews it while a workbook is being zipped and stored, so it is longer than a node's.
    return Now() + timedelta(seconds=3 * settings.TOWPATH_LEASE_SECONDS)


class State(models.TextChoices):
    QUEUED = "queued"
    WRITING = "writing"
    STREAMING = "streaming"  # A text file is being sent. The row exists only for the export limit.
    READY = "ready"
    FAILED = "failed"


class Export(models.Model):
    """A request to write some rows of a list to a file."""

    id = models.UUIDField(primary_key=True, default=uuid4)
    tenant = models.ForeignKey(Tenant, models.CASCADE, null=True, related_name="+")  # None in the console
    owner = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="+")
    source = models.CharField(max_length=200)  # the `name` of its list
    rights = models.JSONField()  # what its owner could see when asking
    format = models.CharField(max_length=4)
    filename = models.CharField(max_length=200)
    columns = models.JSONField()
    is_for_scripts = models.BooleanField(default=False)  # names and stored values, not the page's labels
    packed_ids = models.BinaryField()  # the rows and their order, as they were when asked for
    total = models.PositiveIntegerField()
    written = models.PositiveIntegerField(default=0)
    state = models.CharField(max_length=10, choices=State)
    attempt = models.PositiveSmallIntegerField(default=0)
    error = models.TextField(blank=True)
    created_at = models.DateTimeField(default=timezone.now)
    # While it is written this is a lease. Otherwise it is when the export is removed.
    held_until = models.DateTimeField()

    ownership = Ownership(tenant="tenant", user="owner")
    objects = RestrictedQuerySet["Export"].as_manager()

    def __str__(self) -> str:
        return self.filename

    @property
    def ids(self) -> "array[int]":
        return array("q", bytes(self.packed_ids))

    @property
    def zone(self) -> tzinfo:
        return self.tenant.zone if self.tenant else ZoneInfo(settings.TIME_ZONE)

    @property
    def is_active(self) -> bool:
        return self.state not in (State.READY, State.FAILED)

    @property
    def path(self) -> str:
        return self.get_path(self.attempt)

    def get_path(self, attempt: int) -> str:
        """Return an attempt's own path, since a worker presumed dead may still write its file."""
        return f"exports/{self.pk}-{attempt}.{self.format}"


@receiver(post_delete, sender=Export)
def _delete_files(instance: Export, **kwargs: Any) -> None:
    # As a signal, this also covers the exports that are deleted with their tenant or owner.
    discard(instance.get_path(attempt) for attempt in range(1, instance.attempt + 1))
