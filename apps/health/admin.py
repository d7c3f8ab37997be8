from apps.health.web.cause_pages import CausePage, RestartCause
from apps.health.web.fleet import FleetPage
from apps.ui.sites import console

console.add_page("", FleetPage.as_view(), name="index")
console.add_page("causes/<slug:cause_id>/", CausePage.as_view(), name="cause")
console.add_page("causes/<slug:cause_id>/restart/", RestartCause.as_view(), name="restart_cause")
