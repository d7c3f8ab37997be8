from functools import partial

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest
from django.urls import reverse

from apps.core.formats import format_count, format_time
from apps.execution.actions.registry import list_run_actions
from apps.execution.actions.restart.service import RESTART
from apps.runs.figures import ELAPSED, RECORDS_LOADED
from apps.runs.models import COUNT_FIELDS, SEARCH_FIELDS, Run, Tracked
from apps.runs.status import Status
from apps.runs.templatetags.runs import status_badge, took
from apps.runs.web.backfills import views as backfills
from apps.runs.web.bulk_actions import make_bulk_dialog
from apps.runs.web.filters import SiteRunSearch
from apps.runs.web.parts import AllJobHistories, Runs
from apps.runs.web.run_page import RunPage, show_log
from apps.runs.web.tables import run_url
from apps.runs.web.views import make_dialog, reload, save_note, show_menu, show_trace
from apps.ui.model_admins import ReadOnlyAdmin, display_field, format_links
from apps.ui.sites import console, tenant_site
from apps.ui.views import Page


class TrackedAdmin(ReadOnlyAdmin):
    """The fields that runs and nodes share."""

    ordering = ("-id",)
    outcome_fieldsets = (
        ("Outcome", {"fields": ("state", "queued", "started", "ended", "elapsed", "warning", "error")}),
        ("Counts", {"fields": ("records", COUNT_FIELDS[:3], COUNT_FIELDS[3:6], COUNT_FIELDS[6:])}),
    )

    queued = display_field("queued_at", "Queued", format_time)
    started = display_field("started_at", "Started", format_time)
    ended = display_field("finished_at", "Ended", format_time)

    @admin.display(description="Status")
    def state(self, row: Tracked) -> str:
        return status_badge(row.display_status)

    @admin.display(description="Duration", ordering=ELAPSED)
    def elapsed(self, row: Tracked) -> str:
        return took(row) or self.get_empty_value_display()

    @admin.display(description="Records", ordering=RECORDS_LOADED)
    def records(self, row: Tracked) -> str:
        return format_count(row.records.loaded) if row.is_counted else self.get_empty_value_display()


@admin.register(Run, site=console)
class RunAdmin(TrackedAdmin):
    route = "records/runs"
    list_display = ("id", "workflow_name", "tenant", "state", "started", "elapsed", "records", "links")
    list_display_links = ("id", "workflow_name")
    list_select_related = ("tenant",)
    list_filter = ("status", "trigger", "tenant")
    link_filters = ("workflow",)
    sortable_by = ("id", "workflow_name", "started", "elapsed", "records")
    search_class = SiteRunSearch
    search_fields = SEARCH_FIELDS
    search_help_text = "Id, workflow, error, note or user"
    fieldsets = (
        (
            None,
            {"fields": ("links", "tenant", "workflow", "version", "scope", "trigger", "started_by", "note")},
        ),
        *TrackedAdmin.outcome_fieldsets,
    )

    def get_queryset(self, request: HttpRequest) -> QuerySet[Run]:
        return super().get_queryset(request).exclude(status=Status.NO_WORK)

    def links(self, run: Run) -> str:
        nodes = f"{reverse('admin:nodes_node_changelist')}?run__id__exact={run.pk}"
        return format_links({"Run page": run_url(run), "Nodes": nodes})


tenant_site.add_page("runs/", Page.as_view(panel_class=Runs), name="runs")
tenant_site.add_page("runs/<int:pk>/", RunPage.as_view(), name="run")
tenant_site.add_page("runs/<int:pk>/nodes/<int:node_id>/reload/", reload, name="reload")
tenant_site.add_page("runs/<int:pk>/nodes/<int:node_id>/restart/", make_dialog(RESTART), name="restart_from")
tenant_site.add_page("runs/<int:pk>/menu/", show_menu, name="run_menu")
tenant_site.add_page("runs/<int:pk>/trace/", show_trace, name="run_trace")
tenant_site.add_page("runs/<int:pk>/note/", save_note, name="run_note")
tenant_site.add_page("runs/<int:pk>/log/", show_log, name="run_log")
tenant_site.add_page("runs/<int:pk>/log/download/", partial(show_log, as_file=True), name="run_log_file")

console.add_page("runs/", Page.as_view(panel_class=AllJobHistories), name="runs")

tenant_site.add_page("workflows/<workflow:name>/backfill/", backfills.Start.as_view(), name="start_backfill")
tenant_site.add_page("runs/backfills/<int:pk>/", backfills.BackfillPage.as_view(), name="backfill")
tenant_site.add_page("runs/backfills/<int:pk>/stop/", backfills.Stop.as_view(), name="stop_backfill")
tenant_site.add_page("runs/backfills/<int:pk>/retry/", backfills.Retry.as_view(), name="retry_backfill")
tenant_site.add_page("runs/backfills/<int:pk>/resume/", backfills.Resume.as_view(), name="resume_backfill")

for action in list_run_actions():
    tenant_site.add_page(f"runs/<int:pk>/{action.name}/", make_dialog(action), name=f"{action.name}_run")
    if action.bulk_explanation:
        route, name, dialog = f"runs/{action.name}/", f"{action.name}_runs", make_bulk_dialog(action)
        tenant_site.add_page(route, dialog.as_view(), name=name)
        console.add_page(route, dialog.as_view(list_page=(AllJobHistories.title, "admin:runs")), name=name)
