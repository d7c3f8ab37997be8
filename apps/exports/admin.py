from apps.exports.web.views import ProgressPage, StartExport, download
from apps.runs.web.exports import RunSource
from apps.ui.sites import console, tenant_site

for site in (tenant_site, console):
    site.add_page("runs/export/", StartExport.as_view(source_class=RunSource), name="export")
    site.add_page("exports/<uuid:pk>/", ProgressPage.as_view(), name="export_progress")
    site.add_page("exports/<uuid:pk>/file/", download, name="export_file")
