from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.parsers import MultiPartParser
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from apps.interop.labkey import uploads
from apps.interop.labkey.convert import STATUSES, count_statuses
from apps.permissions.actions import Action
from apps.permissions.api.authentication import get_member
from apps.ui.api.base import InputSerializer, read


class LabKeyFilesSerializer(InputSerializer):
    files = serializers.ListField(child=serializers.FileField(allow_empty_file=True), min_length=1)
    schemas = serializers.CharField(
        required=False, allow_blank=True, help_text="A line of SCHEMA=CONNECTION for each schema to map."
    )


class ConversionSerializer(serializers.Serializer[Any]):
    file = serializers.CharField()
    name = serializers.CharField()
    status = serializers.CharField(help_text=f"One of {', '.join(STATUSES)}.")
    yaml = serializers.CharField(allow_blank=True)
    problems = serializers.ListField(child=serializers.CharField())
    notes = serializers.ListField(child=serializers.CharField())
    connections = serializers.ListField(child=serializers.CharField())


class ConversionsSerializer(serializers.Serializer[Any]):
    summary = serializers.DictField(child=serializers.IntegerField(), help_text="The files of each status.")
    results = ConversionSerializer(many=True)


class ConvertLabKey(APIView):
    parser_classes = [MultiPartParser]

    @extend_schema(
        summary="Convert LabKey ETL files",
        description="It saves nothing.",
        request=LabKeyFilesSerializer,
        responses=ConversionsSerializer,
    )
    def post(self, request: Request) -> Response:
        member = get_member(request)
        # Both checks come before the body is read.
        member.require_any(Action.EDIT)
        uploads.check_size(int(request.META.get("CONTENT_LENGTH") or 0))
        body = read(LabKeyFilesSerializer, request.data)
        results = uploads.convert_uploads(
            member=member, files=uploads.read_uploads(body.pop("files")), **body
        )
        return Response(ConversionsSerializer({"summary": count_statuses(results), "results": results}).data)
