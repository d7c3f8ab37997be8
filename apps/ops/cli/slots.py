"""Drops replication slots from a command, so that no worker is needed for it."""

import click


def release_slots(*tenant_ids: int) -> None:
    """Drop the slots that the command has made needless, and warn of any that are left."""
    from apps.cdc.services import release_unneeded

    for warning in release_unneeded(tenant_ids):
        click.echo(warning, err=True)
