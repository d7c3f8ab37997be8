"""The settings of the token's own tenant."""

from typing import Any

from django.db import transaction
from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework import mixins, serializers, viewsets
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from apps.connections.models import Allowance
from apps.connections.services import add_allowance, remove_allowance
from apps.permissions.api.authentication import add_warnings, get_member
from apps.permissions.last_admin import report_lost_admins
from apps.permissions.models import Member
from apps.permissions.provision import change_tenant
from apps.signin.requirements import set_requirement
from apps.tenants.models import Requirement, Tenant
from apps.ui.api.base import InputSerializer, read

FOR_SITE_ADMINS = ("name", "time_zone", "max_running_nodes")


class TenantSerializer(serializers.ModelSerializer[Tenant]):
    class Meta:
        model = Tenant
        fields = ["slug", *FOR_SITE_ADMINS, "required_sign_in"]


class ChangeTenantSerializer(InputSerializer):
    name = serializers.CharField(max_length=100, required=False)
    time_zone = serializers.CharField(max_length=64, required=False)
    max_running_nodes = serializers.IntegerField(min_value=1, max_value=2**31 - 1, required=False)
    required_sign_in = serializers.ChoiceField(
        Requirement.choices, required=False, help_text="Tokens that were made without it stop working."
    )


class AllowanceSerializer(serializers.ModelSerializer[Allowance]):
    class Meta:
        model = Allowance
        fields = ["id", "kind", "value"]


class AddAllowanceSerializer(InputSerializer):
    kind = serializers.ChoiceField(Allowance.Kind.choices)
    value = serializers.CharField(max_length=1024, help_text="Such as 10.20.0.0/16, or /srv/drop/acme.")


def change_settings(member: Member, body: dict[str, Any]) -> list[str]:
    """Make the changes in a `ChangeTenantSerializer`, all or none, and return the warnings."""
    with report_lost_admins([member.tenant]) as warnings, transaction.atomic():
        if "required_sign_in" in body:
            set_requirement(member=member, requirement=body.pop("required_sign_in"))
        if body:
            kept = {name: getattr(member.tenant, name) for name in FOR_SITE_ADMINS}
            change_tenant(member=member, **kept | body)
    return warnings


class TenantView(APIView):
    @extend_schema(summary="Get the tenant's settings", responses=TenantSerializer)
    def get(self, request: Request) -> Response:
        return Response(TenantSerializer(get_member(request).tenant).data)

    @extend_schema(
        summary="Change the tenant's settings", request=ChangeTenantSerializer, responses=TenantSerializer
    )
    def patch(self, request: Request) -> Response:
        """Tenant admins may set `required_sign_in`. The other fields need a site admin."""
        member = get_member(request)
        member.require_admin()
        warnings = change_settings(member, read(ChangeTenantSerializer, request.data))
        member.tenant.refresh_from_db()
        return add_warnings(self.get(request), warnings)


@extend_schema_view(list=extend_schema(summary="List the allowed addresses and folders"))
class AllowanceViewSet(mixins.ListModelMixin, viewsets.GenericViewSet[Allowance]):
    """What the tenant's connections may reach besides public addresses. It needs a site admin's token."""

    queryset = Allowance.objects.none()
    serializer_class = AllowanceSerializer
    lookup_value_regex = "[0-9]{1,18}"

    def get_queryset(self) -> QuerySet[Allowance]:
        if not (member := get_member(self.request)).is_trusted:
            member.deny("site admin")
        return Allowance.objects.restrict(member).order_by("id")

    @extend_schema(
        summary="Allow an address range or a folder",
        request=AddAllowanceSerializer,
        responses={201: AllowanceSerializer},
    )
    def create(self, request: Request) -> Response:
        allowance = add_allowance(member=get_member(request), **read(AddAllowanceSerializer, request.data))
        return Response(AllowanceSerializer(allowance).data, 201)

    @extend_schema(summary="Withdraw an allowance", responses={204: None})
    def destroy(self, request: Request, pk: str) -> Response:
        remove_allowance(member=get_member(request), allowance=self.get_object())
        return Response(status=204)
