"""`towpath tenant`, and the --tenant option that other commands share."""

import sys
import time
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from apps.ops.cli.database import open_portal
from apps.ops.cli.lookups import find_member, find_tenant
from apps.ops.cli.output import print_table

if TYPE_CHECKING:
    from apps.tenants.models import Tenant

POLL_SECONDS = 0.2


def in_tenant(command: Callable[..., None]) -> Callable[..., None]:
    """Add the --tenant option to a command, and pass it the command line's `member` in that tenant."""

    @click.option("--tenant", "slug", required=True, metavar="SLUG", help="The tenant to act in.")
    @wraps(command)
    def with_member(slug: str, **options: Any) -> None:
        open_portal()
        command(member=find_member(slug), **options)

    return with_member


@click.group()
def tenant() -> None:
    """Add, list, suspend and delete tenants."""


@tenant.command()
@click.argument("slug")
@click.option("--name", default="", help="The name that pages show, if not the slug.")
@click.option("--time-zone", default="UTC", help="Such as Europe/Paris.")
def add(slug: str, name: str, time_zone: str) -> None:
    """Add a tenant, with the built-in roles."""
    open_portal()
    from apps.permissions.provision import create_tenant

    create_tenant(slug=slug, name=name, time_zone=time_zone)
    click.echo(f"Added the tenant {slug}.")


@tenant.command("list")
def list_tenants() -> None:
    """List the tenants."""
    open_portal()
    from apps.tenants.models import Tenant

    rows = [(one.slug, one.name, one.time_zone, one.state) for one in Tenant.objects.all()]
    print_table(
        ("Slug", "Name", "Time zone", "State"), rows, empty="No tenants yet. Try `towpath tenant add`."
    )


@tenant.command()
@click.argument("slug")
def suspend(slug: str) -> None:
    """Stop a tenant's runs, start no more, and turn its members and tokens away."""
    open_portal()
    from apps.ops.tenants.suspension import suspend_tenant

    found = find_tenant(slug)
    if found.state == "suspended":
        click.echo(f"The tenant {slug} is already suspended.")
    else:
        click.echo(f"Suspended the tenant {slug}. Runs told to stop: {suspend_tenant(tenant=found):,}.")


@tenant.command()
@click.argument("slug")
def resume(slug: str) -> None:
    """Let a suspended tenant work again, and say what it missed."""
    open_portal()
    from apps.ops.tenants.suspension import resume_tenant

    found = find_tenant(slug)
    if found.state == "active":
        click.echo(f"The tenant {slug} is not suspended.")
    else:
        click.echo("\n".join([f"Resumed the tenant {slug}.", *resume_tenant(tenant=found).notes]))


@tenant.command()
@click.argument("slug")
@click.option("--yes", is_flag=True, help="Do not ask for the slug.")
def delete(slug: str, yes: bool) -> None:
    """Delete a tenant with all that the portal stores about it. What it loaded stays in its targets."""
    open_portal()
    from apps.core.formats import show_controls
    from apps.ops.tenants.deletion import delete_tenant
    from apps.ops.tenants.summary import describe_deletion

    found, typed = find_tenant(slug), slug
    if not found.deleting_since:
        summary = describe_deletion(tenant=found)
        for heading, lines in {"Deleted for good:": summary.goes, "What stays:": summary.stays}.items():
            click.echo("\n- ".join([heading, *map(show_controls, lines)]))
        if not yes:
            if not sys.stdin.isatty():
                raise click.ClickException(
                    "Nothing was deleted. There is no terminal to ask on, so add --yes."
                )
            typed = click.prompt(f"To delete {slug}, type its slug", err=True).strip()
    delete_tenant(tenant=found, slug=typed, seconds=0)
    _finish_deletion(found)
    click.echo(f"Deleted the tenant {slug}.")


def _finish_deletion(found: "Tenant") -> None:
    """Do the workers' part too, since none may be running. Warn of each slot that is left."""
    from apps.cdc.guard import check_now
    from apps.cdc.models import Subscription
    from apps.execution.worker.foreground import recover_without_server
    from apps.ops.tenants.deletion import WORKER_SECONDS, advance_deletion
    from apps.tenants.models import Tenant

    shown = ""
    while not advance_deletion(found.pk, seconds=WORKER_SECONDS):
        note = Tenant.objects.filter(pk=found.pk).values_list("deletion_note", flat=True).first()
        if note:
            recover_without_server()
            check_now(Subscription.objects.filter(tenant=found.pk).releasing().filter(problem=""))
            time.sleep(POLL_SECONDS)
        if (note := note or "Deleting its rows.") != shown:
            click.echo(shown := note, err=True)
    for one in Subscription.objects.filter(tenant=None, tenant_slug=found.slug):
        trying = "" if one.is_stray else "Towpath keeps trying while its scheduler and a worker run."
        click.echo(
            " ".join(filter(None, [one.explain_leftover(), one.problem, trying, one.drop_advice])), err=True
        )
