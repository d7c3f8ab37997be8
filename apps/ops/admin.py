from apps.ops.web.provision import ProvisionPage
from apps.ui.sites import MenuEntry, console

console.add_page("provision/", ProvisionPage.as_view(), name="provision")
console.add_menu_entry(MenuEntry("Provision", "provision", "upload_file", order=105, group="Manage"))
