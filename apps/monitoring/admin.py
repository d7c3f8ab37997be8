from apps.monitoring.web import views
from apps.monitoring.web.parts import Monitoring, Tables
from apps.monitoring.web.table_page import TablePage, VerifyTable
from apps.ui.sites import console, tenant_site
from apps.ui.views import Page

tenant_site.add_page("monitoring/", Page.as_view(panel_class=Monitoring), name="monitoring")
tenant_site.add_page("monitoring/sources/<workflow:source>/", views.SourcePage.as_view(), name="source")
tenant_site.add_page(
    "monitoring/workflows/<workflow:name>/", views.WorkflowRunsPage.as_view(), name="monitored_workflow"
)
tenant_site.add_page("tables/", Page.as_view(panel_class=Tables), name="tables")
tenant_site.add_page("tables/<slug:identity>/", TablePage.as_view(), name="table")
tenant_site.add_page("tables/<slug:identity>/verify/", VerifyTable.as_view(), name="verify_table")
tenant_site.add_page("retention/", views.RetentionPage.as_view(), name="retention")

console.add_page("monitoring/", views.SitePage.as_view(), name="monitoring")
