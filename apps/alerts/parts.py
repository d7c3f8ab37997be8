from typing import Any

from django.db.models import Count, OuterRef, QuerySet, Subquery
from django.utils import timezone

from apps.alerts import services, tables
from apps.alerts.filters import DeliveryFilterSet, IncidentFilterSet
from apps.alerts.models import Delivery, Incident, Mute
from apps.ui import webparts
from apps.ui.grid import Grid
from apps.ui.requests import TenantRequest


def get_actor(request: Any) -> services.Actor:
    actor: services.Actor = getattr(request, "member", request.user)
    return actor


class AlertGrid(Grid):
    template_name = "alerts/grid.html"
    button: tuple[str, str] | None = None  # its words, and the name of its page

    def get_context(self) -> dict[str, Any]:
        button = self.button and (self.button[0], tables.locate(self.request, self.button[1]))
        return {**super().get_context(), "button": button}


class Alerts(AlertGrid):
    id = "alerts"
    title = "Alerts"
    table_class = tables.IncidentTable
    filterset_class = IncidentFilterSet
    default_sort = "state"
    empty_title = "No alerts"
    empty_hint = "A workflow shows here when it fails, is late, or loads far more or fewer rows than usual."
    no_match_title = "No alerts found"

    def get_queryset(self) -> QuerySet[Any]:
        member = getattr(self.request, "member", None)
        incidents = Incident.objects.restrict(member, "view") if member else Incident.objects.all()
        return incidents.with_state()  # type: ignore[no-any-return]

    def get_row_url(self, record: Incident) -> str:
        return tables.locate_cause(record)

    def get_context(self) -> dict[str, Any]:
        latest = Delivery.objects.filter(channel=OuterRef("pk"), attempts__gt=0).values("error")[:1]
        channels = services.list_channels(get_actor(self.request)).annotate(error=Subquery(latest))
        return {
            **super().get_context(),
            "failing": channels.filter(error__gt=""),
            "channels_url": tables.locate(self.request, "channels"),
        }


class AllAlerts(Alerts):
    """Every tenant's incidents, for the site console."""

    table_class = tables.SiteIncidentTable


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
