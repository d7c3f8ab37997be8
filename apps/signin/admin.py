from apps.exports.views import StartExport
from apps.permissions.exports import AuditSource
from apps.permissions.parts import AuditTrail, SiteAuditTrail
from apps.signin import page
from apps.ui.sites import MenuEntry, console, tenant_site
from apps.ui.views import Page

tenant_site.add_page("members/invite/", page.Invite.as_view(), name="invite")
tenant_site.add_page("members/sign-in/", page.Require.as_view(), name="require")
tenant_site.add_page("invitations/<int:pk>/withdraw/", page.withdraw, name="withdraw")

for site, grid in ((tenant_site, AuditTrail), (console, SiteAuditTrail)):
    site.add_page("audit/", Page.as_view(panel_class=grid), name="audit")
    site.add_page("audit/export/", StartExport.as_view(source_class=AuditSource), name="audit_export")

console.add_menu_entry(MenuEntry("Audit trail", "audit", "history", order=190, group="Manage"))
tenant_site.add_menu_entry(
    MenuEntry("Audit trail", "audit", "history", 190, "Manage", lambda request: request.member.is_admin)
)
