"""Channels, rules, mutes and dismissals. The actor is a tenant's member, a site admin or the command line."""

import re
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from django.core.exceptions import PermissionDenied, ValidationError
from django.core.validators import validate_email
from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from apps.alerts.incidents import close
from apps.alerts.messages import TEST_SUBJECT
from apps.alerts.models import FINDING_KINDS, Channel, Delivery, Incident, Kind, Medium, Mute, Rule
from apps.connections.encryption import decrypt, encrypt
from apps.core.db.locks import database_now, lock_alerts, lock_tenant
from apps.core.errors import Invalid, Refused
from apps.core.validation import validate_and_save
from apps.engine.endpoints import Access
from apps.engine.errors import StepError
from apps.engine.monitor import Monitor
from apps.execution.models import Consumer
from apps.execution.outbox import find_pending
from apps.permissions import actors, audit
from apps.permissions.actions import Action
from apps.permissions.models import Member, WorkflowType
from apps.runs.backfills import Backfill
from apps.runs.models import Run
from apps.workflows.freshness import lock_freshness, update
from apps.workflows.models import Workflow

MAX_CHANNELS = 50
MAX_RULES = 50  # of one channel
MAX_RECIPIENTS = 20
MAX_URL_LENGTH = 4000
MAX_TESTS_AN_HOUR = 60
MAX_MUTE_HOURS = 24 * 366

Actor = Member | actors.Actor


def list_channels(actor: Actor) -> QuerySet[Channel]:
    if isinstance(actor, Member):
        return Channel.objects.restrict(actor, Action.VIEW)
    return Channel.objects.filter(tenant=None) if actors.is_site_admin(actor) else Channel.objects.none()


def list_rules(actor: Actor) -> QuerySet[Rule]:
    return Rule.objects.filter(channel__in=list_channels(actor)).select_related("channel")


def list_deliveries(actor: Actor) -> QuerySet[Delivery]:
    return Delivery.objects.filter(channel__in=list_channels(actor)).select_related("channel").defer("events")


def require_admin(actor: Actor, channel: Channel | None = None) -> None:
    if isinstance(actor, Member):
        actor.require_admin()
    elif not actors.is_site_admin(actor):
        raise PermissionDenied("The site's channels are for site admins.")
    if channel and not list_channels(actor).filter(pk=channel.pk).exists():
        raise PermissionDenied("That channel is not yours.")


def _record(actor: Actor, action: str, subject: object, **details: Any) -> None:
    if isinstance(actor, Member):
        audit.record(actor, action, subject, **details)
    else:
        audit.record_on_site(actor, action, subject, **details)


@transaction.atomic
def save_channel(
    *,
    actor: Actor,
    name: str,
    medium: str,
    recipients: Sequence[str] = (),
    url: str = "",
    channel: Channel | None = None,
) -> Channel:
    """Create or change a channel. With no `url`, the channel keeps its present one."""
    require_admin(actor, channel)
    channel = channel or Channel(tenant_id=actor.tenant_id if isinstance(actor, Member) else None)
    before = _describe_channel(channel) if channel.pk else None
    others = list_channels(actor).exclude(pk=channel.pk)
    if others.filter(name=name).exists():
        raise Invalid(f"There is already a channel named “{name}”.")
    if others.count() >= MAX_CHANNELS:
        raise Refused(f"There may be {MAX_CHANNELS} channels at most. Delete one first.")
    if medium == Medium.EMAIL:
        if url:
            raise Invalid("An email channel takes recipients, and no URL.")
        channel.recipients, channel.sealed_url = _check_recipients(recipients), ""
    elif any(recipients):
        raise Invalid("Only an email channel takes recipients.")
    elif url or not channel.sealed_url or medium != channel.medium:
        channel.recipients, channel.sealed_url = [], encrypt({"url": _check_url(url.strip())})
    channel.name, channel.medium = name, medium
    validate_and_save(channel)
    details = audit.compare(before, _describe_channel(channel))
    _record(actor, "channel.save", channel, **details, new_url=bool(url))
    return channel


def _describe_channel(channel: Channel) -> dict[str, Any]:
    return {"name": channel.name, "medium": channel.medium, "recipients": channel.recipients}


def read_url(channel: Channel) -> str:
    """Return a channel's URL, which is a secret, or "" if it has none or its key is lost."""
    try:
        return decrypt(channel.sealed_url, owner=channel.name).get("url", "")
    except StepError:
        return ""


def split_recipients(given: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(re.findall(r"[^\s,;]+", " ".join(given))))


def _check_recipients(given: Sequence[str]) -> list[str]:
    addresses = split_recipients(given)
    if not 0 < len(addresses) <= MAX_RECIPIENTS:
        raise Invalid(f"An email channel needs from 1 to {MAX_RECIPIENTS} recipients.")
    for address in addresses:
        try:
            validate_email(address)
        except ValidationError:
            raise Invalid(f"{address[:100]} is not an email address like ana@example.com.") from None
    return addresses


def _check_url(url: str) -> str:
    # Loading the HTTP client would slow the start of every command.
    from apps.engine.webclient import WebClient

    try:
        WebClient(Access(), Monitor()).locate(url if len(url) <= MAX_URL_LENGTH else "")
    except StepError:
        raise Invalid("Give the channel's URL, like https://host/path, with no user name in it.") from None
    return url


@transaction.atomic
def delete_channel(*, actor: Actor, channel: Channel) -> None:
    require_admin(actor, channel)
    _record(actor, "channel.delete", channel, **_describe_channel(channel))
    channel.delete()


@transaction.atomic
def send_test(*, actor: Actor, channel: Channel) -> Delivery:
    """Queue a test message, which a worker tries once, in the same way as an alert."""
    require_admin(actor, channel)
    now = database_now()
    recent = list_deliveries(actor).filter(is_test=True, created_at__gt=now - timedelta(hours=1))
    if recent.count() >= MAX_TESTS_AN_HOUR:
        raise Refused(f"At most {MAX_TESTS_AN_HOUR} tests may be sent in an hour. Try again later.")
    _record(actor, "channel.test", channel)
    return channel.deliveries.create(subject=TEST_SUBJECT, is_test=True, created_at=now, due_at=now)


@transaction.atomic
def save_rule(
    *,
    actor: Actor,
    channel: Channel,
    kinds: Sequence[str] = (),
    types: Sequence[str] = (),
    rule: Rule | None = None,
) -> Rule:
    require_admin(actor, channel)
    if rule:
        require_admin(actor, rule.channel)
    known_types = list(WorkflowType.objects.values_list("name", flat=True))
    for word, given, known in ("kind", kinds, Kind.values), ("workflow type", types, known_types):
        if unknown := sorted(set(given) - set(known)):
            raise Invalid(f"There is no {word} named {unknown[0][:100]}. Choose from: {', '.join(known)}.")
    before = _describe_rule(rule) if rule else None
    rule = rule or Rule()
    if channel.rules.exclude(pk=rule.pk).count() >= MAX_RULES:
        raise Refused(f"A channel may have {MAX_RULES} rules at most. Delete one first.")
    rule.channel, rule.kinds, rule.types = channel, sorted(set(kinds)), sorted(set(types))
    rule.save()
    _record(actor, "rule.save", rule, **audit.compare(before, _describe_rule(rule)))
    return rule


def _describe_rule(rule: Rule) -> dict[str, Any]:
    return {"channel": rule.channel.name, "kinds": rule.kinds, "types": rule.types}


@transaction.atomic
def delete_rule(*, actor: Actor, rule: Rule) -> None:
    require_admin(actor, rule.channel)
    _record(actor, "rule.delete", rule, **_describe_rule(rule))
    rule.delete()


@transaction.atomic
def mute(*, member: Member, workflow: Workflow, hours: int, kind: str = "") -> None:
    """Mute a workflow's alerts, or unmute them with zero hours. With no kind, replace all of its mutes."""
    member.require(Action.RUN, workflow)
    if not 0 <= hours <= MAX_MUTE_HOURS or kind not in ("", *Kind.values):
        raise Invalid(
            f"Mute for 0 to {MAX_MUTE_HOURS:,} hours, all kinds or one of {', '.join(Kind.values)}."
        )
    mutes = Mute.objects.filter(workflow=workflow)
    if kind and not hours and mutes.filter(kind="", until__gt=timezone.now()).exists():
        raise Refused(f"Every kind of alert is muted for {workflow}. Unmute every kind first.")
    replaced = mutes.filter(kind=kind) if kind else mutes
    before = _describe_mutes(replaced)
    replaced.delete()
    if hours:
        values = {"until": timezone.now() + timedelta(hours=hours), "muted_by": str(member)}
        Mute.objects.update_or_create(workflow=workflow, kind=kind, defaults=values)
    details = audit.compare(before, _describe_mutes(replaced))
    audit.record(
        member, "alerts.mute" if hours else "alerts.unmute", workflow, kind=kind, hours=hours, **details
    )


def _describe_mutes(mutes: QuerySet[Mute]) -> dict[str, Any]:
    ends = mutes.filter(until__gt=timezone.now()).values_list("kind", "until")
    return {"muted_until": {kind or "all": until.isoformat(timespec="seconds") for kind, until in ends}}


def find_failures(incident: Incident) -> QuerySet[Run]:
    """Return the runs or skipped slots that keep an incident open."""
    if incident.kind not in (Kind.FAILED, Kind.SKIPPED):
        return Run.objects.filter(pk__in=incident.findings.values("run"))
    failures = Run.objects.filter(workflow=incident.workflow_id).unresolved(
        skipped=incident.kind == Kind.SKIPPED
    )
    return failures.exclude(pk__in=find_pending(Consumer.ALERTS).values("run_id"))


def _give_up_backfills(member: Member, incident: Incident) -> None:
    backfills = Backfill.objects.filter(workflow=incident.workflow_id, is_unresolved=True)
    if backfills.exclude(pk__in=Backfill.objects.restrict(member, Action.RUN)).exists():
        raise Refused("It also stands for back-fills that your role may not retry. Ask an admin.")
    backfills.update(is_unresolved=False)


def check_dismissable(incident: Incident) -> None:
    if incident.closed_at:
        raise Refused("This alert has already closed.")
    if not incident.can_be_dismissed:
        raise Refused("This kind of alert closes by itself. You can mute it.")


def dismiss(*, member: Member, incident: Incident, shown_run: str | None = None) -> None:
    """Close an incident whose work nobody will redo. `shown_run` is the run that a confirmation named."""
    member.require(Action.RUN, incident)
    # The tenant's lock keeps a restarted run from failing again while its old failure is dismissed.
    with lock_tenant(member.tenant_id), lock_alerts() as now:
        incident = Incident.objects.get(pk=incident.pk)
        check_dismissable(incident)
        if shown_run not in (None, str(incident.run_id)):
            raise Refused(
                "Another run has ended since this page was opened. Check the alert, and confirm again."
            )
        failures = find_failures(incident)
        if failures.exclude(pk__in=Run.objects.restrict(member, Action.RUN)).exists():
            raise Refused("It also stands for runs that your role may not restart. Ask an admin.")
        count = failures.count() if incident.kind in FINDING_KINDS else failures.update(is_unresolved=False)
        if incident.kind == Kind.BACKFILL_FAILED:
            _give_up_backfills(member, incident)
        if incident.kind == Kind.DIFFERENCES:
            update(lock_freshness(incident.workflow_id), differences_dismissed_at=now)
        close(Incident.objects.filter(pk=incident.pk), f"{member} dismissed it.", now)
        audit.record(member, "alerts.dismiss", incident.workflow, kind=incident.kind, runs=count)
