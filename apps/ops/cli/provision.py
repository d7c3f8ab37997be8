"""`towpath provision`."""

from pathlib import Path

import click

from apps.ops.cli.apply import watermarks_option
from apps.ops.cli.database import open_portal
from apps.ops.cli.slots import release_slots


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--check", is_flag=True, help="Show the difference and save nothing. Exit 1 if there is one.")
@click.option("--prune", is_flag=True, help="Remove what the file's lists leave out. Never a tenant.")
@watermarks_option
def provision(file: Path, check: bool, prune: bool, watermarks: str | None) -> None:
    """Make tenants, with their members, connections, alerts and workflows, match a YAML file.

    \b
    tenants:
      acme:
        name: Acme
        time_zone: Europe/Paris
        members: {ada: admin}
        connections:
          shop: {url: "postgresql://etl@db.example.com/shop", password_env: ACME_SHOP}
    """
    open_portal()
    from apps.ops.provision import service
    from apps.ops.provision.inputs import LocalInputs
    from apps.ops.provision.problems import InvalidFile
    from apps.tenants.models import Tenant
    from apps.workflows.files import read_text_file

    try:
        result = service.provision(
            text=read_text_file(file),
            inputs=LocalInputs(file),
            check=check,
            prune=prune,
            watermarks=watermarks or "",
        )
    except InvalidFile as error:
        problems = (f"{file}:{problem.line}: {problem.message}" for problem in error.problems)
        raise click.ClickException("\n".join([error.headline, *problems])) from None
    for change in result.changes:
        click.echo(change.describe(is_saved=result.is_saved))
        if check and change.difference:
            click.echo(change.difference)
    if not result.changes:
        click.echo("No difference.")
    for note in result.notes:
        click.echo(note)
    if check and result.changes:
        raise click.exceptions.Exit(1)
    if slugs := {change.tenant for change in result.changes}:
        release_slots(*Tenant.objects.filter(slug__in=slugs).values_list("pk", flat=True))
