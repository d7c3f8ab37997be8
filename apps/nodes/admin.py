from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest

from apps.nodes.models import NODE_SEARCH_FIELDS, Node
from apps.nodes.web import views
from apps.nodes.web.parts import AllTasks, TenantTasks
from apps.runs.admin import TrackedAdmin
from apps.runs.status import Status
from apps.runs.web.tables import run_url
from apps.ui.model_admins import format_links
from apps.ui.sites import console, tenant_site
from apps.ui.views import Page


@admin.register(Node, site=console)
class NodeAdmin(TrackedAdmin):
    route = "records/nodes"
    list_display = ("id", "path", "run", "tenant", "state", "started", "elapsed", "records", "links")
    list_display_links = ("id", "path")
    list_select_related = ("tenant", "run__tenant")
    list_filter = ("status", "run__tenant")  # The node's own tenant column has no index.
    link_filters = ("run",)
    sortable_by = ("id",)
    search_fields = NODE_SEARCH_FIELDS
    search_help_text = "Id, path, warning or error"
    fieldsets = (
        (None, {"fields": ("links", "tenant", "run", "parent", "kind", "attempt", "agent", "worker")}),
        *TrackedAdmin.outcome_fieldsets,
    )

    def get_queryset(self, request: HttpRequest) -> QuerySet[Node]:
        return super().get_queryset(request).exclude(run__status=Status.NO_WORK)

    def links(self, node: Node) -> str:
        return format_links({"Run page": f"{run_url(node.run)}?node={node.pk}"})


tenant_site.add_page("runs/<int:pk>/metrics.csv", views.download_metrics, name="metrics_csv")
tenant_site.add_page("runs/<int:pk>/file-metrics.csv", views.download_file_metrics, name="file_metrics_csv")
tenant_site.add_page("runs/<int:pk>/errors.zip", views.download_rejects, name="errors_zip")
tenant_site.add_page("runs/<int:pk>/nodes/<int:node_id>/exception/", views.show_exception, name="exception")

for site, panel in ((tenant_site, TenantTasks), (console, AllTasks)):
    site.add_page("tasks/", Page.as_view(panel_class=panel), name="tasks")
