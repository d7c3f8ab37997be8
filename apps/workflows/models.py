from django.db import models

from apps.engine.definition.parsing import load_definition
from apps.engine.definition.workflow import Definition
from apps.permissions.models import WorkflowType
from apps.permissions.restricting import Ownership, RestrictedQuerySet
from apps.tenants.models import Tenant


class Workflow(models.Model):
    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="workflows")
    name = models.CharField(max_length=100)
    type = models.ForeignKey(WorkflowType, models.PROTECT, related_name="+")
    description = models.TextField(blank=True)
    source_module = models.CharField(max_length=300, blank=True)
    # The newest version. It is empty only inside the transaction that saves the first.
    version = models.ForeignKey("Version", models.SET_NULL, null=True, related_name="+")
    checked_at = models.DateTimeField(null=True, help_text="When a start last looked for work.")
    created_at = models.DateTimeField(auto_now_add=True)

    ownership = Ownership(tenant="tenant", type="type")
    objects = RestrictedQuerySet["Workflow"].as_manager()

    class Meta:
        ordering = ["name"]
        constraints = [models.UniqueConstraint(fields=["tenant", "name"], name="workflow_name_unique")]

    def __str__(self) -> str:
        return self.name

    @property
    def definition(self) -> Definition:
        assert self.version is not None
        return self.version.definition


class Version(models.Model):
    """A workflow's definition as it was saved. It never changes, so a run can pin it."""

    workflow = models.ForeignKey(Workflow, models.CASCADE, related_name="versions")
    number = models.PositiveIntegerField()
    source = models.TextField()
    created_at = models.DateTimeField(auto_now_add=True)
    created_by = models.CharField(max_length=150)

    ownership = Ownership(tenant="workflow__tenant", type="workflow__type")
    objects = RestrictedQuerySet["Version"].as_manager()

    class Meta:
        ordering = ["-number"]
        constraints = [models.UniqueConstraint(fields=["workflow", "number"], name="version_number_unique")]

    def __str__(self) -> str:
        return f"v{self.number}"

    @property
    def definition(self) -> Definition:
        return load_definition(self.source)
