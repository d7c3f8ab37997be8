"""`towpath status`."""

import json

import click

from apps.ops.cli.database import open_portal
from apps.ops.cli.lookups import find_member
from apps.ops.cli.output import print_table


@click.command()
@click.option("--tenant", "slug", metavar="SLUG", help="The tenant to report on.")
@click.option("--all-tenants", is_flag=True, help="Report on every tenant, which is the default.")
@click.option("--unhealthy", is_flag=True, help="List only the workflows that are failing or stale.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def status(slug: str | None, all_tenants: bool, unhealthy: bool, as_json: bool) -> None:
    """Show each workflow's health, worst first. Exit with 1 if any is failing or stale."""
    if slug is not None and all_tenants:
        raise click.UsageError("Give either --tenant or --all-tenants.")
    open_portal()
    from apps.core.db.locks import database_now
    from apps.core.formats import format_age, show_controls
    from apps.health.assess import Health, assess
    from apps.tenants.models import Tenant
    from apps.workflows.models import Workflow

    now, tenants = database_now(), Tenant.objects.in_bulk()
    workflows = Workflow.objects.all() if slug is None else Workflow.objects.restrict(find_member(slug))
    found = [
        (tenants[one.tenant_id], one)
        for one in assess(workflows.order_by("tenant__slug", "name"), now)
        if one.tenant_id in tenants and (one.is_unhealthy or not unhealthy)
    ]
    found.sort(key=lambda pair: Health.values.index(pair[1].health))
    if as_json:
        records = [
            {
                "tenant": tenant.slug,
                "workflow": one.workflow_name,
                "health": one.health,
                "reason": one.reason,
                "data_as_of": one.data_as_of and one.data_as_of.astimezone(tenant.zone).isoformat(),
            }
            for tenant, one in found
        ]
        click.echo(json.dumps(records, indent=2))
    else:
        rows = (
            (
                *(tenant.slug, one.workflow_name, one.health),
                format_age(now - one.data_as_of) if one.data_as_of else "-",
                show_controls(" ".join(one.reason.split())),
            )
            for tenant, one in found
        )
        empty = "No workflow is failing or stale." if unhealthy else "No workflows yet."
        print_table(("Tenant", "Workflow", "Health", "Age", "Reason"), rows, empty=empty)
    if any(one.is_unhealthy for _, one in found):
        raise SystemExit(1)
