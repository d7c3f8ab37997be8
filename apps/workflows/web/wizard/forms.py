import posixpath
from contextlib import suppress
from hashlib import sha256
from typing import Any

from django import forms
from pydantic import ValidationError

from apps.connections import services, uploads
from apps.connections.credentials import list_parts
from apps.connections.endpoints import is_site_database
from apps.connections.models import Connection
from apps.connections.web.forms import AGENT_HELP, SECRET_HELP, list_agent_choices, make_part_fields
from apps.engine.catalogue import Kind, find_kind, get_kind, list_kinds
from apps.engine.definition.base import NAME_PATTERN
from apps.engine.definition.replicate import TARGET_SYSTEMS
from apps.engine.definition.schedule import ScheduleSpec
from apps.engine.endpoints import Endpoint
from apps.engine.free_names import choose_free, fold_target
from apps.execution.worker import rpc_previews
from apps.execution.worker.rpc import Unanswered
from apps.permissions.actions import Action
from apps.permissions.models import Member, WorkflowType
from apps.workflows.models import Workflow
from apps.workflows.web.wizard import drafts, targets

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


class UploadForm(forms.Form):
    file = forms.FileField(help_text=f"CSV, Excel, JSON or Parquet, up to {uploads.MAX_MEGABYTES} MB.")
    replace = forms.BooleanField(required=False, label="Replace an upload of the same name")


def list_address_labels(kind: Kind) -> dict[str, str]:
    """Return the fields of AddressForm that a kind of connection uses, with their labels."""
    parts = {part.name: part.title for part in kind.parts}
    if kind.is_on_disk:
        return {"path": "Path", **parts}
    if kind.address == "tap":
        return {"database": "Tap", **parts}
    place = {"web": "Base path", "remote_folder": "Folder"}.get(kind.address, "Database")
    usual = {"host": "Host", "port": "Port", "database": place, "username": "User", "password": "Password"}
    return {**usual, **kind.labels, **parts}


class AddressForm(forms.Form):
    name = make_name_field("What workflows call it, such as shop.")
    scheme = forms.ChoiceField(label="Kind")
    agent = forms.ChoiceField(required=False, help_text=AGENT_HELP)
    host = forms.CharField(required=False, max_length=255)
    port = forms.IntegerField(
        required=False, min_value=1, max_value=65535, help_text="Empty for the usual one."
    )
    database = forms.CharField(required=False, max_length=255)
    username = forms.CharField(required=False, max_length=255, label="User")
    password = forms.CharField(
        required=False,
        strip=False,
        max_length=2000,
        # A test must not empty the field. This is what was just typed, never what is stored.
        widget=forms.PasswordInput({"autocomplete": "new-password"}, render_value=True),
        help_text=SECRET_HELP,
    )
    path = forms.CharField(
        required=False, max_length=1024, help_text="In a folder that a site admin has allowed."
    )
    url = forms.CharField(
        label="Or paste a URL",
        required=False,
        max_length=2000,
        widget=forms.TextInput({"autocomplete": "off"}),
        help_text="It takes the place of the address above, and can carry options.",
    )

    def __init__(self, member: Member, data: Any = None) -> None:
        super().__init__(data)
        kinds = (kind for kind in list_kinds() if member.is_trusted or not kind.site_admins_only)
        self.fields["scheme"].choices = [(kind.scheme, kind.title) for kind in kinds]  # type: ignore[attr-defined]
        if agents := list_agent_choices(member.tenant_id):
            self.fields["agent"].choices = agents  # type: ignore[attr-defined]
        else:
            del self.fields["agent"]
        self.fields.update(
            make_part_fields(forms.Textarea(), forms.PasswordInput(render_value=True), forms.TextInput())
        )

    def clean(self) -> None:
        values = self.cleaned_data
        if self.errors or values["url"]:
            return
        kind = find_kind(values["scheme"])
        if kind.address == "web":
            values["database"] = values["database"].lstrip("/")
        # The field of another kind may still hold what was typed before it was hidden.
        for part in list_parts():
            if part.name not in {own.name for own in kind.parts}:
                values[part.name] = ""
        parts: tuple[str, ...] = ("path",) if kind.is_on_disk else ("host", "port", "database", "username")
        if kind.address == "tap":
            parts, values["password"] = ("database",), ""
        if not values[parts[0]]:
            self.add_error(parts[0], "Fill this in, or paste a URL.")
        else:
            values["url"] = Endpoint(
                "", values["scheme"], **{part: values[part] for part in parts}
            ).display_url


class TableForm(forms.Form):
    """How one table or file is loaded."""

    target = forms.CharField(max_length=300)
    mode = forms.ChoiceField(
        choices=[("merge", "Merge by key"), ("append", "Append"), ("replace", "Replace")]
    )
    key = forms.MultipleChoiceField(required=False, widget=forms.CheckboxSelectMultiple)
    cursor = forms.ChoiceField(required=False)

    def __init__(self, draft: drafts.Draft, source: str) -> None:
        self.source, outline = source, draft.outlines[source]
        self.arrays = draft.children.get(source, [])
        self.has_parent = "parent" in draft.describe_source(source)
        self.is_nested = bool(self.arrays or draft.options.get(source, {}).get("flatten"))
        prefix = sha256(f"{draft.connection}/{source}".encode()).hexdigest()[:10]
        target = draft.suggested.get(source) or drafts.suggest_target(draft, source)
        suggested = {"target": target, **drafts.suggest_load(draft, outline)}
        typed = draft.typed if f"{prefix}-mode" in draft.typed else {}
        self.is_untouched = typed.get(f"{prefix}-target") in (None, draft.suggested.get(source))
        data = {f"{prefix}-{name}": value for name, value in suggested.items()}
        super().__init__({f"{prefix}-target": target, **typed} if typed else data, prefix=prefix)
        columns = outline["columns"]
        cursors = [(one["name"], one["name"]) for one in columns if one["kind"] in drafts.CURSOR_KINDS]
        if draft.source_key == "stream":
            cursors = [(drafts.TAP_STATE, "The tap's own bookmark")]
        is_file = draft.source_key == "path" and not draft.is_web
        files = [(drafts.NEW_FILES, "Only when the file has changed")] * is_file
        self.fields["key"].choices = [(one["name"], one["name"]) for one in columns]  # type: ignore[attr-defined]
        self.fields["cursor"].choices = [("", "None: read every row"), *files, *cursors]  # type: ignore[attr-defined]
        for name in ("target", "mode", "cursor"):
            self.fields[name].widget.attrs["aria-label"] = f"{name.capitalize()} for {source}"

    def clean(self) -> None:
        values = self.cleaned_data
        if values.get("mode") == "merge" and values.get("key") == []:
            self.add_error("key", "A merge needs the columns that identify a row.")
        elif self.arrays and values.get("key") == []:
            self.add_error("key", "Child rows need the columns that identify their parent.")
        if values.get("mode") == "append" and self.arrays:
            self.add_error("mode", "Child rows are found by their parent's key. Merge or replace.")
        elif values.get("mode") == "append" and self.has_parent and values.get("cursor"):
            self.add_error("mode", "A new parent may have old records, so a cursor needs a merge here.")
        if values.get("mode") == "replace" and values.get("cursor"):
            self.add_error("cursor", "A replace reads every row. Choose no cursor, or another mode.")
        if values.get("mode") == "append" and values.get("cursor") == drafts.TAP_STATE:
            self.add_error("cursor", "A tap may send rows again, which an append would double. Merge them.")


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

    def __init__(
        self, member: Member, draft: drafts.Draft, *, subject: str, suggested: dict[str, Any]
    ) -> None:
        """The workflow is named after `subject`. `suggested` has the defaults of a subclass's fields."""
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
            "name": drafts.make_unique(drafts.make_name(subject), set(self.taken)),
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


class LoadForm(WorkflowForm):
    """How the chosen tables or files are loaded, each by a copy step."""

    max_error_percent = forms.FloatField(
        label="Error threshold (%)",
        min_value=0,
        max_value=100,
        help_text="With 0, one bad row fails its table.",
    )
    diagnostics = forms.BooleanField(required=False, label="Diagnostics: keep the values of rejected rows")

    def __init__(self, member: Member, draft: drafts.Draft) -> None:
        subject = (
            drafts.suggest_target(draft, draft.chosen[0]) if len(draft.chosen) == 1 else draft.connection
        )
        suggested = {"max_error_percent": 0, "diagnostics": True}
        super().__init__(member, draft, subject=subject, suggested=suggested)
        self.tables = [TableForm(draft, name) for name in draft.order()]

    def suggest_targets(self) -> dict[str, str]:
        """Put unused names in the draft, for the targets that the user has not edited.

        Return the changes to names that the user has seen. Only a form made afterwards has the new names.
        """
        draft, into = self.draft, self.targets.get(self["connection"].value())
        ending = ".csv" if self._writes_files(self["connection"].value()) else ""
        untouched = [one for one in self.tables if one.is_untouched]
        given = [str(one["target"].value()) for one in self.tables if not one.is_untouched]
        read = draft.chosen if into and into.name == draft.connection else []
        avoid = {fold_target(name + end) for name in (*given, *read) for end in ("", ending)}
        avoid.update(targets.find_writers(self.member, into) if into else ())
        wanted = [drafts.suggest_target(draft, one.source) for one in untouched]
        free = choose_free(wanted, avoid, ending)
        if into and wanted:
            with suppress(Unanswered):  # The Review page checks again, and asks about any name that is taken.
                free = targets.find_free(self.member, into, wanted, avoid, ending, self.source_agent)
        changes = {}
        for table, name in zip(untouched, free, strict=True):
            draft.suggested[table.source] = name
            if (seen := draft.typed.pop(table.add_prefix("target"), name)) != name:
                changes[seen] = name
        return changes

    def is_valid(self) -> bool:
        return all([super().is_valid(), *(table.is_valid() for table in self.tables)])

    def clean(self) -> None:
        super().clean()
        values = self.cleaned_data
        written: set[str] = set()
        into = self.targets.get(values.get("connection", ""))
        is_same = values.get("connection") == self.draft.connection
        read = set(map(fold_target, self.draft.chosen))
        for table in filter(TableForm.is_valid, self.tables):
            to = self._describe_target(table)
            target = fold_target(to.get("table") or to["path"])
            if target in written or (is_same and target in read):
                table.add_error("target", "This workflow already reads or writes that. Give another name.")
            elif "path" in to and to["mode"] == "merge":
                table.add_error("mode", "Rows cannot be merged into a file. Append or replace.")
            elif into and table.arrays and into.scheme not in TARGET_SYSTEMS:
                table.add_error("target", "Child tables need PostgreSQL, MySQL, SQLite or DuckDB.")
            elif into and to["mode"] not in (modes := into.address.kind.modes):
                table.add_error("mode", f"{into} cannot {to['mode']}. Choose {' or '.join(modes)}.")
            written.add(target)

    def review(self) -> dict[str, Any]:
        settings, loads = self.read_settings(), self._read_loads()
        named = {load["to"].get("table") or load["to"]["path"]: load for load in loads.values()}
        named |= {child["table"]: load for load in loads.values() for child in load["children"]}
        connection = self.targets[settings["connection"]]
        existing = rpc_previews.find_existing(
            member=self.member, connection=connection, names=list(named), agent=self.source_agent
        )
        writers = targets.find_writers(self.member, connection)
        modes = {name: load["to"]["mode"] for name, load in named.items()}
        taken = [
            {"target": name, "mode": mode, "writers": writers.get(fold_target(name), [])}
            for name, mode in modes.items()
            if name in existing or fold_target(name) in writers
        ]
        appended = [name for name in named if modes[name] == "append"]
        return {
            "definition": drafts.write_definition(self.draft, settings, loads),
            "new": [name for name in named if name not in existing],
            "existing": existing,
            "taken": taken,
            "replaced": [name for name in existing if modes[name] == "replace"],
            "repeated": [name for name in appended if not named[name]["cursor"]],
        }

    def _read_loads(self) -> dict[str, dict[str, Any]]:
        taken = {fold_target(table.cleaned_data["target"]) for table in self.tables}
        return {
            table.source: {
                "to": self._describe_target(table),
                "children": drafts.list_children(
                    self.draft, table.source, table.cleaned_data["target"], taken
                ),
                "cursor": table.cleaned_data["cursor"],
            }
            for table in self.tables
        }

    def _writes_files(self, connection: str) -> bool:
        into = self.targets.get(connection)
        return into is not None and into.address.kind.target == "path"

    def _describe_target(self, table: TableForm) -> dict[str, Any]:
        values, name = table.cleaned_data, self.cleaned_data.get("connection", "")
        target, key = values["target"], "table"
        if self._writes_files(name):
            target, key = posixpath.normpath(target if "." in target else f"{target}.csv"), "path"
        to = {"connection": name, key: target, "mode": values["mode"]}
        if values["mode"] == "merge" or table.arrays:
            to["key"] = values["key"]
        # The first records need not have all the nested keys that later ones have.
        return to | ({"new_columns": "add"} if table.is_nested and key == "table" else {})
