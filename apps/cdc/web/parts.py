from typing import Any

from django.db.models.functions import Coalesce

from apps.cdc.models import Subscription, SubscriptionQuerySet
from apps.portal.web import watches as watch
from apps.ui.panels import IDLE_REFRESH_SECONDS, Panel
from apps.ui.requests import TenantRequest
from apps.ui.sites import tenant_url
from apps.workflows.models import Workflow

MAX_SHOWN = 50


def list_lags(subscriptions: SubscriptionQuerySet) -> dict[str, Any]:
    """Return the context of cdc/lags.html: the steps that follow a log, furthest behind first."""
    live = subscriptions.live().filter(workflow__archived_at=None, workflow__tenant__isnull=False)
    ordered = live.select_related("workflow__tenant").order_by(Coalesce("synced_at", "created_at"), "pk")
    found = list(ordered[: MAX_SHOWN + 1])
    # Streams overtake each other all the time, and their rows should keep their places.
    shown = sorted(found[:MAX_SHOWN], key=lambda one: (one.tenant_slug, one.workflow_name, one.label))
    return {
        "subscriptions": [(one, tenant_url(one.tenant_slug, "workflow", one.workflow)) for one in shown],
        "has_more_subscriptions": len(found) > MAX_SHOWN,
    }


class WorkflowLog(Panel):
    request: TenantRequest
    id = "capture"
    title = "Change data capture"
    template_name = "cdc/workflow.html"
    watches = (watch.audit, watch.subscriptions)

    def __init__(self, request: TenantRequest, workflow: Workflow) -> None:
        super().__init__(request)
        self.workflow = workflow

    def get_context(self) -> dict[str, Any]:
        own = Subscription.objects.restrict(self.request.member).filter(workflow=self.workflow)
        return {
            **list_lags(own),
            "workflow": self.workflow,
            "retired": own.filter(retired_at__isnull=False, has_slot=True)[:MAX_SHOWN],
            "refresh_seconds": IDLE_REFRESH_SECONDS,
        }


class Leftovers(Panel):
    """For the site console."""

    id = "leftover_slots"
    title = "Leftover slots"
    template_name = "cdc/leftovers.html"

    def get_context(self) -> dict[str, Any]:
        return {"leftovers": Subscription.objects.leftovers()}
