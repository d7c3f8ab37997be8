from apps.runs.parts import AllJobHistories, ProcessedJobs
from apps.runs.views import RunPage, reload
from apps.ui.sites import MenuEntry, console, tenant_site
from apps.ui.views import Page

tenant_site.add_page("runs/", Page.as_view(panel_class=ProcessedJobs), name="runs")
tenant_site.add_page("runs/<int:pk>/", RunPage.as_view(), name="run")
tenant_site.add_page("runs/<int:pk>/nodes/<int:node_id>/reload/", reload, name="reload")
tenant_site.add_menu_entry(MenuEntry("Processed Jobs", "runs", "history", order=20))

console.add_page("", Page.as_view(panel_class=AllJobHistories), name="index")
console.add_menu_entry(MenuEntry(AllJobHistories.title, "index", "history", order=10))
