"""Moves stored secrets to the first encryption key. TOWPATH_SEALED_FIELDS says where they are."""

from collections.abc import Iterator, Sequence
from typing import Any

from cryptography.fernet import Fernet, InvalidToken, MultiFernet
from django.apps import apps
from django.conf import settings
from django.db import transaction

from apps.permissions import audit


def _find_old() -> Iterator[tuple[Any, Any, str]]:
    first = Fernet(settings.TOWPATH_ENCRYPTION_KEYS[0])
    for label, lookup in settings.TOWPATH_SEALED_FIELDS:
        model = apps.get_model(label)
        for pk, sealed in list(model.objects.values_list("pk", lookup)):
            try:
                if sealed:
                    first.decrypt(sealed)
            except InvalidToken:
                yield model, pk, lookup


def list_stragglers() -> list[str]:
    return [f"{model._meta.verbose_name} {pk}" for model, pk, _ in _find_old()]


def reseal(*, former_keys: Sequence[str] = ()) -> int:
    """Returns how many secrets were moved. One that no key opens is left as it is."""
    cipher = MultiFernet([Fernet(key) for key in (*settings.TOWPATH_ENCRYPTION_KEYS, *former_keys)])
    moved = sum(_reseal(cipher, *place) for place in _find_old())
    audit.record_on_site(None, "keys.rotate", "Encryption keys", secrets=moved)
    return moved


@transaction.atomic
def _reseal(cipher: MultiFernet, model: Any, pk: Any, lookup: str) -> bool:
    # Read again under a lock, or a secret that was changed a moment ago would be put back.
    row, (field, _, key) = model.objects.filter(pk=pk), lookup.partition("__")
    value = row.select_for_update().values_list(field, flat=True).first()
    if not (sealed := value.get(key) if value and key else value):
        return False
    try:
        fresh = cipher.rotate(sealed).decode()
    except InvalidToken:
        return False
    return bool(row.update(**{field: {**value, key: fresh} if key else fresh}))
