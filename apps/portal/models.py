from django.db import models

from apps.permissions.restrict import Ownership, RestrictedQuerySet
from apps.tenants.models import Tenant

HOME = "home"


class Layout(models.Model):
    """A tenant's page of web parts. The home page has no row until an admin changes it."""

    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="layouts")
    slug = models.SlugField()  # It stays when the page is renamed, so that links go on working.
    title = models.CharField(max_length=40)
    parts = models.JSONField(default=list, blank=True)  # ids, from the top

    ownership = Ownership(tenant="tenant")
    objects = RestrictedQuerySet["Layout"].as_manager()

    class Meta:
        verbose_name = "page"
        ordering = ["id"]
        constraints = [models.UniqueConstraint(fields=["tenant", "slug"], name="layout_slug_unique")]

    def __str__(self) -> str:
        return self.title

    @property
    def is_home(self) -> bool:
        return self.slug == HOME


class CallCount(models.Model):
    """How often a token, or an address without one, has called the API in one minute."""

    minute = models.BigIntegerField()  # since 1970
    caller = models.CharField(max_length=64)
    calls = models.PositiveIntegerField(default=0)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["minute", "caller"], name="call_count_unique")]

    def __str__(self) -> str:
        return f"{self.calls} calls"
