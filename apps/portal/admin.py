from apps.portal.web import menus, search_dialog, views
from apps.ui.sites import console, tenant_site

tenant_site.add_page("", views.LayoutPage.as_view(), name="index")
tenant_site.add_page("pages/<slug:slug>/", views.LayoutPage.as_view(), name="page")
tenant_site.add_page("pages/<slug:slug>/arrange/", views.arrange, name="arrange")
tenant_site.add_page("pages/<slug:slug>/rename/", views.RenamePage.as_view(), name="rename_page")
tenant_site.add_page("pages/<slug:slug>/delete/", views.DeletePage.as_view(), name="delete_page")
tenant_site.add_page("page-admin/", views.switch_mode, name="page_admin")
tenant_site.add_page("page-admin/add/", views.AddPage.as_view(), name="add_page")

for site in tenant_site, console:
    site.add_page("search/", search_dialog.show_results, name="search")
tenant_site.make_menu = menus.make_tenant_menu
console.make_menu = menus.make_console_menu
