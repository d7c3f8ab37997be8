from apps.portal.views import HomePage
from apps.ui.sites import MenuEntry, tenant_site

tenant_site.add_page("", HomePage.as_view(), name="index")
tenant_site.add_menu_entry(MenuEntry("Home", "index", "home", order=0))
