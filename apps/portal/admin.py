from apps.portal.web import views
from apps.portal.web.layouts import list_shown_pages
from apps.ui.requests import TenantRequest
from apps.ui.sites import MenuEntry, tenant_site


def list_menu_entries(request: TenantRequest) -> list[MenuEntry]:
    _, *pages = list_shown_pages(request)
    return [MenuEntry(page.title, "page", "dashboard", order=1, args=(page.slug,)) for page in pages]


tenant_site.add_page("", views.LayoutPage.as_view(), name="index")
tenant_site.add_page("pages/<slug:slug>/", views.LayoutPage.as_view(), name="page")
tenant_site.add_page("pages/<slug:slug>/arrange/", views.arrange, name="arrange")
tenant_site.add_page("pages/<slug:slug>/rename/", views.RenamePage.as_view(), name="rename_page")
tenant_site.add_page("pages/<slug:slug>/delete/", views.DeletePage.as_view(), name="delete_page")
tenant_site.add_page("page-admin/", views.switch_mode, name="page_admin")
tenant_site.add_page("page-admin/add/", views.AddPage.as_view(), name="add_page")
tenant_site.add_menu_entry(MenuEntry("Home", "index", "home", order=0))
tenant_site.menu_sources.append(list_menu_entries)
