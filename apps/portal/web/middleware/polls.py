"""Tells an open page when its user's rights have changed, so that it stops showing what they may not see."""

from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from django.http import HttpRequest, HttpResponse, JsonResponse

from apps.ui.live import pace as pacing
from apps.ui.live.polls import is_poll, read_poll
from apps.ui.live.rights import describe_rights
from apps.ui.views import Page

REFUSALS = (HTTPStatus.FOUND, HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)


class PollMiddleware:
    """It comes before the session's, so that a late poll cannot delete the cookie of a newer session."""

    def __init__(self, get_response: Callable[[HttpRequest], HttpResponse]) -> None:
        self.get_response = get_response

    def __call__(self, request: HttpRequest) -> HttpResponse:
        if not is_poll(request):
            with pacing.pace.give_way():
                return self.get_response(request)
        pacing.pace.hold_poll()
        response = self.get_response(request)
        # One answer for every refusal tells nothing of whether the tenant exists.
        if response.status_code in REFUSALS:
            response = JsonResponse({"rights": "", "digest": ""})
        response["Cache-Control"] = "no-store"
        return response

    def process_view(self, request: HttpRequest, view: Any, *arguments: object) -> HttpResponse | None:
        """Answer for any page that has no panel to update, without running its view."""
        if not is_poll(request):
            return None
        if not request.user.is_authenticated:
            return HttpResponse(status=HTTPStatus.UNAUTHORIZED)
        poll, (rights, digest) = read_poll(request), describe_rights(request)
        if digest != poll.rights:
            return JsonResponse({"rights": rights, "digest": digest})
        has_panels = poll.copies and issubclass(getattr(view, "view_class", object), Page)
        return None if has_panels else HttpResponse(status=HTTPStatus.NO_CONTENT)
