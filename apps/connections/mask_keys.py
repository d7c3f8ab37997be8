"""Keeps each tenant's secret for `mask: hash`."""

import secrets

from apps.connections.encryption import decrypt, encrypt
from apps.connections.models import MaskKey
from apps.engine.errors import StepError

KEY_BYTES = 32


def ensure_mask_key(tenant_id: int) -> MaskKey:
    """Return the tenant's key, and create it if there is none. It never changes, or every hash would."""
    sealed = encrypt({"key": secrets.token_hex(KEY_BYTES)})
    return MaskKey.objects.get_or_create(tenant_id=tenant_id, defaults={"sealed_key": sealed})[0]


def load_mask_key(tenant_id: int) -> bytes:
    try:
        return bytes.fromhex(decrypt(ensure_mask_key(tenant_id).sealed_key, owner="")["key"])
    except StepError as error:
        raise StepError(
            error.code,
            "The tenant's key for `mask` was stored with an encryption key that this site no longer has. "
            "Restore that encryption key, since any other key for `mask` would change every hash.",
        ) from None


def drop_unreadable_mask_keys() -> list[str]:
    """Delete the keys that cannot be decrypted, so that new ones are made. Return their tenants' slugs."""
    slugs = []
    for key in MaskKey.objects.select_related("tenant"):
        try:
            decrypt(key.sealed_key, owner="")
        except StepError:
            slugs.append(key.tenant.slug)
            key.delete()
    return slugs
