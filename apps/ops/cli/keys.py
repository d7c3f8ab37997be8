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

    from apps.ops.key_rotation import reencrypt_secrets
    from config.keys import KeyFile

    site_keys = settings.TOWPATH_ENCRYPTION_KEYS
    if isinstance(site_keys, KeyFile):
        site_keys.add_key()
    elif len(site_keys) == 1:
        raise click.ClickException(
            "TOWPATH_ENCRYPTION_KEYS holds one key. Add a new one at its end and restart each process. Then "
            "move it to the front, restart them again, and repeat this command."
        )
    click.echo(f"Secrets encrypted again: {reencrypt_secrets()}.")
    _report()


@keys.command()
def check() -> None:
    """Report whether any stored secret needs an old key."""
    open_portal()
    _report()


def _report() -> None:
    from django.conf import settings

    from apps.ops.key_rotation import list_stale_secrets

    site_keys = settings.TOWPATH_ENCRYPTION_KEYS
    if stale := list_stale_secrets():
        raise click.ClickException(
            f"Keep the old keys. The first key does not open {len(stale)} of the secrets: "
            f"{', '.join(stale[:20])}. If `towpath keys rotate` leaves them, their key is missing: "
            "restore it, or enter them again."
        )
    click.echo("The first key opens every stored secret.")
    if len(site_keys) > 1:
        place = getattr(site_keys, "path", "TOWPATH_ENCRYPTION_KEYS")
        click.echo(f"The keys after the first can be removed from {place}. Older backups still need them.")
