"""The answers that the wizard needs for every workflow, however it loads."""

from typing import Any

from django import forms
from pydantic import ValidationError

from apps.connections import services
from apps.connections.endpoints import is_site_database
from apps.connections.models import Connection
from apps.engine.catalogue import get_kind
from apps.engine.definition.base import NAME_PATTERN
from apps.engine.definition.schedule import ScheduleSpec
from apps.permissions.actions import Action
from apps.permissions.models import Member, WorkflowType
from apps.workflows.models import Workflow
from apps.workflows.web.wizard import drafts

SITE_DATABASE = "+"  # No connection can have this name.
STREAM_SCHEDULE = "5s"  # It suits only a step that follows a log.
SCHEDULES = {
    "": ("Only when I start it", {}),
    STREAM_SCHEDULE: ("Every 5 seconds", {"every": "5s"}),
    "15m": ("Every 15 minutes", {"every": "15m"}),
    "1h": ("Every hour", {"every": "1h"}),
    "nightly": ("Every night at 02:00", {"cron": "0 2 * * *"}),
    "other": ("Another interval, or cron", {}),
}


def make_name_field(help_text: str = "") -> forms.Field:
    errors = {"invalid": "Use letters, digits, _, - and dots."}
    return forms.RegexField(
        NAME_PATTERN, max_length=100, strip=True, error_messages=errors, help_text=help_text
    )


class WorkflowForm(forms.Form):
    """The answers that every workflow needs: its target connection, name, type and schedule."""

    connection = forms.ChoiceField(
        label="Load into", error_messages={"required": "Choose or add a connection."}
    )
    name = make_name_field()
    type = forms.ChoiceField(help_text="Permissions attach to it.")
    schedule = forms.ChoiceField(
        required=False, choices=[(key, one[0]) for key, one in SCHEDULES.items() if key != STREAM_SCHEDULE]
    )
    rule = forms.CharField(label="Interval or cron", required=False, help_text="Such as 6h, or 30 2 * * 1-5.")

    def __init__(self, member: Member, draft: drafts.Draft, *, suggested: dict[str, Any]) -> None:
        """`suggested` has the defaults of a subclass's fields."""
        self.member, self.draft = member, draft
        self.usable = {one.name: one for one in Connection.objects.restrict(member, Action.EDIT)}
        source = self.usable.get(draft.connection)
        self.source_agent = source.agent if source else ""
        self.targets = {name: one for name, one in self.usable.items() if not self.explain_unusable(one)}
        choices = [(name, name) for name in self.targets]
        may_keep = services.may_keep_databases() and not self.source_agent
        if may_keep and not any(map(is_site_database, self.usable.values())):
            choices.append((SITE_DATABASE, "A new SQLite database, kept by this site"))
        others = self.other_targets = [name for name, _ in choices if name != draft.connection]
        names = WorkflowType.objects.values_list("name", flat=True)
        types = sorted((n for n in names if member.may(Action.EDIT, n)), key=lambda n: (n != "lake", n))
        self.taken = set(Workflow.objects.filter(tenant=member.tenant).values_list("name", flat=True))
        common = {
            # Among several databases, a guess could write to one that is only meant to be read.
            "connection": others[0] if len(others) == 1 else "",
            "name": drafts.make_unique(draft.suggest_name(), set(self.taken)),
            "type": types[0],
        }
        super().__init__(common | suggested | draft.typed)
        self.fields["name"].label = "Workflow name"
        self.fields["connection"].choices = [("", "Choose a connection"), *choices]  # type: ignore[attr-defined]
        self.fields["type"].choices = [(name, name) for name in types]  # type: ignore[attr-defined]

    def explain_unusable(self, connection: Connection) -> str:
        """Return why a connection cannot be the target, or "" if it can."""
        kind = get_kind(connection.scheme)
        return self._explain_apart(connection) if kind and kind.target else "It can only be read."

    def _explain_apart(self, target: Connection) -> str:
        """Return why no one agent can reach both the source and a target, or "" if one can."""
        source = self.usable.get(self.draft.connection)
        if source is None or source.agent == target.agent:
            return ""
        # A path without an agent is one on the portal's own workers.
        is_fixed = all(one.agent or one.path for one in (source, target))
        return "The source is on another agent." if is_fixed else ""

    @property
    def elsewhere(self) -> list[str]:
        return [name for name, one in self.usable.items() if self._explain_apart(one)]

    @property
    def unusable_by_reason(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name, connection in self.usable.items():
            if reason := self.explain_unusable(connection):
                found.setdefault(reason, []).append(name)
        return found

    def suggest_targets(self) -> dict[str, str]:
        """Put unused target names in the draft, and return the changes to those that the user has seen."""
        return {}

    def clean_name(self) -> str:
        if (name := str(self.cleaned_data["name"])) in self.taken:
            raise forms.ValidationError("There is already a workflow of this name. Choose another.")
        return name

    def clean(self) -> None:
        values = self.cleaned_data
        choice, rule = values.get("schedule", ""), values.get("rule", "")
        values["schedule"] = SCHEDULES[choice][1]
        if choice == "other":
            values["schedule"] = {"cron" if len(rule.split()) >= 5 or "*" in rule else "every": rule}
            try:
                ScheduleSpec.model_validate(values["schedule"])
            except ValidationError as error:
                self.add_error("rule", error.errors()[0]["msg"].removeprefix("Value error, "))

    def read_settings(self) -> dict[str, Any]:
        """Return the answers, with the schedule switched on if the member may run the workflow."""
        settings = dict(self.cleaned_data)
        settings["agent"] = self.source_agent or self.targets[settings["connection"]].agent
        if settings["schedule"] and self.member.may(Action.RUN, settings["type"]):
            settings["schedule"] = {**settings["schedule"], "enabled": True}
        return settings

    def review(self) -> dict[str, Any]:
        """Return the definition, and what its first run would do to the targets. The form must be valid."""
        raise NotImplementedError
