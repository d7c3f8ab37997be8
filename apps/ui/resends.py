"""Keeps a form that is answered with a page from acting again when the browser sends it again.

Most forms redirect, so a reload repeats nothing. One that shows a secret cannot, without storing the secret.
"""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager

from django.conf import settings
from django.core.cache import cache
from django.http import HttpRequest

from apps.core.errors import Refused

TOKEN_RESENT = (
    "This form has made a token already, which cannot be shown again. "
    "If you have lost it, revoke it and make another."
)


@contextmanager
def only_once(request: HttpRequest, refusal: str) -> Iterator[None]:
    """Run the block, or raise Refused if it has run for this very form. A refused block does not count."""
    # Django masks the CSRF token afresh for each page, so it tells one showing of a form from the next.
    if not request.POST.get("csrfmiddlewaretoken"):
        yield
        return
    sent = json.dumps([request.path, list(request.POST.lists())])
    key = f"sent:{hashlib.sha256(sent.encode()).hexdigest()}"
    # The cache is a table, so of two requests at once only one can add the key.
    if not cache.add(key, True, settings.SESSION_COOKIE_AGE):
        raise Refused(refusal)
    try:
        yield
    except Refused:
        cache.delete(key)
        raise
