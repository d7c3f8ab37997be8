"""Look up the records that a command names. If one is missing, say what to try."""

from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from apps.connections.models import Connection
    from apps.permissions.models import Member
    from apps.runs.models import Run
    from apps.tenants.models import Tenant
    from apps.workflows.models import Workflow


def find_member(slug: str) -> "Member":
    from apps.permissions.members import command_line_member

    return command_line_member(find_tenant(slug))


def find_tenant(slug: str) -> "Tenant":
    from apps.tenants.models import Tenant

    if found := Tenant.objects.filter(slug=slug).first():
        return found
    raise click.ClickException(
        f"There is no tenant named {slug}. See `towpath tenant list`, or add it: `towpath tenant add {slug}`."
    )


def find_connection(member: "Member", name: str) -> "Connection":
    from apps.connections.models import Connection

    if found := Connection.objects.restrict(member).filter(name=name).first():
        return found
    raise click.ClickException(
        f"There is no connection named {name}. See `towpath connection list --tenant {member.tenant.slug}`."
    )


def find_run(member: "Member", run_id: int) -> "Run":
    from apps.runs.models import Run

    if found := Run.objects.restrict(member).filter(pk=run_id).first():
        return found
    raise click.ClickException(f"There is no run {run_id} in {member.tenant.slug}.")


def find_workflow(member: "Member", name: str) -> "Workflow":
    from apps.engine.definition.base import suggest
    from apps.workflows.models import Workflow

    workflows = Workflow.objects.restrict(member)
    if found := workflows.filter(name=name).first():
        return found
    advice = suggest(name, list(workflows.values_list("name", flat=True))) or "Save it with `towpath apply`."
    raise click.ClickException(f"There is no workflow named {name} in {member.tenant.slug}. {advice}")
