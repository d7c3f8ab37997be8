from apps.alerts.web import views
from apps.alerts.web.parts import AllAlerts
from apps.ui.sites import console, tenant_site
from apps.ui.views import Page

tenant_site.add_page("alerts/", views.AlertsPage.as_view(), name="alerts")
tenant_site.add_page("alerts/mute/", views.ChooseMute.as_view(), name="choose_mute")
tenant_site.add_page("alerts/<int:pk>/dismiss/", views.Dismiss.as_view(), name="dismiss")
tenant_site.add_page("workflows/<workflow:name>/mute/", views.MuteWorkflow.as_view(), name="mute")
console.add_page("alerts/", Page.as_view(panel_class=AllAlerts), name="alerts")

for site in tenant_site, console:
    for route, view, name in (
        ("channels/", views.ChannelsPage, "channels"),
        ("channels/add/", views.SaveChannel, "add_channel"),
        ("channels/<int:pk>/change/", views.SaveChannel, "change_channel"),
        ("channels/<int:pk>/delete/", views.DeleteChannel, "delete_channel"),
        ("channels/<int:pk>/test/", views.SendTest, "test_channel"),
        ("channels/rules/add/", views.SaveRule, "add_rule"),
        ("channels/rules/<int:pk>/change/", views.SaveRule, "change_rule"),
        ("channels/rules/<int:pk>/delete/", views.DeleteRule, "delete_rule"),
    ):
        site.add_page(route, view.as_view(), name=name)
