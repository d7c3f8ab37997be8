from django.contrib import admin

from apps.core.formats import format_time
from apps.locks.models import Lock
from apps.locks.web.filters import LABELS, SITE_SEARCH_FIELDS
from apps.locks.web.parts import AllLocks, Locks
from apps.locks.web.views import ForceRelease
from apps.runs.web.tables import run_url
from apps.ui.model_admins import ReadOnlyAdmin, display_field, format_links
from apps.ui.sites import console, tenant_site, tenant_url
from apps.ui.views import Page


@admin.register(Lock, site=console)
class LockAdmin(ReadOnlyAdmin):
    route = "records/locks"
    list_display = ("table", "state", "tenant", "run", "node", "requested", "acquired", "links")
    list_select_related = ("node__run__tenant",)
    list_filter = ("state", "node__tenant")
    search_fields = SITE_SEARCH_FIELDS
    search_labels = LABELS
    search_help_text = "Table, workflow, step or tenant"
    fields = ("links", "state", "tenant", "run", "node", "requested", "acquired")
    empty_hint = "A step locks the tables that it writes, for as long as it runs."

    table = display_field("label", "Table", str)
    tenant = display_field("node.run.tenant", "Tenant", str)
    run = display_field("node.run", "Run", str)
    requested = display_field("requested_at", "Requested", format_time)
    acquired = display_field("acquired_at", "Acquired", format_time)

    def links(self, lock: Lock) -> str:
        run = lock.node.run
        return format_links({"Run page": run_url(run), "Locks page": tenant_url(run.tenant.slug, "locks")})


tenant_site.add_page("locks/", Page.as_view(panel_class=Locks), name="locks")
tenant_site.add_page("locks/<int:pk>/release/", ForceRelease.as_view(), name="release")

console.add_page("locks/", Page.as_view(panel_class=AllLocks), name="locks")
