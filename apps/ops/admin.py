from apps.ops.web.provision import ProvisionPage
from apps.ui.sites import console

console.add_page("provision/", ProvisionPage.as_view(), name="provision")
