from typing import Any

from django.db import transaction
from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework import mixins, viewsets
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from apps.connections import services
from apps.connections.api import serializers
from apps.connections.api.serializers import (
    AddConnectionSerializer,
    ChangeConnectionSerializer,
    ConnectionSerializer,
)
from apps.connections.models import Connection
from apps.execution.worker import rpc_previews
from apps.execution.worker.rpc_previews import try_connection
from apps.permissions.actions import Action
from apps.permissions.api.authentication import get_member
from apps.ui.api.base import InputSerializer, read
from apps.workflows.agents import set_sharing
from apps.workflows.connections import add_connection, change_connection, delete_connection

ACCESS_KEYS = {"roles", "shared_with"}


@extend_schema_view(
    list=extend_schema(summary="List connections"), retrieve=extend_schema(summary="Show a connection")
)
class ConnectionViewSet(
    mixins.ListModelMixin, mixins.RetrieveModelMixin, viewsets.GenericViewSet[Connection]
):
    queryset = Connection.objects.none()
    serializer_class = ConnectionSerializer
    lookup_field = "name"
    lookup_value_regex = "[A-Za-z0-9_.-]+"

    def get_queryset(self) -> QuerySet[Connection]:
        return (
            Connection.objects.restrict(get_member(self.request)).prefetch_related("roles").order_by("name")
        )

    @extend_schema(
        summary="Add a connection", request=AddConnectionSerializer, responses={201: ConnectionSerializer}
    )
    def create(self, request: Request) -> Response:
        body = read(AddConnectionSerializer, request.data)
        values = {key: value for key, value in body.items() if key not in ACCESS_KEYS}
        with transaction.atomic():
            return self._save_access(add_connection(member=get_member(request), **values), body, 201)

    @extend_schema(
        summary="Change a connection", request=ChangeConnectionSerializer, responses=ConnectionSerializer
    )
    def partial_update(self, request: Request, name: str) -> Response:
        """A new URL or agent needs the password again, and `watermarks` if steps have one there."""
        connection = self.get_object()
        body = read(ChangeConnectionSerializer, request.data)
        values = {key: body[key] for key in body if key not in ACCESS_KEYS}
        values.setdefault("url", connection.display_url)
        with transaction.atomic():
            changed = change_connection(member=get_member(request), connection=connection, **values)
            return self._save_access(changed, body, 200)

    @extend_schema(summary="Delete a connection", responses={204: None})
    def destroy(self, request: Request, name: str) -> Response:
        """The data behind the connection is not deleted."""
        delete_connection(member=get_member(request), connection=self.get_object())
        return Response(status=204)

    @extend_schema(
        summary="Test a connection",
        request=serializers.TryChangeSerializer,
        responses=serializers.ConnectionTestSerializer,
    )
    @action(detail=True, methods=["post"])
    def test(self, request: Request, name: str) -> Response:
        """A body tests a change without saving it. A new URL or agent needs the password again."""
        connection, changes = self.get_object(), read(serializers.TryChangeSerializer, request.data)
        return Response(try_connection(member=get_member(request), connection=connection, **changes))

    @extend_schema(
        summary="List a connection's tables or files",
        parameters=[serializers.NameSearchSerializer],
        responses=serializers.SourceListSerializer,
    )
    @action(detail=True)
    def tables(self, request: Request, name: str) -> Response:
        connection = self.get_object()
        query = read(serializers.NameSearchSerializer, request.query_params)
        return Response(rpc_previews.list_sources(member=get_member(request), connection=connection, **query))

    @extend_schema(
        summary="Show the first rows of a table or file, as a copy would read them",
        request=serializers.AskPreviewSerializer,
        responses=serializers.PreviewSerializer,
    )
    @action(detail=True, methods=["post"])
    def preview(self, request: Request, name: str) -> Response:
        connection = self.get_object()
        body = read(serializers.AskPreviewSerializer, request.data)
        source = body.pop("options", {}) | body
        return Response(
            rpc_previews.preview(member=get_member(request), connection=connection, source=source)
        )

    def _save_access(self, connection: Connection, body: dict[str, Any], status: int) -> Response:
        member = get_member(self.request)
        if "roles" in body:
            services.limit_connection(member=member, connection=connection, roles=body["roles"])
        if "shared_with" in body:
            set_sharing(member=member, connection=connection, agents=body["shared_with"])
        if body.keys() & ACCESS_KEYS:
            connection.refresh_from_db()
        return Response(ConnectionSerializer(connection).data, status)


class TryAddress(APIView):
    @extend_schema(
        summary="Test an address before adding it",
        request=serializers.TryAddressSerializer,
        responses=serializers.ConnectionTestSerializer,
    )
    def post(self, request: Request) -> Response:
        member = get_member(request)
        member.require_any(Action.EDIT)
        body = read(serializers.TryAddressSerializer, request.data)
        return Response(rpc_previews.try_address(member=member, **body))


class AddSiteDatabase(APIView):
    @extend_schema(
        summary="Get a SQLite database that the site keeps", request=None, responses=ConnectionSerializer
    )
    def post(self, request: Request) -> Response:
        """Only where the portal itself runs on SQLite. A tenant has one at most."""
        member = get_member(request)
        member.require_any(Action.EDIT)
        read(InputSerializer, request.data)
        return Response(ConnectionSerializer(services.add_site_database(member=member)).data)
