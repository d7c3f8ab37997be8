"""Encrypt and decrypt stored secrets. Every secret of a connection passes through here."""

import json
from collections.abc import Mapping

from cryptography.fernet import Fernet, InvalidToken, MultiFernet
from django.conf import settings

from apps.engine.errors import StepError


def _cipher() -> MultiFernet:
    return MultiFernet([Fernet(key) for key in settings.TOWPATH_ENCRYPTION_KEYS])


def encrypt(secrets: Mapping[str, str]) -> str:
    return _cipher().encrypt(json.dumps(dict(secrets)).encode()).decode() if secrets else ""


def decrypt(encrypted: str, *, owner: str) -> dict[str, str]:
    if not encrypted:
        return {}
    try:
        return dict(json.loads(_cipher().decrypt(encrypted)))
    except InvalidToken:
        raise StepError(
            "secret_unreadable",
            f"The secrets of {owner} were stored with an encryption key that this site no longer has. "
            "Restore the key, or enter them again.",
        ) from None
