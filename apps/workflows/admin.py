from functools import partial

from django.contrib import admin
from django.urls import reverse

from apps.core.formats import format_time
from apps.interop.web.labkey import ImportLabKey
from apps.runs.web.run_page import show_latest
from apps.ui.model_admins import ReadOnlyAdmin, display_field, format_links
from apps.ui.sites import console, tenant_site, tenant_url
from apps.ui.views import Page
from apps.workflows.models import Workflow
from apps.workflows.web import alter_table, editor, resets, views, workflow_page
from apps.workflows.web.bulk_actions import SwitchOff, SwitchOn
from apps.workflows.web.parts import AllSchedules, ArchivedWorkflows, DataTransforms, Schedules
from apps.workflows.web.wizard import preview_page, source_pages, target_pages, uploads


@admin.register(Workflow, site=console)
class WorkflowAdmin(ReadOnlyAdmin):
    route = "records/workflows"
    list_display = ("name", "tenant", "type", "created", "archived", "links")
    list_select_related = ("tenant", "type")
    list_filter = ("type", "tenant")
    sortable_by = ("name",)
    search_fields = ("name", "description", "tenant__name", "tenant__slug", "type__name")
    search_help_text = "Name, description, tenant or type"
    fields = ("links", "tenant", "type", "description", "version", "created", "archived")

    created = display_field("created_at", "Created", format_time)
    archived = display_field("archived_at", "Archived", format_time)

    def links(self, workflow: Workflow) -> str:
        page = tenant_url(workflow.tenant.slug, "workflow", workflow.name)
        runs = f"{reverse('admin:runs_run_changelist')}?workflow__id__exact={workflow.pk}"
        return format_links({"Workflow page": page, "Runs": runs})


tenant_site.add_page("workflows/", Page.as_view(panel_class=DataTransforms), name="workflows")
tenant_site.add_page("workflows/<workflow:name>/menu/", views.show_menu, name="workflow_menu")
tenant_site.add_page("workflows/<workflow:name>/", workflow_page.WorkflowPage.as_view(), name="workflow")
tenant_site.add_page("workflows/<workflow:name>/run/", views.RunNow.as_view(), name="run_now")
tenant_site.add_page("workflows/<workflow:name>/options/", views.RunWithOptions.as_view(), name="run_options")
tenant_site.add_page("workflows/<workflow:name>/alter/", alter_table.AlterTable.as_view(), name="alter")
tenant_site.add_page("workflows/<workflow:name>/range/", resets.SetRange.as_view(), name="range")
tenant_site.add_page("workflows/<workflow:name>/reset/", resets.Reset.as_view(), name="reset")
tenant_site.add_page("workflows/<workflow:name>/undo/", resets.UndoNewest.as_view(), name="undo_newest")
tenant_site.add_page(
    "workflows/<workflow:name>/truncate/", resets.TruncateAndReset.as_view(), name="truncate"
)
tenant_site.add_page(
    "workflows/<workflow:name>/watermarks/<workflow:step>/", resets.SetWatermark.as_view(), name="watermark"
)
tenant_site.add_page("workflows/<workflow:name>/latest/", show_latest, name="latest_run")
tenant_site.add_page(
    "workflows/<workflow:name>/schedule/latest/",
    partial(show_latest, scheduled=True),
    name="latest_scheduled_run",
)
tenant_site.add_page("editor/", editor.Editor.as_view(), name="write_workflow")
tenant_site.add_page("editor/tests/<int:pk>/", editor.watch_test, name="watch_test")
tenant_site.add_page("editor/check/", editor.check_text, name="check_workflow")
tenant_site.add_page("workflows/<workflow:name>/edit/", editor.Editor.as_view(), name="edit_workflow")
tenant_site.add_page(
    "workflows/<workflow:name>/versions/", editor.Versions.as_view(), name="workflow_versions"
)
tenant_site.add_page("workflows/<workflow:name>/archive/", views.Archive.as_view(), name="archive_workflow")
tenant_site.add_page("workflows/<workflow:name>/restore/", views.Restore.as_view(), name="restore_workflow")
tenant_site.add_page("archive/", Page.as_view(panel_class=ArchivedWorkflows), name="archived_workflows")

tenant_site.add_page("schedules/", Page.as_view(panel_class=Schedules), name="schedules")
tenant_site.add_page("workflows/<workflow:name>/schedule/", views.switch, name="switch_schedule")
console.add_page("schedules/", Page.as_view(panel_class=AllSchedules), name="schedules")
for route, name, view in (
    ("schedules/on/", "switch_on", SwitchOn),
    ("schedules/off/", "switch_off", SwitchOff),
):
    tenant_site.add_page(route, view.as_view(), name=name)
    console.add_page(route, view.as_view(list_page=(AllSchedules.title, "admin:schedules")), name=name)

tenant_site.add_page("new/", source_pages.Source.as_view(), name="wizard_source")
for stage in (
    source_pages.AddConnection,
    source_pages.Choose,
    source_pages.Tables,
    preview_page.Preview,
    target_pages.Load,
    target_pages.Review,
):
    tenant_site.add_page(f"new/{stage.name}/", stage.as_view(), name=f"wizard_{stage.name}")
tenant_site.add_page("uploads/", uploads.Uploads.as_view(), name="uploads")
tenant_site.add_page("uploads/<int:pk>/delete/", uploads.DeleteUpload.as_view(), name="delete_upload")

tenant_site.add_page("import-labkey/", ImportLabKey.as_view(), name="import_labkey")
