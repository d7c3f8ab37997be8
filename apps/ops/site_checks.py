"""Check that a process has the same file storage and keys as the rest of its site."""

import os
from uuid import uuid4

from django.conf import settings
from django.core.cache import cache
from django.core.exceptions import ImproperlyConfigured
from django.core.files.base import ContentFile
from django.core.files.storage import default_storage

from config.keys import KeyFile

FOLDER = "site-id"
KEY = "file-storage"


def check_keys() -> None:
    """Refuse generated keys with a shared storage: it implies several machines, each with its own keys."""
    is_generated = isinstance(settings.TOWPATH_ENCRYPTION_KEYS, KeyFile) or not os.environ.get("SECRET_KEY")
    if is_generated and os.environ.get("TOWPATH_FILES_URL"):
        raise ImproperlyConfigured(
            "With TOWPATH_FILES_URL, give every process the same SECRET_KEY and TOWPATH_ENCRYPTION_KEYS. "
            f"Those in use so far are in secret_key and encryption_keys, in {settings.TOWPATH_PRIVATE}."
        )


def check_file_storage() -> None:
    """Look for the marker file that the site's first process stored, and named in the database.

    Otherwise a site would seem to work until one machine needed a file that another had stored.
    """
    if cache.get(KEY) is None:
        name = default_storage.save(f"{FOLDER}/{uuid4().hex}", ContentFile(b"Towpath looks for this file.\n"))
        if not cache.add(KEY, name, timeout=None):
            default_storage.delete(name)
    if not default_storage.exists(cache.get(KEY)):
        raise ImproperlyConfigured(
            "This process does not have the file storage that the site uses. Give every process the same "
            "TOWPATH_FILES_URL: a bucket, or a folder that all have mounted. If the storage has moved, copy "
            "its files. If they are lost, put an empty file in it named "
            f"{cache.get(KEY)}."
        )
