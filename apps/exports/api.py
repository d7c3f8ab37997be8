from typing import Any
from uuid import UUID

from django.http import HttpResponseBase
from django.urls import reverse
from rest_framework.negotiation import DefaultContentNegotiation
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from apps.execution.hints import hint_export
from apps.exports.models import Export, State
from apps.exports.services import find_export, open_file, start_export
from apps.exports.sources import Source
from apps.exports.views import read_list, send_file, send_text
from apps.permissions.api import get_member


class AnyAccept(DefaultContentNegotiation):
    """The path says what the file is, and errors are JSON whatever the client accepts."""

    def select_renderer(self, request: Request, renderers: Any, format_suffix: str | None = None) -> Any:
        return renderers[0], renderers[0].media_type


class ExportView(APIView):
    content_negotiation_class = AnyAccept


def _describe(request: Request, export: Export) -> dict[str, Any]:
    def locate(name: str) -> str:
        return request.build_absolute_uri(reverse(name, args=[export.pk]))

    return {
        **{name: getattr(export, name) for name in ("id", "state", "total", "written", "error")},
        "url": locate("api-export-detail"),
        "file": locate("api-export-file") if export.state == State.READY else None,
    }


class StartExport(ExportView):
    source_class: type[Source] = Source

    def get(self, request: Request, extension: str) -> HttpResponseBase:
        member, query = get_member(request), request.query_params.copy()
        columns = read_list(query, "columns")
        query.pop("columns", None)
        source = self.source_class(member.user, member)
        export = start_export(source=source, format=extension, query=query, columns=columns, for_scripts=True)
        if export.state == State.STREAMING:
            return send_text(export, source)
        hint_export()
        shown = _describe(request, export)
        return Response(shown, status=202, headers={"Location": shown["url"]})


class ExportDetail(ExportView):
    def get(self, request: Request, pk: UUID) -> Response:
        member = get_member(request)
        return Response(_describe(request, find_export(member.user, member, pk)))


class ExportFile(ExportView):
    def get(self, request: Request, pk: UUID) -> HttpResponseBase:
        member = get_member(request)
        export = find_export(member.user, member, pk)
        return send_file(export, open_file(member.user, member, export))
