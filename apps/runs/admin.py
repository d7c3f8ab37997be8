from apps.runs.parts import AllJobHistories, ProcessedJobs
from apps.runs.views import Delete, Restart, RunPage, Stop, reload
from apps.ui.sites import MenuEntry, console, tenant_site
from apps.ui.views import Page

tenant_site.add_page("runs/", Page.as_view(panel_class=ProcessedJobs), name="runs")
tenant_site.add_page("runs/<int:pk>/", RunPage.as_view(), name="run")
tenant_site.add_page("runs/<int:pk>/nodes/<int:node_id>/reload/", reload, name="reload")
tenant_site.add_page("runs/<int:pk>/stop/", Stop.as_view(), name="stop")
tenant_site.add_page("runs/<int:pk>/restart/", Restart.as_view(), name="restart")
tenant_site.add_page("runs/<int:pk>/nodes/<int:node_id>/restart/", Restart.as_view(), name="restart_from")
tenant_site.add_page("runs/<int:pk>/delete/", Delete.as_view(), name="delete_run")
tenant_site.add_menu_entry(MenuEntry("Processed Jobs", "runs", "history", order=20))

console.add_page("", Page.as_view(panel_class=AllJobHistories), name="index")
console.add_menu_entry(MenuEntry(AllJobHistories.title, "index", "history", order=10))
