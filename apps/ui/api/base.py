"""Pagination, parsing and error responses that every API endpoint shares."""

import io
import math
import re
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

from django.conf import settings
from django.core.exceptions import PermissionDenied, RequestDataTooBig, ValidationError
from django.http import Http404, HttpRequest, JsonResponse
from django.views.decorators.csrf import csrf_exempt
from rest_framework import exceptions, serializers
from rest_framework.negotiation import DefaultContentNegotiation
from rest_framework.pagination import CursorPagination
from rest_framework.parsers import JSONParser
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.urls import replace_query_param

from apps.core.errors import Invalid, Refused
from apps.ui.cursors import read_after

if TYPE_CHECKING:
    from rest_framework.views import APIView

MAX_DEPTH = 50
MAX_INPUT_VALUES = 10_000
PAGE_PARAMETERS = ("cursor", "limit")
UNSTORABLE = re.compile(r"[\x00\ud800-\udfff]")


class Pagination(CursorPagination):
    """Starts each page after the previous page's last row, so new rows never shift it."""

    page_size = 100
    page_size_query_param = "limit"
    max_page_size = 1000

    def paginate_queryset(self, queryset: Any, request: Request, view: "APIView | None" = None) -> list[Any]:
        size = self.get_page_size(request) or self.page_size
        rows, cursor = read_after(queryset, request.query_params.get("cursor"), size)
        self._next = cursor and replace_query_param(request.build_absolute_uri(), "cursor", cursor)
        return rows

    def get_paginated_response(self, data: Any) -> Response:
        return Response({"results": data, "next": self._next})

    def get_paginated_response_schema(self, schema: dict[str, Any]) -> dict[str, Any]:
        later = {"type": "string", "format": "uri", "nullable": True, "description": "The next page."}
        properties = {"results": schema, "next": later}
        return {"type": "object", "required": list(properties), "properties": properties}


class OffsetSerializer(serializers.Serializer[None]):
    """Chooses a page of a list that is worked out for each call, and so has no cursor."""

    offset = serializers.IntegerField(min_value=0, max_value=2**53, default=0)
    limit = serializers.IntegerField(
        min_value=1, max_value=Pagination.max_page_size, default=Pagination.page_size
    )


def link_next_page(request: Request, offset: int) -> str:
    return replace_query_param(request.build_absolute_uri(), "offset", offset)


class AlwaysJson(DefaultContentNegotiation):
    """Ignores the Accept header and `?format=`. A download's path names its format."""

    def select_renderer(self, request: Request, renderers: Any, format_suffix: str | None = None) -> Any:
        return renderers[0], renderers[0].media_type


class JsonParser(JSONParser):
    """Refuses values that are valid JSON but cannot be stored, so that no endpoint has to check."""

    def parse(self, stream: Any, media_type: str | None = None, parser_context: Any = None) -> Any:
        limit = settings.DATA_UPLOAD_MAX_MEMORY_SIZE
        if len(body := stream.read(limit + 1)) > limit:
            raise RequestDataTooBig
        try:
            data = super().parse(io.BytesIO(body), media_type, {"encoding": "utf-8"})
            _check_values(data, MAX_DEPTH)
        except RecursionError:
            raise exceptions.ParseError(f"The body nests more than {MAX_DEPTH} deep.") from None
        return data


def _check_values(value: Any, depth: int) -> None:
    if isinstance(value, dict | list):
        if not depth:
            raise RecursionError
        for part in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_values(part, depth - 1)
    elif isinstance(value, str) and UNSTORABLE.search(value):
        raise exceptions.ParseError("The body holds a NUL character, or half of a surrogate pair.")
    elif isinstance(value, float) and math.isinf(value):
        raise exceptions.ParseError("The body holds a number that is too large.")


class InputSerializer(serializers.Serializer[Any]):
    """A request's body or query. An unknown key is an error: a mistyped `range` must not load everything."""

    def to_internal_value(self, data: Any) -> Any:
        values = super().to_internal_value(data)
        if unknown := [key for key in data if key not in self.fields]:
            raise exceptions.ValidationError(
                {unknown[0]: f"Unknown. The keys are: {', '.join(self.fields)}."}
            )
        return values


def read(serializer: type[serializers.Serializer[Any]], data: Any) -> dict[str, Any]:
    # A serializer validates every item of a list, and reports each error, before it checks the list's length.
    if len(list(islice(_list_values(data), MAX_INPUT_VALUES + 1))) > MAX_INPUT_VALUES:
        raise Invalid(f"A request may hold {MAX_INPUT_VALUES:,} values at most.")
    checked = serializer(data=data)
    checked.is_valid(raise_exception=True)
    return dict(checked.validated_data)


def _list_values(data: Any) -> Iterator[Any]:
    yield data
    if isinstance(data, dict | list):
        for part in data.values() if isinstance(data, dict) else data:
            yield from _list_values(part)


def present_error(error: Exception, context: dict[str, Any]) -> Response | None:
    """Render an error as `{"code", "detail"}`, with `problems` where several things are wrong."""
    match error:
        case Invalid():
            problems = [{"line": one.line, "message": one.message} for one in getattr(error, "problems", ())]
            return _respond(400, "invalid", str(error), problems)
        case Refused():
            return _respond(409, "refused", str(error))
        case PermissionDenied():
            return _respond(403, "permission_denied", str(error))
        case Http404():
            return _respond(404, "not_found", "There is no such thing in this tenant, or you may not see it.")
        case RequestDataTooBig():
            return _respond(413, "too_large", "The request's body is too large.")
        case ValidationError():
            return present_error(exceptions.ValidationError(serializers.as_serializer_error(error)), context)
        case exceptions.ValidationError():
            fields = [{"field": field, "message": text} for field, text in _flatten(error.detail)]
            detail = " ".join(f"{one['field']}: {one['message']}".removeprefix(": ") for one in fields)
            return _respond(400, "invalid", detail, fields)
        case exceptions.APIException():
            response = _respond(error.status_code, error.default_code, str(error.detail))
            if challenge := getattr(error, "auth_header", None):
                response["WWW-Authenticate"] = challenge
            if wait := getattr(error, "wait", None):
                response["Retry-After"] = str(wait)
            return response
    return None


@csrf_exempt
def refuse_unknown_path(request: HttpRequest) -> JsonResponse:
    advice = "" if request.path.endswith("/") else " Most paths end with a slash."
    return JsonResponse({"code": "not_found", "detail": f"The API has no such path.{advice}"}, status=404)


def _respond(status: int, code: str, detail: str, problems: list[Any] | None = None) -> Response:
    return Response({"code": code, "detail": detail, **({"problems": problems} if problems else {})}, status)


def _flatten(detail: Any, field: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(detail, dict):
        for key, value in detail.items():
            yield from _flatten(value, field if key == "non_field_errors" else f"{field}.{key}".lstrip("."))
    elif isinstance(detail, list):
        for value in detail:
            yield from _flatten(value, field)
    else:
        yield field, str(detail)
