from collections.abc import Sequence
from typing import Any

from django.db.models import Case, Count, OuterRef, QuerySet, Subquery, When
from django.utils import timezone

from apps.alerts import services
from apps.alerts.causes import attach_causes
from apps.alerts.models import Delivery, Incident, Kind, Mute
from apps.alerts.web import tables
from apps.alerts.web.filters import DeliveryFilterSet, IncidentFilterSet, SiteIncidentFilterSet
from apps.permissions.actions import Action
from apps.portal.web import watches as watch
from apps.ui import webparts
from apps.ui.grid import Grid
from apps.ui.panels import IDLE_REFRESH_SECONDS, Panel
from apps.ui.requests import TenantRequest

MAX_OPEN = 5


def get_actor(request: Any) -> services.Actor:
    actor: services.Actor = getattr(request, "member", request.user)
    return actor


class AlertGrid(Grid):
    template_name = "alerts/grid.html"
    button: tuple[str, str] | None = None  # its label, and the name of its page
    watches = (watch.audit, watch.incidents, watch.mutes, watch.deliveries)

    def get_context(self) -> dict[str, Any]:
        button = self.button and (self.button[0], tables.page_url(self.request, self.button[1]))
        return {**super().get_context(), "button": button}


def _find_undelivered(request: Any) -> dict[str, Any]:
    """Return the context of alerts/undelivered.html, which is empty for anyone but an admin."""
    latest = Delivery.objects.filter(channel=OuterRef("pk"), attempts__gt=0).values("error")[:1]
    channels = services.list_channels(get_actor(request)).annotate(error=Subquery(latest))
    return {"failing": channels.filter(error__gt=""), "channels_url": tables.page_url(request, "channels")}


class OpenAlerts(Panel):
    """The open alerts at the top of the home page. It takes no room while there are none."""

    request: TenantRequest
    id = "open-alerts"
    title = "Open alerts"
    template_name = "alerts/open.html"
    watches = AlertGrid.watches

    def get_context(self) -> dict[str, Any]:
        incidents = Incident.objects.restrict(self.request.member).with_state()
        incidents = incidents.filter(closed_at=None, is_muted=False)
        shown = list(incidents.order_by(Case(When(kind=Kind.FAILED, then=0), default=1), "-pk")[:MAX_OPEN])
        attach_causes(self.request.member, shown)
        return {
            **_find_undelivered(self.request),
            "rows": [
                (one, tables.render_open_badge(one, one.get_kind_display()), tables.cause_url(one))
                for one in shown
            ],
            "more": len(shown) == MAX_OPEN and incidents.count() - MAX_OPEN,
            "refresh_seconds": IDLE_REFRESH_SECONDS,
        }


class IncidentGrid(AlertGrid):
    id = "alerts"
    title = "Alerts"
    default_sort = "state"
    empty_title = "No alerts"
    empty_hint = "A workflow shows here when it fails, is late, or loads far more or fewer rows than usual."
    no_match_title = "No alerts found"

    def add_details(self, records: Sequence[Any]) -> None:
        attach_causes(getattr(self.request, "member", None), records)

    def get_row_url(self, record: Incident) -> str:
        return tables.cause_url(record)

    def get_context(self) -> dict[str, Any]:
        return {**super().get_context(), **_find_undelivered(self.request)}


class Alerts(IncidentGrid):
    request: TenantRequest
    table_class = tables.IncidentTable
    filterset_class = IncidentFilterSet

    def get_queryset(self) -> QuerySet[Any]:
        return Incident.objects.restrict(self.request.member).with_state()  # type: ignore[no-any-return]

    def get_context(self) -> dict[str, Any]:
        if self.request.member.may(Action.RUN):
            self.button = ("Mute a workflow", "choose_mute")
        return super().get_context()


class AllAlerts(IncidentGrid):
    """Every tenant's incidents, for the site console."""

    table_class = tables.SiteIncidentTable
    filterset_class = SiteIncidentFilterSet

    def get_queryset(self) -> QuerySet[Any]:
        return Incident.objects.with_state()  # type: ignore[no-any-return]


class Mutes(AlertGrid):
    request: TenantRequest
    id = "mutes"
    title = "Muted"
    table_class = tables.MuteTable
    default_sort = "until"

    def get_queryset(self) -> QuerySet[Mute]:
        mutes = Mute.objects.restrict(self.request.member, "view")
        return mutes.filter(until__gt=timezone.now()).select_related("workflow")


class Channels(AlertGrid):
    id = "channels"
    title = "Channels"
    table_class = tables.ChannelTable
    default_sort = "name"
    button = ("Add channel", "add_channel")
    empty_title = "No channels"
    empty_hint = "Add one to get alerts by email, Slack, Teams or webhook."

    def get_queryset(self) -> QuerySet[Any]:
        return services.list_channels(get_actor(self.request)).annotate(rule_count=Count("rules"))


class Rules(AlertGrid):
    id = "rules"
    title = "Rules"
    table_class = tables.RuleTable
    default_sort = "channel"
    button = ("Add rule", "add_rule")
    empty_title = "No rules"
    empty_hint = "A channel gets nothing until a rule sends alerts to it."

    def get_queryset(self) -> QuerySet[Any]:
        return services.list_rules(get_actor(self.request))


class Deliveries(AlertGrid):
    id = "deliveries"
    title = "Deliveries"
    table_class = tables.DeliveryTable
    filterset_class = DeliveryFilterSet
    default_sort = "-created_at"
    empty_title = "Nothing has been sent"
    empty_hint = "Try a channel with Send test."

    def get_queryset(self) -> QuerySet[Any]:
        return services.list_deliveries(get_actor(self.request))

    def is_busy(self, record: Delivery) -> bool:
        return record.is_test and record.due_at is not None


webparts.register(webparts.WebPart(Alerts.title, Alerts))
webparts.register(webparts.WebPart(OpenAlerts.title, OpenAlerts, home_position=0))
