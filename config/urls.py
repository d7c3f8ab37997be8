"""Every URL outside a tenant's site. The tenant middleware adds /t/<slug>/ for that tenant's members."""

from django.urls import URLPattern, URLResolver, include, path

from apps.monitoring.web.views import serve_metrics
from apps.portal.api.reference import send_description, show_reference
from apps.portal.web.views import go_home
from apps.ui.sites import console
from apps.ui.views import report_health
from apps.workflows.web.editor import show_schema

urlpatterns: list[URLPattern | URLResolver] = [
    path("", go_home, name="home"),
    path("", include("apps.signin.web.urls")),
    path("schema/workflow.json", show_schema, name="workflow_schema"),
    path("healthz", report_health, name="health"),
    path("metrics", serve_metrics, name="metrics"),
    path("admin/", console.urls),
    path("agent/", include("apps.agents.api.urls")),
    path("api/", show_reference, name="api-reference"),
    path("api/openapi.json", send_description, name="api-description"),
    path("api/v1/", include("apps.portal.api.urls")),
]
