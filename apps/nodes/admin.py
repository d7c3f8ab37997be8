from apps.nodes.web import views
from apps.nodes.web.parts import AllTasks, TenantTasks
from apps.ui.sites import MenuEntry, console, tenant_site
from apps.ui.views import Page

tenant_site.add_page("runs/<int:pk>/metrics.csv", views.download_metrics, name="metrics_csv")
tenant_site.add_page("runs/<int:pk>/file-metrics.csv", views.download_file_metrics, name="file_metrics_csv")
tenant_site.add_page("runs/<int:pk>/errors.zip", views.download_rejects, name="errors_zip")
tenant_site.add_page("runs/<int:pk>/nodes/<int:node_id>/exception/", views.show_exception, name="exception")

for site, panel in ((tenant_site, TenantTasks), (console, AllTasks)):
    site.add_page("tasks/", Page.as_view(panel_class=panel), name="tasks")
    site.add_menu_entry(MenuEntry(panel.title, "tasks", "speed", order=25))
