"""Quickly made tenants for Fleet to show."""

from datetime import timedelta

from django.utils import timezone

from apps.permissions.models import WorkflowType
from apps.tenants.models import Tenant
from apps.workflows.models import Freshness, LastOutcome, Version, Workflow
from tests.support.pages import add_run

REFUSED = "Connection warehouse failed: Connection refused. Check that the server is reachable."
SOURCE = "name: %s\nsteps: [{id: a, sql: {connection: warehouse, run: SELECT 1}}]\n"


def add_tenants(count, names=("orders", "stock"), prefix="shop"):
    """Add tenants whose workflows loaded three hours ago. `{}` in a name stands for the tenant's slug."""
    WorkflowType.objects.get_or_create(name="lake")
    slugs = [f"{prefix}-{number:03}" for number in range(count)]
    tenants = Tenant.objects.bulk_create(Tenant(slug=slug, name=slug.capitalize()) for slug in slugs)
    workflows = Workflow.objects.bulk_create(
        Workflow(tenant=tenant, name=name.format(tenant.slug), type_id="lake")
        for tenant in tenants
        for name in names
    )
    for version in Version.objects.bulk_create(
        Version(workflow=one, number=1, source=SOURCE % one.name) for one in workflows
    ):
        version.workflow.version = version
    Workflow.objects.bulk_update(workflows, ["version"])
    then = timezone.now() - timedelta(hours=3, minutes=5)
    loaded = {"data_as_of": then, "ended_well_at": then, "last_outcome": LastOutcome.NEW_DATA}
    Freshness.objects.bulk_create(Freshness(workflow=one, time_zone="UTC", **loaded) for one in workflows)
    return tenants


def fail(tenant, name="orders", error=REFUSED, code="connection_failed"):
    return add_run(
        tenant.workflows.get(name=name), "failed", error=error, error_code=code, is_unresolved=True
    )


def make_stale(tenant, name="stock"):
    rows = Freshness.objects.filter(workflow__tenant=tenant, workflow__name=name)
    rows.update(max_age="1h", limit="max_age", stale_at=timezone.now() - timedelta(hours=2))
