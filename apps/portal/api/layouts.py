"""Pages and their web parts in the API."""

from drf_spectacular.utils import extend_schema
from rest_framework import serializers, viewsets
from rest_framework.request import Request
from rest_framework.response import Response

from apps.permissions.api.authentication import get_member
from apps.portal.models import Layout
from apps.portal.web import layouts
from apps.ui import webparts
from apps.ui.api.base import InputSerializer, read


class PageSerializer(serializers.ModelSerializer[Layout]):
    class Meta:
        model = Layout
        fields = ["slug", "title", "parts"]


class ChangePageSerializer(InputSerializer):
    title = serializers.CharField(max_length=40, required=False)
    parts = serializers.ListField(child=serializers.CharField(max_length=100), max_length=100, required=False)


class AddPageSerializer(ChangePageSerializer):
    title = serializers.CharField(max_length=40)


class WebPartSerializer(serializers.Serializer[None]):
    id = serializers.CharField()
    title = serializers.CharField()


class PageViewSet(viewsets.ViewSet):
    lookup_field = "slug"
    lookup_value_regex = "[a-z0-9_-]+"

    @extend_schema(summary="List pages", responses=PageSerializer(many=True))
    def list(self, request: Request) -> Response:
        pages = layouts.list_pages(get_member(request))
        return Response({"results": PageSerializer(pages, many=True).data, "next": None})

    @extend_schema(summary="Get a page", description="The home page is `home`.", responses=PageSerializer)
    def retrieve(self, request: Request, slug: str) -> Response:
        return Response(PageSerializer(layouts.find_page(get_member(request), slug)).data)

    @extend_schema(summary="Add a page", request=AddPageSerializer, responses={201: PageSerializer})
    def create(self, request: Request) -> Response:
        page = layouts.add_page(member=get_member(request), **read(AddPageSerializer, request.data))
        return Response(PageSerializer(page).data, status=201)

    @extend_schema(summary="Change a page", request=ChangePageSerializer, responses=PageSerializer)
    def partial_update(self, request: Request, slug: str) -> Response:
        body = read(ChangePageSerializer, request.data)
        return Response(
            PageSerializer(layouts.change_page(member=get_member(request), slug=slug, **body)).data
        )

    @extend_schema(summary="Delete a page", responses={204: None})
    def destroy(self, request: Request, slug: str) -> Response:
        layouts.delete_page(member=get_member(request), slug=slug)
        return Response(status=204)


class WebPartViewSet(viewsets.ViewSet):
    @extend_schema(summary="List the web parts that can be placed", responses=WebPartSerializer(many=True))
    def list(self, request: Request) -> Response:
        parts = [{"id": name, "title": part.title} for name, part in webparts.registry.items()]
        return Response({"results": parts, "next": None})
