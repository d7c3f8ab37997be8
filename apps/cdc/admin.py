from apps.cdc.web.parts import Leftovers
from apps.cdc.web.views import Forget
from apps.ui.sites import console
from apps.ui.views import Page

console.add_page("slots/", Page.as_view(panel_class=Leftovers), name="leftover_slots")
console.add_page("slots/<int:pk>/forget/", Forget.as_view(), name="forget_slot")
