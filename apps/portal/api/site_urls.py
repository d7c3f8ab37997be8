"""The site API's addresses, under /api/v1/site/. Every view here is a `SiteView`."""

from django.urls import path
from rest_framework.routers import SimpleRouter

from apps.agents.api.site import AgentTokenViewSet
from apps.alerts.api import site as alerts
from apps.cdc.api import LagViewSet, LeftoverViewSet
from apps.connections.api.site import SiteAllowanceViewSet, SiteConnectionViewSet
from apps.execution.api.site import ProcessViewSet, SiteAgentViewSet, SiteHealthView
from apps.exports.api import SiteExportDetail, SiteExportFile, StartSiteExport, serve_export
from apps.health.api.causes import CausesView, RestartCauseView
from apps.health.api.site_status import SiteStatusViewSet
from apps.locks.api.site import SiteLockViewSet
from apps.monitoring.api.site import SiteMonitoringView
from apps.nodes.api.site import SiteNodeViewSet, SiteTaskViewSet
from apps.ops.api.provision import ProvisionView
from apps.permissions.api.site import SiteWorkflowTypeViewSet, UserViewSet
from apps.permissions.web.exports import AuditSource
from apps.permissions.web.filters import SiteAuditFilterSet
from apps.portal.api.search import SiteSearchView
from apps.runs.api.filters import SiteApiRunFilterSet
from apps.runs.api.site import SiteRunViewSet
from apps.runs.web.exports import RunSource
from apps.signin.api.site import SiteAuditViewSet, SiteMemberViewSet, SiteTokenViewSet
from apps.tenants.api.site import SiteTenantViewSet
from apps.workflows.api.site import SiteScheduleViewSet, SiteWorkflowViewSet

router = SimpleRouter()
router.register("tenants", SiteTenantViewSet, basename="api-site-tenant")
router.register("users", UserViewSet, basename="api-site-user")
router.register("members", SiteMemberViewSet, basename="api-site-member")
router.register("tokens", SiteTokenViewSet, basename="api-site-token")
router.register("audit", SiteAuditViewSet, basename="api-site-audit")
router.register("connections", SiteConnectionViewSet, basename="api-site-connection")
router.register("allowances", SiteAllowanceViewSet, basename="api-site-allowance")
router.register("workflow-types", SiteWorkflowTypeViewSet, basename="api-site-type")
router.register("workflows", SiteWorkflowViewSet, basename="api-site-workflow")
router.register("status", SiteStatusViewSet, basename="api-site-status")
router.register("schedules", SiteScheduleViewSet, basename="api-site-schedule")
router.register("runs", SiteRunViewSet, basename="api-site-run")
router.register("nodes", SiteNodeViewSet, basename="api-site-node")
router.register("tasks", SiteTaskViewSet, basename="api-site-task")
router.register("locks", SiteLockViewSet, basename="api-site-lock")
router.register("lags", LagViewSet, basename="api-site-lag")
router.register("slots", LeftoverViewSet, basename="api-site-slot")
router.register("agents", SiteAgentViewSet, basename="api-site-agent")
router.register("agents/(?P<name>[A-Za-z0-9_-]+)/tokens", AgentTokenViewSet, basename="api-site-agent-token")
router.register("processes", ProcessViewSet, basename="api-site-process")
router.register("alerts", alerts.SiteIncidentViewSet, basename="api-site-alert")
router.register("alert-channels", alerts.SiteChannelViewSet, basename="api-site-channel")
router.register("alert-rules", alerts.SiteRuleViewSet, basename="api-site-rule")
router.register("alert-deliveries", alerts.SiteDeliveryViewSet, basename="api-site-delivery")

urlpatterns = [
    path(
        "runs/export.<slug:extension>",
        serve_export("site runs", RunSource, SiteApiRunFilterSet, StartSiteExport),
        name="api-site-run-export",
    ),
    path(
        "audit/export.<slug:extension>",
        serve_export("site audit", AuditSource, SiteAuditFilterSet, StartSiteExport),
        name="api-site-audit-export",
    ),
    path("exports/<uuid:pk>/", SiteExportDetail.as_view(), name="api-site-export-detail"),
    path("exports/<uuid:pk>/file/", SiteExportFile.as_view(), name="api-site-export-file"),
    path("monitoring/", SiteMonitoringView.as_view(), name="api-site-monitoring"),
    path("health/", SiteHealthView.as_view(), name="api-site-health"),
    path("search/", SiteSearchView.as_view(), name="api-site-search"),
    path("causes/", CausesView.as_view()),
    path("causes/restart/", RestartCauseView.as_view()),
    path("provision/", ProvisionView.as_view(), name="api-site-provision"),
    *router.urls,
]
