"""Accounts and workflow types in the site API."""

from typing import Any

from django.contrib.auth.models import User
from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework import mixins, serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.permissions.api.authentication import add_warnings
from apps.permissions.api.base import SiteViewSet
from apps.permissions.api.roles import WorkflowTypeSerializer
from apps.permissions.last_admin import report_lost_admins
from apps.permissions.models import WorkflowType
from apps.permissions.provision import generate_password
from apps.permissions.roles import add_workflow_type, change_workflow_type
from apps.permissions.users import add_user, change_user, set_password
from apps.tenants.models import Tenant
from apps.ui import filters
from apps.ui.api.base import InputSerializer, read

MAX_PASSWORD_LENGTH = 1000


class UserFilterSet(filters.FilterSet):
    q = filters.SearchFilter(fields=["username", "email"])
    username = filters.ValueListFilter(label="Username")
    site_admin = filters.BooleanFilter("is_superuser", label="Site admin")


class UserSerializer(serializers.ModelSerializer[User]):
    email = serializers.CharField(allow_blank=True)
    active = serializers.BooleanField(source="is_active")
    site_admin = serializers.BooleanField(source="is_superuser")
    has_password = serializers.BooleanField(source="has_usable_password")
    last_sign_in = serializers.DateTimeField(source="last_login", allow_null=True)

    class Meta:
        model = User
        fields = ["id", "username", "email", "active", "site_admin", "has_password", "last_sign_in"]


class NewUserSerializer(UserSerializer):
    password = serializers.SerializerMethodField(help_text="If it was generated. Shown only this once.")

    class Meta(UserSerializer.Meta):
        fields = [*UserSerializer.Meta.fields, "password"]

    def get_password(self, user: User) -> str | None:
        generated: str | None = self.context["generated"]
        return generated


def _make_password_field(**options: Any) -> serializers.CharField:
    return serializers.CharField(max_length=MAX_PASSWORD_LENGTH, trim_whitespace=False, **options)


class AccountSerializer(InputSerializer):
    email = serializers.EmailField(max_length=254, required=False, allow_blank=True)
    site_admin = serializers.BooleanField(source="is_superuser", required=False)


class AddUserSerializer(AccountSerializer):
    username = serializers.CharField(max_length=150)
    password = _make_password_field(required=False, help_text="Without it, one is generated.")


class ChangeUserSerializer(AccountSerializer):
    username = serializers.CharField(max_length=150, required=False)
    active = serializers.BooleanField(
        source="is_active", required=False, help_text="false ends their access to pages and the API at once."
    )


class PasswordSerializer(InputSerializer):
    password = _make_password_field(allow_null=True, help_text="null leaves only single sign-on.")


@extend_schema_view(list=extend_schema(summary="List users"), retrieve=extend_schema(summary="Get a user"))
class UserViewSet(mixins.ListModelMixin, mixins.RetrieveModelMixin, SiteViewSet):
    """Accounts. One is switched off rather than deleted, which keeps the record of what it did."""

    queryset = User.objects.order_by("username")
    serializer_class = UserSerializer
    filterset_class = UserFilterSet

    @extend_schema(summary="Add a user", request=AddUserSerializer, responses={201: NewUserSerializer})
    def create(self, request: Request) -> Response:
        body = read(AddUserSerializer, request.data)
        generated = None if "password" in body else generate_password()
        user = add_user(by=self.admin, **{"password": generated, **body})
        return Response(NewUserSerializer(user, context={"generated": generated}).data, status=201)

    @extend_schema(summary="Change a user", request=ChangeUserSerializer)
    def partial_update(self, request: Request, pk: str) -> Response:
        user, body = self.get_object(), read(ChangeUserSerializer, request.data)
        with report_lost_admins(Tenant.objects.filter(members__user=user)) as warnings:
            user = change_user(by=self.admin, user=user, **body)
        return add_warnings(Response(UserSerializer(user).data), warnings)

    @extend_schema(summary="Set a user's password", request=PasswordSerializer, responses={204: None})
    @action(detail=True, methods=["post"])
    def password(self, request: Request, pk: str) -> Response:
        user, body = self.get_object(), read(PasswordSerializer, request.data)
        with report_lost_admins(Tenant.objects.filter(members__user=user)) as warnings:
            set_password(by=self.admin, user=user, **body)
        return add_warnings(Response(status=204), warnings)


class ChangeWorkflowTypeSerializer(InputSerializer):
    description = serializers.CharField(max_length=200, allow_blank=True, required=False)


class AddWorkflowTypeSerializer(ChangeWorkflowTypeSerializer):
    name = serializers.CharField(max_length=50)


@extend_schema_view(list=extend_schema(summary="List workflow types"))
class SiteWorkflowTypeViewSet(mixins.ListModelMixin, SiteViewSet):
    """The classes of workflows that permissions attach to. Runs keep their type, so none is deleted."""

    queryset = WorkflowType.objects.all()
    serializer_class = WorkflowTypeSerializer
    lookup_field = "name"
    lookup_value_regex = "[A-Za-z0-9_-]+"

    @extend_schema(summary="Add a workflow type", request=AddWorkflowTypeSerializer)
    def create(self, request: Request) -> Response:
        added = add_workflow_type(by=self.admin, **read(AddWorkflowTypeSerializer, request.data))
        return Response(WorkflowTypeSerializer(added).data, status=201)

    @extend_schema(summary="Change a workflow type's description", request=ChangeWorkflowTypeSerializer)
    def partial_update(self, request: Request, name: str) -> Response:
        found = self.get_object()
        if body := read(ChangeWorkflowTypeSerializer, request.data):
            change_workflow_type(by=self.admin, workflow_type=found, **body)
        return Response(WorkflowTypeSerializer(found).data)
