"""The console's dashboard in the site API."""

from django.utils import timezone
from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.response import Response

from apps.monitoring.api.serializers import DashboardSerializer
from apps.monitoring.api.views import describe_dashboard
from apps.monitoring.figures import SiteDashboard
from apps.monitoring.web.forms import DashboardForm
from apps.permissions.api.base import SiteView
from apps.ui.api.base import OffsetSerializer, read
from apps.ui.api.schema import describe_form


class SiteMonitoringView(SiteView):
    has_own_filters = True

    @extend_schema(
        summary="Get the dashboard's figures for all tenants",
        parameters=[*describe_form(DashboardForm), OffsetSerializer],
        responses=DashboardSerializer,
    )
    def get(self, request: Request) -> Response:
        page, zone = read(OffsetSerializer, request.query_params), timezone.get_current_timezone()
        return Response(describe_dashboard(request, zone, SiteDashboard, page))
