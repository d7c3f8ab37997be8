"""The OpenAPI description and its page. They hold no tenant's data, so they are public."""

import threading
from functools import cache
from typing import Any

from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import render
from django.views.decorators.http import require_safe
from drf_spectacular.generators import SchemaGenerator

# drf-spectacular loads its extensions on first use, and fails if two threads do so at once.
_describing = threading.Lock()


@cache
def describe_api() -> Any:
    return SchemaGenerator().get_schema(public=True)  # type: ignore[no-untyped-call]


@require_safe
def send_description(request: HttpRequest) -> JsonResponse:
    with _describing:
        description = describe_api()
    return JsonResponse(description)


@require_safe
def show_reference(request: HttpRequest) -> HttpResponse:
    return render(request, "portal/reference.html")
