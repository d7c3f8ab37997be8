from apps.locks.web.parts import AllLocks, Locks
from apps.locks.web.views import ForceRelease
from apps.ui.sites import MenuEntry, console, tenant_site
from apps.ui.views import Page

tenant_site.add_page("locks/", Page.as_view(panel_class=Locks), name="locks")
tenant_site.add_page("locks/<int:pk>/release/", ForceRelease.as_view(), name="release")
tenant_site.add_menu_entry(MenuEntry(Locks.title, "locks", "lock", order=40))

console.add_page("locks/", Page.as_view(panel_class=AllLocks), name="locks")
console.add_menu_entry(MenuEntry(AllLocks.title, "locks", "lock", order=40))
