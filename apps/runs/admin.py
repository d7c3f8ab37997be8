from functools import partial

from apps.execution.actions.registry import list_run_actions
from apps.execution.actions.restart.service import RESTART
from apps.runs.web.bulk_actions import make_bulk_dialog
from apps.runs.web.parts import AllJobHistories, Runs
from apps.runs.web.run_page import RunPage, show_log
from apps.runs.web.views import make_dialog, reload, save_note, show_menu, show_trace
from apps.ui.sites import MenuEntry, console, tenant_site
from apps.ui.views import Page

tenant_site.add_page("runs/", Page.as_view(panel_class=Runs), name="runs")
tenant_site.add_page("runs/<int:pk>/", RunPage.as_view(), name="run")
tenant_site.add_page("runs/<int:pk>/nodes/<int:node_id>/reload/", reload, name="reload")
tenant_site.add_page("runs/<int:pk>/nodes/<int:node_id>/restart/", make_dialog(RESTART), name="restart_from")
tenant_site.add_page("runs/<int:pk>/menu/", show_menu, name="run_menu")
tenant_site.add_page("runs/<int:pk>/trace/", show_trace, name="run_trace")
tenant_site.add_page("runs/<int:pk>/note/", save_note, name="run_note")
tenant_site.add_page("runs/<int:pk>/log/", show_log, name="run_log")
tenant_site.add_page("runs/<int:pk>/log/download/", partial(show_log, as_file=True), name="run_log_file")
tenant_site.add_menu_entry(MenuEntry(Runs.title, "runs", "history", order=20))

console.add_page("", Page.as_view(panel_class=AllJobHistories), name="index")
console.add_menu_entry(MenuEntry(AllJobHistories.title, "index", "history", order=10))

for action in list_run_actions():
    tenant_site.add_page(f"runs/<int:pk>/{action.name}/", make_dialog(action), name=f"{action.name}_run")
    if action.bulk_explanation:
        route, name, dialog = f"runs/{action.name}/", f"{action.name}_runs", make_bulk_dialog(action)
        tenant_site.add_page(route, dialog.as_view(), name=name)
        console.add_page(route, dialog.as_view(list_page=(AllJobHistories.title, "admin:index")), name=name)
