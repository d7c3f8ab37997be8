"""`towpath keys`."""

import click

from apps.ops.cli.database import open_portal


@click.group()
def keys() -> None:
    """Replace the key that encrypts stored secrets."""


@keys.command()
def rotate() -> None:
    """Encrypt every stored secret with a new key. The site may keep running.

    If TOWPATH_ENCRYPTION_KEYS is set, its first key is the new one. Otherwise one is generated.
    """
    open_portal()
    from django.conf import settings

    from apps.ops.key_rotation import reseal
    from config.keys import KeyFile

    known = settings.TOWPATH_ENCRYPTION_KEYS
    if isinstance(known, KeyFile):
        known.add_key()
    elif len(known) == 1:
        raise click.ClickException(
            "TOWPATH_ENCRYPTION_KEYS holds one key. Add a new one at its end and restart each process. Then "
            "move it to the front, restart them again, and repeat this command."
        )
    click.echo(f"Secrets encrypted again: {reseal()}.")
    _report()


@keys.command()
def check() -> None:
    """Say whether any stored secret needs an old key."""
    open_portal()
    _report()


def _report() -> None:
    from django.conf import settings

    from apps.ops.key_rotation import list_stragglers

    known = settings.TOWPATH_ENCRYPTION_KEYS
    if left := list_stragglers():
        raise click.ClickException(
            f"Keep the old keys. The first key does not open {len(left)} of the secrets: "
            f"{', '.join(left[:20])}. If `towpath keys rotate` leaves them, their key is missing: "
            "restore it, or enter them again."
        )
    click.echo("The first key opens every stored secret.")
    if len(known) > 1:
        place = getattr(known, "path", "TOWPATH_ENCRYPTION_KEYS")
        click.echo(f"The keys after the first can go from {place}. Older backups still need them.")
