from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework import mixins, viewsets
from rest_framework.parsers import MultiPartParser
from rest_framework.request import Request
from rest_framework.response import Response

from apps.connections import uploads
from apps.connections.api.serializers import AddUploadSerializer, UploadSerializer
from apps.connections.models import Upload
from apps.permissions.actions import Action
from apps.permissions.api.authentication import get_member
from apps.ui.api.base import read


@extend_schema_view(
    list=extend_schema(summary="List uploads"), retrieve=extend_schema(summary="Show an upload")
)
class UploadViewSet(mixins.ListModelMixin, mixins.RetrieveModelMixin, viewsets.GenericViewSet[Upload]):
    queryset = Upload.objects.none()
    serializer_class = UploadSerializer
    parser_classes = (MultiPartParser,)
    lookup_field = "name"
    lookup_value_regex = r"[^/\x00]+"

    def get_queryset(self) -> QuerySet[Upload]:
        return Upload.objects.restrict(get_member(self.request)).select_related("connection").order_by("name")

    @extend_schema(summary="Upload a file", request=AddUploadSerializer, responses={201: UploadSerializer})
    def create(self, request: Request) -> Response:
        member = get_member(request)
        # Check the permission and size before the body is read. 10 kB is allowed for the multipart framing.
        member.require_any(Action.EDIT)
        uploads.check_size(int(request.META.get("CONTENT_LENGTH") or 0) - 10_000)
        upload = uploads.save_upload(member=member, **read(AddUploadSerializer, request.data))
        return Response(UploadSerializer(upload).data, 201)

    @extend_schema(summary="Delete an upload", responses={204: None})
    def destroy(self, request: Request, name: str) -> Response:
        uploads.delete_upload(member=get_member(request), upload=self.get_object())
        return Response(status=204)
