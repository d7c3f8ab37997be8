from typing import Any
from uuid import UUID

from django.http import HttpResponseBase
from django.urls import reverse
from drf_spectacular.utils import OpenApiParameter, extend_schema, extend_schema_view
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from apps.execution.worker.queue import wake_for_exports
from apps.exports.models import Export, State
from apps.exports.services import find_export, open_file, start_export
from apps.exports.sources import Source
from apps.exports.web.views import read_list, send_file, send_text
from apps.permissions.api.authentication import get_member
from apps.ui.api.schema import FILE, describe_filters
from apps.ui.writers import CONTENT_TYPES


class ExportSerializer(serializers.Serializer[Any]):
    id = serializers.UUIDField()
    state = serializers.ChoiceField(State.choices)
    total = serializers.IntegerField()
    written = serializers.IntegerField()
    error = serializers.CharField()
    url = serializers.URLField(help_text="Poll this URL until the export is ready.")
    file = serializers.URLField(allow_null=True)


MEDIA_TYPES = {name: kind.partition(";")[0] for name, kind in CONTENT_TYPES.items()}


def _describe(request: Request, export: Export) -> dict[str, Any]:
    def locate(name: str) -> str:
        return request.build_absolute_uri(reverse(name, args=[export.pk]))

    return {
        **{name: getattr(export, name) for name in ("id", "state", "total", "written", "error")},
        "url": locate("api-export-detail"),
        "file": locate("api-export-file") if export.state == State.READY else None,
    }


class StartExport(APIView):
    source_class: type[Source] = Source

    def get(self, request: Request, extension: str) -> HttpResponseBase:
        member, query = get_member(request), request.query_params.copy()
        columns = read_list(query, "columns")
        query.pop("columns", None)
        source = self.source_class(member.user, member)
        export = start_export(source=source, format=extension, query=query, columns=columns, for_scripts=True)
        if export.state == State.STREAMING:
            return send_text(export, source)
        wake_for_exports()
        shown = _describe(request, export)
        return Response(shown, status=202, headers={"Location": shown["url"]})


def serve_export(name: str, source_class: type[Source], filterset: Any) -> Any:
    """Return the view that exports one list."""
    describe = extend_schema(
        summary=f"Export the {name} list",
        operation_id=f"{name}_export",
        description="CSV, TSV and JSON are streamed at once. A workbook is written by a worker.",
        parameters=[
            OpenApiParameter("extension", str, "path", enum=list(CONTENT_TYPES)),
            OpenApiParameter("columns", description="Names with commas between."),
            *describe_filters(filterset),
        ],
        responses={
            (200, MEDIA_TYPES["csv"]): FILE,
            (200, MEDIA_TYPES["tsv"]): FILE,
            (200, MEDIA_TYPES["json"]): {"type": "array", "items": {"type": "object"}},
            202: ExportSerializer,
        },
    )
    view: Any = type("Export", (StartExport,), {"source_class": source_class})
    return extend_schema_view(get=describe)(view).as_view()


class ExportDetail(APIView):
    @extend_schema(summary="Get an export's progress", responses=ExportSerializer)
    def get(self, request: Request, pk: UUID) -> Response:
        member = get_member(request)
        return Response(_describe(request, find_export(member.user, member, pk)))


class ExportFile(APIView):
    @extend_schema(summary="Download a workbook", responses={(200, MEDIA_TYPES["xlsx"]): FILE})
    def get(self, request: Request, pk: UUID) -> HttpResponseBase:
        member = get_member(request)
        export = find_export(member.user, member, pk)
        return send_file(export, open_file(member.user, member, export))
