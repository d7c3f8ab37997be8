from django.urls import register_converter
from django.urls.converters import StringConverter

from apps.ui.sites import MenuEntry, tenant_site
from apps.ui.views import Page
from apps.workflows.parts import DataTransforms
from apps.workflows.views import WorkflowPage, run_now


class NameConverter(StringConverter):
    regex = r"[^/\x00]+"  # PostgreSQL answers a NUL with an error, not with "no such row".


register_converter(NameConverter, "workflow")

tenant_site.add_page("workflows/", Page.as_view(panel_class=DataTransforms), name="workflows")
tenant_site.add_page("workflows/<workflow:name>/", WorkflowPage.as_view(), name="workflow")
tenant_site.add_page("workflows/<workflow:name>/run/", run_now, name="run_now")
tenant_site.add_menu_entry(MenuEntry(DataTransforms.title, "workflows", "account_tree", order=10))
