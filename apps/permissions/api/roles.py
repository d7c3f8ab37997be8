"""Roles and workflow types in the API. They are apart from `authentication`, which DRF imports early."""

from typing import Any

from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework import serializers, viewsets
from rest_framework.request import Request
from rest_framework.response import Response

from apps.permissions.actions import Action
from apps.permissions.api.authentication import get_admin, get_member
from apps.permissions.models import Role, WorkflowType
from apps.permissions.roles import delete_role, save_role
from apps.ui.api.base import InputSerializer, read


class RoleSerializer(serializers.ModelSerializer[Role]):
    grants = serializers.DictField(source="matrix", help_text="Actions by workflow type.")

    class Meta:
        model = Role
        fields = ["name", "is_admin", "own_runs_only", "grants"]


class SaveRoleSerializer(InputSerializer):
    name = serializers.CharField(max_length=50)
    grants = serializers.DictField(child=serializers.ListField(child=serializers.ChoiceField(Action.values)))
    own_runs_only = serializers.BooleanField(required=False)


class WorkflowTypeSerializer(serializers.ModelSerializer[WorkflowType]):
    class Meta:
        model = WorkflowType
        fields = ["name", "description"]


@extend_schema_view(list=extend_schema(summary="List roles"), retrieve=extend_schema(summary="Get a role"))
class RoleViewSet(viewsets.ReadOnlyModelViewSet[Role]):
    serializer_class = RoleSerializer
    lookup_field = "name"
    lookup_value_regex = "[A-Za-z0-9_-]+"

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)
        get_admin(request)

    def get_queryset(self) -> QuerySet[Role]:
        return Role.objects.restrict(get_member(self.request), "view").prefetch_related("grants")

    @extend_schema(summary="Add a role", request=SaveRoleSerializer)
    def create(self, request: Request) -> Response:
        role = save_role(member=get_member(request), **read(SaveRoleSerializer, request.data))
        return Response(RoleSerializer(role).data, status=201)

    @extend_schema(
        summary="Change a role", description="`grants` replaces the whole matrix.", request=SaveRoleSerializer
    )
    def partial_update(self, request: Request, name: str) -> Response:
        role, body = self.get_object(), SaveRoleSerializer(data=request.data, partial=True)
        body.is_valid(raise_exception=True)
        kept = {"name": role.name, "grants": role.matrix, "own_runs_only": role.own_runs_only}
        saved = save_role(member=get_member(request), role=role, **kept | body.validated_data)
        return Response(RoleSerializer(saved).data)

    @extend_schema(summary="Delete a role")
    def destroy(self, request: Request, name: str) -> Response:
        delete_role(member=get_member(request), role=self.get_object())
        return Response(status=204)


class WorkflowTypeViewSet(viewsets.ViewSet):
    @extend_schema(
        summary="List the workflow types that you may view", responses=WorkflowTypeSerializer(many=True)
    )
    def list(self, request: Request) -> Response:
        types = [one for one in WorkflowType.objects.all() if get_member(request).may(Action.VIEW, one)]
        return Response({"results": WorkflowTypeSerializer(types, many=True).data, "next": None})
