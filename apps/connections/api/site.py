"""Every tenant's connections and allowances in the site API."""

from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework import mixins, serializers
from rest_framework.request import Request
from rest_framework.response import Response

from apps.connections.api.serializers import ConnectionSerializer
from apps.connections.models import Allowance, Connection
from apps.connections.services import add_allowance, remove_allowance
from apps.connections.web.filters import ConnectionSearch
from apps.core.db.search import label_values
from apps.permissions.api.base import SiteViewSet, require_tenants, with_tenant
from apps.permissions.members import act_as
from apps.tenants.api.views import AddAllowanceSerializer, AllowanceSerializer
from apps.ui import filters
from apps.ui.api.base import read


class SiteConnectionFilterSet(filters.FilterSet):
    q = ConnectionSearch(fields=["name", "host", "description", "tenant__name"])
    tenant = filters.ValueListFilter("tenant__slug", label="Tenant")


@extend_schema_view(list=extend_schema(summary="List every tenant's connections"))
class SiteConnectionViewSet(mixins.ListModelMixin, SiteViewSet):
    """To add, change, test or delete one, call `connections/` with the header `Towpath-Tenant`."""

    queryset = Connection.objects.select_related("tenant").prefetch_related("roles").order_by("id")
    serializer_class = with_tenant(ConnectionSerializer)
    filterset_class = SiteConnectionFilterSet


class SiteAllowanceFilterSet(filters.FilterSet):
    q = filters.SearchFilter(
        fields=["value", "tenant__name"], labels=label_values("kind", Allowance.Kind.choices)
    )
    tenant = filters.ValueListFilter("tenant__slug", label="Tenant")


class AddSiteAllowanceSerializer(AddAllowanceSerializer):
    tenant = serializers.CharField(max_length=50, help_text="Its slug.")


@extend_schema_view(list=extend_schema(summary="List every tenant's allowed addresses and folders"))
class SiteAllowanceViewSet(mixins.ListModelMixin, SiteViewSet):
    queryset = Allowance.objects.select_related("tenant").order_by("id")
    serializer_class = with_tenant(AllowanceSerializer)
    filterset_class = SiteAllowanceFilterSet

    @extend_schema(summary="Allow a tenant an address range or a folder", request=AddSiteAllowanceSerializer)
    def create(self, request: Request) -> Response:
        body = read(AddSiteAllowanceSerializer, request.data)
        [tenant] = require_tenants([body.pop("tenant")])
        allowance = add_allowance(member=act_as(self.admin, tenant), **body)
        return Response(self.get_serializer(allowance).data, status=201)

    @extend_schema(summary="Withdraw a tenant's allowance")
    def destroy(self, request: Request, pk: str) -> Response:
        allowance = self.get_object()
        remove_allowance(member=act_as(self.admin, allowance.tenant), allowance=allowance)
        return Response(status=204)
