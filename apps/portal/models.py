from django.db import models

from apps.permissions.restricting import Ownership, RestrictedQuerySet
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
