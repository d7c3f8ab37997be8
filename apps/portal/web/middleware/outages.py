"""Responds with 503 and Retry-After while the portal's database is unreachable."""

import logging
import sys
from collections.abc import Callable

from django.core.signals import got_request_exception
from django.http import HttpRequest, HttpResponse

from apps.core.db import outages

MARK = "towpath.outage"
MESSAGE = "Towpath cannot use its database just now. Try again shortly, and tell a site admin if this lasts."
RETRY_AFTER_SECONDS = 5


class OutageMiddleware:
    def __init__(self, get_response: Callable[[HttpRequest], HttpResponse]) -> None:
        self.get_response = get_response
        # Unlike `process_exception`, the signal also reports errors in other middleware.
        got_request_exception.connect(_mark_outage)
        logging.getLogger("django.request").addFilter(_is_no_outage)

    def __call__(self, request: HttpRequest) -> HttpResponse:
        response = self.get_response(request)
        if MARK not in request.META:
            return response
        headers = {"Retry-After": str(RETRY_AFTER_SECONDS)}
        return HttpResponse(MESSAGE, status=503, content_type="text/plain", headers=headers)


def _mark_outage(request: HttpRequest | None, **kwargs: object) -> None:
    if request and (error := sys.exception()) and outages.is_outage(error):
        request.META[MARK] = True
        outages.note(error)


def _is_no_outage(record: logging.LogRecord) -> bool:
    return MARK not in getattr(getattr(record, "request", None), "META", ())
