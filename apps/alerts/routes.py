"""Turn incidents' openings and recoveries into deliveries."""

from collections import defaultdict
from datetime import datetime, timedelta
from typing import Any
from urllib.parse import quote

from django.db.models import Q

from apps.alerts.messages import render_subject
from apps.alerts.models import NOTICE_KINDS, Channel, Delivery, Incident, Rule
from apps.core.db.locks import lock_alerts
from apps.core.mail import make_link

BATCH_SIZE = 1000
# A site's channel waits for a quiet period, so that one outage makes one message.
QUIET_PERIOD = timedelta(minutes=2)
MAX_WAIT = timedelta(minutes=10)


def route_incidents(now: datetime) -> None:
    # An incident that is still open when its mute ends is announced then.
    unrouted = Incident.objects.with_state().filter(
        Q(is_muted=False) | Q(closed_at__isnull=False), has_news=True
    )
    if not unrouted.exists():
        return
    with lock_alerts():
        incidents = list(unrouted.order_by("pk")[:BATCH_SIZE])
        rules = defaultdict(list)
        for rule in Rule.objects.select_related("channel"):
            rules[rule.channel.tenant_id].append(rule)
        events: dict[Channel, list[dict[str, Any]]] = defaultdict(list)
        for one in incidents:
            own = [] if one.tenant.suspended_at else rules[one.tenant_id]
            for channel in {rule.channel for rule in rules[None] + own if rule.matches(one)}:
                events[channel] += _list_events(one)
        for channel, found in events.items():
            if found:
                _queue(channel, found, now)
        Incident.objects.filter(pk__in=[one.pk for one in incidents]).update(
            has_news=False, is_announced=True
        )


def tell_site(kind: str, tenant: str, subject: str, reason: str, now: datetime) -> None:
    """Send the site's channels a problem that has no workflow, and so no incident. Hold the alerts' lock."""
    about = {"incident": None, "tenant": tenant, "workflow": subject, "type": None, "kind": kind, "run": None}
    event = {
        "event": "opened",
        **about,
        "error_code": "",
        "url": make_link("/admin/slots/"),
        "reason": reason,
        "at": now.isoformat(),
    }
    rules = Rule.objects.filter(channel__tenant=None).select_related("channel")
    for channel in {rule.channel for rule in rules if not rule.types and kind in (rule.kinds or [kind])}:
        _queue(channel, [event], now)


def forget_tenant(slug: str) -> None:
    """Take a deleted tenant's events out of the site's messages. Those about slots that it left stay."""
    mentions = Delivery.objects.filter(channel__tenant=None, events__icontains=f'"{slug}"')
    for pk in list(mentions.values_list("pk", flat=True)):
        with lock_alerts():
            for delivery in Delivery.objects.filter(pk=pk):
                events = [one for one in delivery.events if one["tenant"] != slug or not one["incident"]]
                if not events:
                    delivery.delete()
                elif events != delivery.events:
                    Delivery.objects.filter(pk=pk).update(events=events, subject=render_subject(events))


def _list_events(incident: Any) -> list[dict[str, Any]]:
    if incident.is_muted:
        return []
    slug = incident.tenant.slug
    about = {
        "incident": incident.pk,
        "tenant": slug,
        "workflow": incident.workflow.name,
        "type": incident.type_id,
        "kind": incident.kind,
        "run": incident.run_id,
        "error_code": incident.error_code,
    }
    changes = []
    if not incident.is_announced:
        page = f"runs/{incident.run_id}" if incident.run_id else "alerts"
        changes.append(("opened", incident.reason, incident.opened_at, page))
    if incident.closed_at and incident.kind not in NOTICE_KINDS:
        run_id = incident.recovered_by
        page = f"runs/{run_id}" if run_id else f"workflows/{quote(incident.workflow.name)}"
        changes.append(("recovered", incident.recovery, incident.closed_at, page))
    # The addresses are written out, because reversing a URL would load every page into the scheduler.
    return [
        {"event": event, **about, "url": make_link(f"/t/{slug}/{page}/"), "reason": why, "at": at.isoformat()}
        for event, why, at, page in changes
    ]


def _queue(channel: Channel, events: list[dict[str, Any]], now: datetime) -> None:
    """Add the events to an untried delivery if there is one, so a channel that is down builds no backlog."""
    waiting = channel.deliveries.filter(attempts=0, is_test=False, due_at__isnull=False).first()
    delivery = waiting or Delivery(channel=channel, created_at=now)
    delivery.events += events
    delivery.subject = render_subject(delivery.events)
    delivery.due_at = now if channel.tenant_id else min(now + QUIET_PERIOD, delivery.created_at + MAX_WAIT)
    delivery.save()
