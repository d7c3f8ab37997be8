"""Render a delivery in each medium's format. Names that users chose stay plain text in all of them."""

import html
from typing import Any

from apps.alerts.models import Delivery, Kind, Medium

MAX_LISTED = 20  # Teams refuses a message over 28 KB.
MAX_WEBHOOK_EVENTS = 1000
TEST_SUBJECT = "A test from Towpath"

Event = dict[str, Any]


def render_subject(events: list[Event]) -> str:
    if len(events) == 1:
        return _render_heading(events[0])
    opened = sum(one["event"] == "opened" for one in events)
    counts = {"opened": opened, "recovered": len(events) - opened}
    tenants = {one["tenant"] for one in events}
    place = f"{len(tenants)} tenants" if len(tenants) > 1 else tenants.pop()
    return f"Alerts in {place}: {', '.join(f'{count:,} {word}' for word, count in counts.items() if count)}"


def _render_heading(event: Event) -> str:
    label = str(Kind(event["kind"]).label)
    state = label if event["event"] == "opened" else f"Recovered ({label.lower()})"
    return " ".join(f"{state}: {event['workflow']} in {event['tenant']}".split())


def list_paragraphs(delivery: Delivery) -> list[tuple[str, str]]:
    """Return each paragraph's text, and its link if the site knows its own address."""
    if delivery.is_test:
        return [("Alerts can reach this channel.", "")]
    events = delivery.events
    found = [
        (
            f"{_render_heading(one)}. {one['reason']}" if len(events) > 1 else one["reason"],
            one["url"] if one["url"].startswith("http") else "",
        )
        for one in events[:MAX_LISTED]
    ]
    rest = len(events) - len(found)
    return [*found, (f"The Alerts page lists the other {rest:,}.", "")] if rest else found


def render_text(delivery: Delivery) -> str:
    return "\n\n".join(f"{text}\n{link}".strip() for text, link in list_paragraphs(delivery))


def render_body(delivery: Delivery) -> dict[str, Any]:
    if delivery.channel.medium == Medium.SLACK:
        text = html.escape(f"{delivery.subject}\n{render_text(delivery)}", quote=False)
        return {"text": text, "mrkdwn": False, "unfurl_links": False}
    if delivery.channel.medium == Medium.TEAMS:
        return _render_card(delivery)
    return {
        "id": delivery.pk,
        "test": delivery.is_test,
        "subject": delivery.subject,
        "count": len(delivery.events),
        "events": delivery.events[:MAX_WEBHOOK_EVENTS],
    }


def _render_card(delivery: Delivery) -> dict[str, Any]:
    # A TextBlock would be read as Markdown. A TextRun is not.
    lines: list[list[dict[str, Any]]] = [[{"type": "TextRun", "text": delivery.subject, "weight": "Bolder"}]]
    for text, link in list_paragraphs(delivery):
        action = {"type": "TextRun", "text": " Open", "selectAction": {"type": "Action.OpenUrl", "url": link}}
        lines.append([{"type": "TextRun", "text": text}, *([action] if link else [])])
    body = [{"type": "RichTextBlock", "inlines": line} for line in lines]
    card = {"type": "AdaptiveCard", "version": "1.2", "body": body}
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
    return {"type": "message", "attachments": [attachment]}
