"""Provisions the alert channels and rules of a tenant, or of the site."""

from collections.abc import Iterable

from apps.alerts import services
from apps.alerts.models import Channel, Medium
from apps.core.errors import Invalid
from apps.ops.provision.changes import Outcome, compare, show
from apps.ops.provision.spec import ChannelSpec, RuleSpec


def provision_channels(
    outcome: Outcome, actor: services.Actor, specs: dict[str, ChannelSpec] | None, present: Iterable[Channel]
) -> None:
    stored = {one.name: one for one in present}
    for name, spec in (specs or {}).items():
        with outcome.attempt("channels", name):
            found = stored.pop(name, None)
            channel = _save_channel(outcome, actor, name, spec, found)
            # Without a rule, a new channel would be sent nothing.
            rules = [RuleSpec()] if spec.rules is None and not found else spec.rules
            if rules is not None:
                _save_rules(outcome, actor, channel, rules)
    for name, channel in stored.items():
        if outcome.may_remove("channel", show(name), section=specs):
            with outcome.change("channel", show(name), "removed"):
                services.delete_channel(actor=actor, channel=channel)


def _save_channel(
    outcome: Outcome, actor: services.Actor, name: str, spec: ChannelSpec, channel: Channel | None
) -> Channel:
    medium = spec.medium or (channel.medium if channel else Medium.EMAIL.value if spec.recipients else "")
    if not medium:
        raise Invalid(f"Give the channel {name} a `medium`: {', '.join(Medium.values)}.")
    if any("://" in one for one in spec.recipients or ()):  # The service's refusal would quote it.
        raise Invalid("`recipients` takes email addresses. A URL goes in `url`.")
    stored = {"medium": channel.medium, "recipients": channel.recipients} if channel else {}
    recipients = None if spec.recipients is None else services.split_recipients(spec.recipients)
    details = compare(stored, {"medium": medium, "recipients": recipients})
    if spec.url and spec.url.strip() != (services.read_url(channel) if channel else ""):
        details.append("url changed" if channel else "url set")
    if channel and not details:
        return channel
    if recipients is None:
        recipients = channel.recipients if channel and medium == Medium.EMAIL else []
    with outcome.change("channel", name, "updated" if channel else "created", details):
        return services.save_channel(
            actor=actor, channel=channel, name=name, medium=medium, recipients=recipients, url=spec.url or ""
        )


def _save_rules(outcome: Outcome, actor: services.Actor, channel: Channel, specs: list[RuleSpec]) -> None:
    """Rules have no names, so each is known by what it matches."""
    stored = [(_name_rule(channel, rule.kinds, rule.types), rule) for rule in channel.rules.all()]
    present, wanted = {name for name, _ in stored}, {}
    for index, spec in enumerate(specs):
        wanted[_name_rule(channel, spec.kinds, spec.types)] = index, spec
    for name, rule in stored:
        if name not in wanted and outcome.may_remove("rule", name, section=specs):
            with outcome.change("rule", name, "removed"):
                services.delete_rule(actor=actor, rule=rule)
    for name, (index, spec) in wanted.items():
        if name not in present:
            with (
                outcome.attempt("channels", channel.name, "rules", index),
                outcome.change("rule", name, "created"),
            ):
                services.save_rule(
                    actor=actor, channel=channel, kinds=spec.kinds or (), types=spec.types or ()
                )


def _name_rule(channel: Channel, kinds: tuple[str, ...] | None, types: tuple[str, ...] | None) -> str:
    of_types = f" of {show(sorted(set(types)))} workflows" if types else ""
    return f"for {show(sorted(set(kinds))) if kinds else 'all alerts'}{of_types} to {channel}"
