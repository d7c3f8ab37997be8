"""The API's addresses, under /api/v1/."""

from django.urls import include, path, re_path
from rest_framework.routers import SimpleRouter

from apps.alerts.api import views as alerts
from apps.connections.api.uploads import UploadViewSet
from apps.connections.api.views import AddSiteDatabase, ConnectionViewSet, TryAddress
from apps.exports.api import ExportDetail, ExportFile, serve_export
from apps.health.api.status import StatusViewSet
from apps.interop.api.labkey import ConvertLabKey
from apps.interop.api.openlineage import BatchIntake, EventIntake
from apps.locks.api.views import LockViewSet
from apps.monitoring.api.views import MonitoringViewSet, RetentionView, TableViewSet
from apps.nodes.api.views import LogViewSet, MetricsViewSet, RejectViewSet, TaskViewSet
from apps.permissions.api.roles import RoleViewSet, WorkflowTypeViewSet
from apps.permissions.web.exports import AuditSource
from apps.permissions.web.filters import AuditFilterSet
from apps.portal.api.layouts import PageViewSet, WebPartViewSet
from apps.portal.api.search import SearchView
from apps.runs.api.actions import RunActionViewSet
from apps.runs.api.backfills import BackfillViewSet, WorkflowDaysViewSet
from apps.runs.api.filters import ApiRunFilterSet
from apps.runs.api.views import RunViewSet, StartViewSet
from apps.runs.web.exports import RunSource
from apps.signin.api.views import AuditViewSet, InvitationViewSet, MemberViewSet, TokenViewSet
from apps.tenants.api.views import AllowanceViewSet, TenantView
from apps.ui.api.base import refuse_unknown_path
from apps.verification.api.views import VerifyReportViewSet, VerifyViewSet
from apps.workflows.api.views import AgentViewSet, CheckDefinition, ScheduleViewSet, WorkflowViewSet
from apps.workflows.api.wizard import DraftDefinition
from apps.workflows.web.bulk_actions import ScheduleSelectionViewSet

router = SimpleRouter()
router.register("workflows", WorkflowViewSet, basename="api-workflow")
router.register("workflows", StartViewSet, basename="api-start")
router.register("workflows", VerifyViewSet, basename="api-verify")
router.register("workflows", WorkflowDaysViewSet, basename="api-days")
router.register("backfills", BackfillViewSet, basename="api-backfill")
router.register("connections", ConnectionViewSet, basename="api-connection")
router.register("uploads", UploadViewSet, basename="api-upload")
router.register("workflows", alerts.MutingViewSet, basename="api-muting")
router.register("alerts", alerts.IncidentViewSet, basename="api-alert")
router.register("alert-mutes", alerts.MuteViewSet, basename="api-mute")
router.register("alert-channels", alerts.ChannelViewSet, basename="api-channel")
router.register("alert-rules", alerts.RuleViewSet, basename="api-rule")
router.register("alert-deliveries", alerts.DeliveryViewSet, basename="api-delivery")
router.register("status", StatusViewSet, basename="api-status")
router.register("locks", LockViewSet, basename="api-lock")
router.register("schedules", ScheduleViewSet, basename="api-schedule")
router.register("schedules", ScheduleSelectionViewSet, basename="api-schedules")
router.register("runs", RunActionViewSet, basename="api-runs")
router.register("agents", AgentViewSet, basename="api-agent")
router.register("monitoring", MonitoringViewSet, basename="api-monitoring")
router.register("tables", TableViewSet, basename="api-table")
router.register("allowances", AllowanceViewSet, basename="api-allowance")
router.register("members", MemberViewSet, basename="api-member")
router.register("invitations", InvitationViewSet, basename="api-invitation")
router.register("tokens", TokenViewSet, basename="api-token")
router.register("audit", AuditViewSet, basename="api-audit")
router.register("roles", RoleViewSet, basename="api-role")
router.register("workflow-types", WorkflowTypeViewSet, basename="api-type")
router.register("pages", PageViewSet, basename="api-page")
router.register("web-parts", WebPartViewSet, basename="api-part")
router.register("tasks", TaskViewSet, basename="api-task")
router.register("runs", MetricsViewSet, basename="api-metrics")
router.register("runs", LogViewSet, basename="api-log")
router.register("runs", RejectViewSet, basename="api-reject")
router.register("runs", VerifyReportViewSet, basename="api-verification")
router.register("runs", RunViewSet, basename="api-run")

urlpatterns = [
    path("site/", include("apps.portal.api.site_urls")),
    path(
        "runs/export.<slug:extension>",
        serve_export("runs", RunSource, ApiRunFilterSet),
        name="api-run-export",
    ),
    path(
        "audit/export.<slug:extension>",
        serve_export("audit", AuditSource, AuditFilterSet),
        name="api-audit-export",
    ),
    path("exports/<uuid:pk>/", ExportDetail.as_view(), name="api-export-detail"),
    path("exports/<uuid:pk>/file/", ExportFile.as_view(), name="api-export-file"),
    path("definitions/check/", CheckDefinition.as_view(), name="api-definition-check"),
    path("definitions/draft/", DraftDefinition.as_view(), name="api-definition-draft"),
    path("addresses/test/", TryAddress.as_view(), name="api-address-test"),
    path("site-database/", AddSiteDatabase.as_view(), name="api-site-database"),
    path("lineage", EventIntake.as_view(), name="api-lineage"),
    path("lineage/batch", BatchIntake.as_view(), name="api-lineage-batch"),
    path("definitions/from-labkey/", ConvertLabKey.as_view(), name="api-labkey"),
    path("search/", SearchView.as_view(), name="api-search"),
    path("tenant/", TenantView.as_view(), name="api-tenant"),
    path("retention/", RetentionView.as_view(), name="api-retention"),
    *router.urls,
    re_path("", refuse_unknown_path, name="api-unknown"),
]
