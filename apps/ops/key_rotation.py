"""Re-encrypt the fields in TOWPATH_SEALED_FIELDS with the first encryption key."""

from collections.abc import Iterator, Sequence
from typing import Any

from cryptography.fernet import Fernet, InvalidToken, MultiFernet
from django.apps import apps
from django.conf import settings
from django.db import transaction

from apps.permissions import audit


def _find_stale() -> Iterator[tuple[Any, Any, str]]:
    first = Fernet(settings.TOWPATH_ENCRYPTION_KEYS[0])
    for label, lookup in settings.TOWPATH_SEALED_FIELDS:
        model = apps.get_model(label)
        for pk, encrypted in list(model.objects.values_list("pk", lookup)):
            try:
                if encrypted:
                    first.decrypt(encrypted)
            except InvalidToken:
                yield model, pk, lookup


def list_stale_secrets() -> list[str]:
    """Return the records whose secrets the first key cannot decrypt."""
    return [f"{model._meta.verbose_name} {pk}" for model, pk, _ in _find_stale()]


def reencrypt_secrets(*, former_keys: Sequence[str] = ()) -> int:
    """Re-encrypt the stale secrets and return their number. Skip those that no key decrypts."""
    cipher = MultiFernet([Fernet(key) for key in (*settings.TOWPATH_ENCRYPTION_KEYS, *former_keys)])
    count = sum(_reencrypt(cipher, *place) for place in _find_stale())
    audit.record_on_site(None, "keys.rotate", "Encryption keys", secrets=count)
    return count


@transaction.atomic
def _reencrypt(cipher: MultiFernet, model: Any, pk: Any, lookup: str) -> bool:
    # Read again under a lock, or a secret that was changed a moment ago would be put back.
    row, (field, _, key) = model.objects.filter(pk=pk), lookup.partition("__")
    value = row.select_for_update().values_list(field, flat=True).first()
    if not (encrypted := value.get(key) if value and key else value):
        return False
    try:
        fresh = cipher.rotate(encrypted).decode()
    except InvalidToken:
        return False
    return bool(row.update(**{field: {**value, key: fresh} if key else fresh}))
