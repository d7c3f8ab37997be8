from apps.interop.labkey.page import ImportLabKey
from apps.ui.sites import MenuEntry, tenant_site
from apps.wizard.views import loading, reading, uploads

tenant_site.add_page("new/", reading.Source.as_view(), name="wizard_source")
for stage in (reading.AddConnection, reading.Choose, reading.Preview, loading.Load, loading.Review):
    tenant_site.add_page(f"new/{stage.name}/", stage.as_view(), name=f"wizard_{stage.name}")
tenant_site.add_page("uploads/", uploads.Uploads.as_view(), name="uploads")
tenant_site.add_page("uploads/<int:pk>/delete/", uploads.DeleteUpload.as_view(), name="delete_upload")

tenant_site.add_menu_entry(
    MenuEntry(
        "New workflow",
        "wizard_source",
        "add_circle",
        order=11,
        shown=lambda request: request.member.may("edit"),
    )
)
tenant_site.add_menu_entry(
    MenuEntry(
        "Uploads",
        "uploads",
        "upload_file",
        order=101,
        group="Manage",
        shown=lambda request: request.member.may("view_objects"),
    )
)
tenant_site.add_page("import-labkey/", ImportLabKey.as_view(), name="import_labkey")
tenant_site.add_menu_entry(
    MenuEntry(
        ImportLabKey.title,
        "import_labkey",
        "input",
        170,
        "Manage",
        lambda request: request.member.may("edit"),
    )
)
