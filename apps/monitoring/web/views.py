from collections.abc import Sequence
from datetime import UTC
from typing import Any
from urllib.parse import urlencode

from django import forms
from django.conf import settings
from django.contrib import messages
from django.core.exceptions import BadRequest
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import reverse
from django.utils.crypto import constant_time_compare
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_GET
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from apps.health.prometheus import HealthCollector
from apps.monitoring.figures import Line, MemberDashboard
from apps.monitoring.prometheus import render_metrics
from apps.monitoring.rollups import update_rollups
from apps.monitoring.web import parts
from apps.monitoring.web.counted_runs import CountedRuns, LineTotals
from apps.monitoring.web.forms import DashboardForm, RetentionForm
from apps.ops.retention import PERIODS, set_retention
from apps.runs.models import Run
from apps.ui.dialogs import Dialog
from apps.ui.panels import Panel
from apps.ui.requests import TenantRequest
from apps.ui.views import Page
from apps.workflows.models import Workflow


class SitePage(Page):
    title = parts.Monitoring.title

    def get_panels(self) -> Sequence[Panel]:
        return [parts.Health(self.request), parts.SiteMonitoring(self.request, whole_page=True)]


class DrillPage(Page):
    request: TenantRequest

    def link_up(self, page: str, *args: str) -> str:
        period = {
            name: value for name in ("period", "start", "end", "utc") if (value := self.request.GET.get(name))
        }
        return f"{reverse(f'tenant:{page}', args=args)}?{urlencode(period)}".removesuffix("?")


class SourcePage(DrillPage):
    def get_panels(self) -> Sequence[Panel]:
        return [parts.Monitoring(self.request, whole_page=True, source=self.kwargs["source"])]

    def get_context(self) -> dict[str, Any]:
        trail = [(parts.Monitoring.title, self.link_up("monitoring"))]
        return {"title": Line(self.kwargs["source"]).title, "trail": trail}


class WorkflowRunsPage(DrillPage):
    def get_panels(self) -> Sequence[Panel]:
        member, name = self.request.member, self.kwargs["name"]
        # Runs keep their type and name, so some may be in view though the workflow no longer is.
        named = Workflow.objects.restrict(member).filter(name=name).values_list("pk", flat=True)
        former = Run.objects.restrict(member).filter(workflow_name=name).values_list("workflow", flat=True)
        workflow = named.first() or former.first()
        if workflow is None:
            raise Http404
        asked = {key: self.request.GET.get(key) for key in ("period", "start", "end", "source", "category")}
        form = DashboardForm(asked, UTC if self.request.GET.get("utc") else member.tenant.zone)
        if problems := form.list_problems():
            raise BadRequest(problems[0])
        self.source = form.cleaned_data["source"]
        update_rollups()
        dashboard = MemberDashboard(member, form.make_period(), self.source, form.cleaned_data["category"])
        return [panel(self.request, dashboard, workflow) for panel in (LineTotals, CountedRuns)]

    def get_context(self) -> dict[str, Any]:
        trail = [(parts.Monitoring.title, self.link_up("monitoring"))]
        if self.source and "/" not in self.source:
            trail.append((Line(self.source).title, self.link_up("source", self.source)))
        return {"title": self.kwargs["name"], "trail": trail}


class RetentionPage(Dialog):
    request: TenantRequest
    template_name = "monitoring/retention.html"
    title, verb = "Retention", "Save"

    def make_form(self, data: Any) -> RetentionForm:
        self.request.member.require_admin()
        return RetentionForm(data, initial={name: getattr(self.request.tenant, name) for name in PERIODS})

    def get_context(self) -> dict[str, Any]:
        return {"trail": [("Home", reverse("tenant:index"))]}

    def act(self, form: forms.Form) -> HttpResponse:
        set_retention(member=self.request.member, **form.cleaned_data)
        messages.success(self.request, "Saved. A change takes effect in an hour.")
        return redirect("tenant:retention")


@never_cache
@require_GET
def serve_metrics(request: HttpRequest) -> HttpResponse:
    """Serve the Prometheus metrics. They cover every tenant, so they need the site's token."""
    if not settings.TOWPATH_METRICS_TOKEN:
        return HttpResponse("Metrics are off. Set TOWPATH_METRICS_TOKEN.\n", "text/plain", 404)
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not constant_time_compare(token.strip(), settings.TOWPATH_METRICS_TOKEN):
        advice = "Send the site's metrics token as a Bearer token.\n"
        return HttpResponse(advice, "text/plain", 401, headers={"WWW-Authenticate": "Bearer"})
    return HttpResponse(render_metrics(HealthCollector()), CONTENT_TYPE_PLAIN_0_0_4)
