"""`towpath connection`."""

from typing import TYPE_CHECKING

import click

from config.cli.passwords import password_option, read_password
from config.cli.tables import print_table
from config.cli.tenants import in_tenant

if TYPE_CHECKING:
    from apps.connections.models import Connection
    from apps.permissions.models import Member


@click.group()
def connection() -> None:
    """Add, change, test and list connections."""


@connection.command()
@click.argument("name")
@click.argument("url")
@password_option
@in_tenant
def add(member: "Member", name: str, url: str, password_stdin: bool) -> None:
    """Add a database or a folder of files.

    \b
    postgresql://user:password@host:5432/database
    sqlite:////absolute/path/file.db
    file:///absolute/folder
    """
    from apps.connections.services import add_connection

    password = read_password() if password_stdin else ""
    added = add_connection(member=member, name=name, url=url, password=password)
    click.echo(f"Added the connection {name}: {added.display_url}")


@connection.command()
@click.argument("name")
@click.argument("url")
@password_option
@in_tenant
def change(member: "Member", name: str, url: str, password_stdin: bool) -> None:
    """Give a connection another address or password."""
    from apps.connections.services import change_connection

    password = read_password() if password_stdin else ""
    changed = change_connection(member=member, connection=_find(member, name), url=url, password=password)
    click.echo(f"Changed the connection {name}: {changed.display_url}")


@connection.command()
@click.argument("name")
@in_tenant
def test(member: "Member", name: str) -> None:
    """Connect, and say what answered."""
    from apps.execution.questions import try_connection

    click.echo(try_connection(member=member, connection=_find(member, name)))


@connection.command("list")
@in_tenant
def list_connections(member: "Member") -> None:
    """List a tenant's connections, without their passwords."""
    from apps.connections.models import Connection

    rows = [(one.name, one.display_url) for one in Connection.objects.restrict(member)]
    print_table(("Name", "URL"), rows, empty="No connections yet. Try `towpath connection add`.")


def _find(member: "Member", name: str) -> "Connection":
    from apps.connections.models import Connection

    if found := Connection.objects.restrict(member).filter(name=name).first():
        return found
    raise click.ClickException(
        f"There is no connection named {name}. See `towpath connection list --tenant {member.tenant.slug}`."
    )
