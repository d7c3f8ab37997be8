"""Renders errors under /api/ as JSON when they arise outside an endpoint's own code."""

from django.conf import settings
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.utils.deprecation import MiddlewareMixin

from apps.portal.api import throttles

ERRORS = {
    400: ("invalid", "The request cannot be read. Check its host, and the size of its query."),
    404: ("not_found", "The API has no such path."),
    405: ("method_not_allowed", "This path does not take that method."),
    500: ("server_error", "Towpath failed, and its log says why. Tell a site admin."),
    503: ("unavailable", "Towpath cannot use its database just now. Try again shortly."),
}


class ApiErrorMiddleware(MiddlewareMixin):
    def process_response(self, request: HttpRequest, response: HttpResponse) -> HttpResponse:
        if response.status_code < 400 or not request.path_info.startswith("/api/"):
            return response
        if response.status_code == 401:
            # Only failures are refused, so another client at the same address cannot lock out a valid token.
            caller = f"from {request.META.get('REMOTE_ADDR', '')}"[:64]
            if wait := throttles.meter.count(caller, settings.TOWPATH_API_FAILURES_PER_MINUTE):
                detail = "Too many calls from this address had no valid token. Check yours."
                error = {"code": "throttled", "detail": detail}
                return JsonResponse(error, status=429, headers={"Retry-After": str(wait)})
        if response.get("Content-Type") != "application/json":
            code, detail = ERRORS.get(response.status_code, ("error", response.reason_phrase))
            response.content = JsonResponse({"code": code, "detail": detail}).content
            response["Content-Type"], response["Content-Length"] = "application/json", len(response.content)
        return response
