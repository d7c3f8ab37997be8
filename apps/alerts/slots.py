"""Open and close the incidents about replication slots, from what the guard has recorded."""

from collections.abc import Callable, Sequence
from datetime import datetime, timedelta

from apps.alerts.incidents import close, find_open, open_incident
from apps.alerts.models import SLOT_KINDS, Kind
from apps.alerts.routes import tell_site
from apps.cdc.models import Subscription
from apps.core.db.locks import lock_alerts
from apps.core.formats import format_duration, format_size

MAX_UNMEASURED = timedelta(minutes=15)
MAX_NAMED = 3


def check_slots(now: datetime) -> None:
    slots = Subscription.objects.filter(has_slot=True).select_related("workflow")
    if not (slots.exists() or find_open(*SLOT_KINDS).exists()):
        return
    with lock_alerts():
        live, left = list(slots.live().exclude(workflow=None)), list(slots.leftovers())
        _report_releases(live, now)
        recovery = "No slot retains half of its limit any more."
        _follow(Kind.RETAINED_WAL, live, lambda one: _explain_risk(one, now), recovery, now)
        _follow(
            Kind.SLOT_LEFT, left, _explain_leftover, "The slot has gone, is in use, or was forgotten.", now
        )
        for one in left:
            if one.has_news and not one.workflow:  # An incident needs a workflow.
                tell_site(Kind.SLOT_LEFT, one.tenant_slug, one.slot, _explain_leftover(one), now)
                Subscription.objects.filter(pk=one.pk).update(has_news=False)


def _follow(
    kind: Kind,
    subscriptions: Sequence[Subscription],
    explain: Callable[[Subscription], str],
    recovery: str,
    now: datetime,
) -> None:
    """Keep an incident open for each workflow while `explain` has a reason for any of its slots."""
    reasons = {one.workflow: list[str]() for one in subscriptions if one.workflow}
    for one in subscriptions:
        if one.workflow and (reason := explain(one)):
            reasons[one.workflow].append(reason)
    troubled = {workflow: found for workflow, found in reasons.items() if found}
    close(find_open(kind).exclude(workflow__in=troubled), recovery, now)
    for workflow, found in troubled.items():
        more = f" Other slots like this: {len(found) - MAX_NAMED:,}." if found[MAX_NAMED:] else ""
        open_incident(workflow, kind, " ".join(found[:MAX_NAMED]) + more, now)


def _report_releases(live: Sequence[Subscription], now: datetime) -> None:
    """A stream may have recovered before this looks, and is reported all the same."""
    for one in live:
        if one.has_news and one.workflow:
            reason = (
                f"{one.released_because}. The next run compares all rows, so nothing is lost. "
                "Run the workflow more often, fix it if it fails, or raise the limit."
            )
            open_incident(one.workflow, Kind.SLOT_DROPPED, reason, now)
            Subscription.objects.filter(pk=one.pk, released_at=one.released_at).update(has_news=False)
    waiting = {one.workflow_id for one in live if one.released_at}
    recovered = find_open(Kind.SLOT_DROPPED).exclude(workflow__in=waiting)
    close(recovered, "A run has compared all rows, or the slot is no longer needed.", now)


def _explain_risk(one: Subscription, now: datetime) -> str:
    slot = f"The slot {one.slot} in {one.source['name']}"
    if (silence := now - (one.measured_at or one.created_at)) > MAX_UNMEASURED:
        return (
            f"{slot} has not been measured for {format_duration(silence)}, so nothing limits the WAL that "
            f"it retains. Check the connection, and that a worker of the agent {one.agent} runs."
        )
    if not one.is_filling:
        return ""
    return (
        f"{slot} retains {format_size(one.retained or 0)} of WAL. Past {format_size(one.max_retained)}, "
        "Towpath gives up its position. Run the workflow, and look for old open transactions at the source."
    )


def _explain_leftover(one: Subscription) -> str:
    size = f" It last retained {format_size(one.retained)}." if one.retained else ""
    return f"{one.explain_leftover()}{size} {one.drop_advice}"
