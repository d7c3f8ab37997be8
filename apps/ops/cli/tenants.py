"""`towpath tenant`, and the --tenant option that other commands share."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from apps.ops.cli.database import open_portal
from apps.ops.cli.lookups import find_member
from apps.ops.cli.output import print_table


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
    """Add and list tenants."""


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

    rows = Tenant.objects.values_list("slug", "name", "time_zone")
    print_table(("Slug", "Name", "Time zone"), rows, empty="No tenants yet. Try `towpath tenant add`.")
