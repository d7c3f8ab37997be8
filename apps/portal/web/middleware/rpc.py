"""Shows a waiting page while a view needs a worker's reply, so that a slow source holds no web thread."""

import re
import secrets
import time
from collections.abc import Callable
from http import HTTPStatus

from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import render
from django.utils.cache import add_never_cache_headers

from apps.execution.models import RpcRequest
from apps.execution.worker import rpc
from apps.ui.sites import console, tenant_site

TOKEN = re.compile(r"(?:^|&)waiting=([0-9a-f]{32})$")
# Most replies come this soon, and then no waiting page flashes by.
PAGE_WAIT_SECONDS = 0.5
RETRY_AFTER_SECONDS = 5


class RpcMiddleware:
    def __init__(self, get_response: Callable[[HttpRequest], HttpResponse]) -> None:
        self.get_response = get_response

    def __call__(self, request: HttpRequest) -> HttpResponse:
        if request.path_info.startswith("/api/"):
            return self.get_response(request)
        token = _pop_token(request)
        earlier = list(RpcRequest.objects.filter(page_token=token)) if token else []
        if token and "Towpath-Poll" in request.headers:
            state = "expired" if not earlier else "ready" if all(map(rpc.check_reply, earlier)) else "waiting"
            return JsonResponse({"state": state}, headers={"Cache-Control": "no-store"})
        # A used token stays in the browser's history, and must not lead a later request to an old reply.
        token = token if earlier else secrets.token_hex(16)
        page = rpc.Page(token, time.monotonic() + PAGE_WAIT_SECONDS, has_requests=bool(earlier))
        previous = rpc.current_page.set(page)
        try:
            response = self.get_response(request)
        finally:
            rpc.current_page.reset(previous)
        if page.has_requests and response.status_code != HTTPStatus.ACCEPTED:
            RpcRequest.objects.filter(page_token=token).delete()
        return response

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        if isinstance(error, rpc.TooManyWaiting):
            detail = "Too many calls are waiting for a connection to answer. Make fewer at once."
            headers = {"Retry-After": str(RETRY_AFTER_SECONDS)}
            return JsonResponse({"code": "throttled", "detail": detail}, status=429, headers=headers)
        if isinstance(error, rpc.Pending) and (page := rpc.current_page.get()):
            separator = "&" if request.META.get("QUERY_STRING") else "?"
            context = {
                **(tenant_site if hasattr(request, "tenant") else console).each_context(request),
                "title": f"Waiting for {error}",
                "url": f"{request.get_full_path()}{separator}waiting={page.token}",
                "fields": list(request.POST.lists()),
                "messages": (),  # They are kept for the page that follows.
            }
            response = render(request, "portal/waiting.html", context, status=HTTPStatus.ACCEPTED)
            add_never_cache_headers(response)
            return response
        return None


def _pop_token(request: HttpRequest) -> str:
    """Remove the token from the query, so that the view sees the request as it was first sent."""
    query = request.META.get("QUERY_STRING", "")
    if not (match := TOKEN.search(query)):
        return ""
    request.META["QUERY_STRING"] = query[: match.start()]
    vars(request).pop("GET", None)  # Django parses the query again when it is next read.
    return match[1]
