from typing import Any
from uuid import UUID

from django.contrib.auth.models import User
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
from apps.permissions.actors import SiteAdmin
from apps.permissions.api.authentication import get_member
from apps.permissions.api.base import SiteView
from apps.permissions.models import Member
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
        prefix = "api" if export.tenant_id else "api-site"
        return request.build_absolute_uri(reverse(f"{prefix}-{name}", args=[export.pk]))

    return {
        **{name: getattr(export, name) for name in ("id", "state", "total", "written", "error")},
        "url": locate("export-detail"),
        "file": locate("export-file") if export.state == State.READY else None,
    }


def _find_caller(request: Request) -> tuple[User, Member | None]:
    """Return the user with their member, or with None in the site API."""
    if isinstance(request.auth, SiteAdmin):
        return request.auth.user, None
    member = get_member(request)
    return member.user, member


class StartExport(APIView):
    source_class: type[Source] = Source

    def get(self, request: Request, extension: str) -> HttpResponseBase:
        query = request.query_params.copy()
        columns = read_list(query, "columns")
        query.pop("columns", None)
        source = self.source_class(*_find_caller(request))
        export = start_export(source=source, format=extension, query=query, columns=columns, for_scripts=True)
        if export.state == State.STREAMING:
            return send_text(export, source)
        wake_for_exports()
        shown = _describe(request, export)
        return Response(shown, status=202, headers={"Location": shown["url"]})


def serve_export(
    name: str, source_class: type[Source], filterset: Any, base: type[StartExport] = StartExport
) -> Any:
    """Return the view that exports one list."""
    describe = extend_schema(
        summary=f"Export the {name} list",
        operation_id=f"{name}_export".replace(" ", "_"),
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
    view: Any = type("Export", (base,), {"source_class": source_class})
    return extend_schema_view(get=describe)(view).as_view()


class ExportDetail(APIView):
    @extend_schema(summary="Get an export's progress", responses=ExportSerializer)
    def get(self, request: Request, pk: UUID) -> Response:
        return Response(_describe(request, find_export(*_find_caller(request), pk)))


class ExportFile(APIView):
    @extend_schema(summary="Download a workbook", responses={(200, MEDIA_TYPES["xlsx"]): FILE})
    def get(self, request: Request, pk: UUID) -> HttpResponseBase:
        user, member = _find_caller(request)
        export = find_export(user, member, pk)
        return send_file(export, open_file(user, member, export))


class StartSiteExport(SiteView, StartExport):
    """Exports a list of every tenant's rows."""

    has_own_filters = True


class SiteExportDetail(SiteView, ExportDetail):
    """An export of every tenant's rows."""


class SiteExportFile(SiteView, ExportFile):
    """An export of every tenant's rows."""
