from hashlib import sha256
from typing import Any

from django import forms
from pydantic import ValidationError

from apps.connections import services, uploads
from apps.connections.endpoints import is_site_database
from apps.connections.models import Connection
from apps.engine.definition.base import NAME_PATTERN
from apps.engine.definition.schedule import ScheduleSpec
from apps.engine.endpoints import EXAMPLES, Endpoint
from apps.permissions.actions import Action
from apps.permissions.models import Member, WorkflowType
from apps.wizard import drafts, kinds
from apps.workflows.models import Workflow

SITE_DATABASE = "+"  # No connection can have this name.
WORKED_OUT = ("", "Work it out")
SCHEDULES = {
    "": ("Only when I start it", {}),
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
    file = forms.FileField(
        help_text=f"CSV, Excel, JSON or Parquet, up to {uploads.MAX_MEGABYTES} MB.",
    )
    replace = forms.BooleanField(required=False, label="Replace an upload of the same name")


class AddressForm(forms.Form):
    name = make_name_field("What workflows call it, such as shop.")
    scheme = forms.ChoiceField(label="Kind", choices=kinds.list_schemes)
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
        help_text="It is stored encrypted, and never shown again.",
    )
    path = forms.CharField(
        required=False, max_length=1024, help_text="In a folder that a site admin has allowed."
    )
    url = forms.CharField(
        label="Or paste a URL",
        required=False,
        max_length=2000,
        widget=forms.TextInput({"autocomplete": "off"}),
        help_text=f"Such as {EXAMPLES['postgresql']}. It takes the place of the address above.",
    )

    def clean(self) -> None:
        values = self.cleaned_data
        if self.errors or values["url"]:
            return
        on_disk = kinds.takes_path(values["scheme"])
        parts = ("path",) if on_disk else ("host", "port", "database", "username")
        if not values[parts[0]]:
            self.add_error(parts[0], "Fill this in, or paste a URL.")
        else:
            values["url"] = Endpoint(
                "", values["scheme"], **{part: values[part] for part in parts}
            ).display_url


def choose(label: str, choices: dict[str, str]) -> forms.Field:
    return forms.ChoiceField(label=label, required=False, choices=[WORKED_OUT, *choices.items()])


def count(label: str, help_text: str = "") -> forms.Field:
    return forms.IntegerField(label=label, required=False, min_value=0, help_text=help_text)


class FileOptionsForm(forms.Form):
    """Its fields have the names of the options. An empty one is left to be worked out."""

    format = choose("Format", {name: name for name in ("csv", "tsv", "jsonl", "json", "parquet", "xlsx")})
    encoding = forms.CharField(required=False, max_length=40, help_text="Such as cp1252 or utf-16.")
    separator = choose("Separator", {",": "Comma", ";": "Semicolon", "tab": "Tab", "|": "Bar", " ": "Space"})
    quoting = forms.TypedChoiceField(
        label="Double quotes",
        required=False,
        choices=[("", "Enclose fields"), ("False", "Are ordinary text")],
        coerce=lambda text: False,
    )
    decimal_mark = choose("Decimal mark", {".": "Point: 1,234.5", ",": "Comma: 1.234,5"})
    date_order = choose(
        "Date order", {"dmy": "Day, month, year", "mdy": "Month, day, year", "ymd": "Year first"}
    )
    first_year = count("First year", "The earliest that two digits can mean.")
    header_line = count("Header line", "0 if there is none.")
    header_rows = count("Header rows")
    skip_rows = count("Skip rows", "Below the header.")
    footer_rows = count("Footer rows", "To leave out at the end.")
    sheet = forms.CharField(required=False, max_length=200)
    records = forms.CharField(required=False, max_length=200, help_text="The key of a JSON file's array.")
    column_names = forms.CharField(required=False, help_text="With commas between them.")
    null_values = forms.CharField(label="NULL values", required=False, help_text="With commas between them.")

    LISTS = ("column_names", "null_values")

    @classmethod
    def show(cls, options: dict[str, Any]) -> "FileOptionsForm":
        return cls(initial=options | {name: ", ".join(options.get(name, ())) for name in cls.LISTS})

    def read_options(self) -> dict[str, Any]:
        given = {name: value for name, value in self.cleaned_data.items() if value not in ("", None)}
        return given | {n: [part.strip() for part in given[n].split(",")] for n in self.LISTS if n in given}


class TableForm(forms.Form):
    """How one table or file is loaded."""

    target = forms.CharField(max_length=300)
    mode = forms.ChoiceField(
        choices=[("merge", "Merge by key"), ("append", "Append"), ("replace", "Replace")]
    )
    key = forms.MultipleChoiceField(required=False, widget=forms.CheckboxSelectMultiple)
    cursor = forms.ChoiceField(required=False)

    def __init__(self, draft: drafts.Draft, source: str, target: str) -> None:
        self.source, outline = source, draft.outlines[source]
        prefix = sha256(f"{draft.connection}/{source}".encode()).hexdigest()[:10]
        suggested = {"target": target, **drafts.suggest_load(outline)}
        typed = draft.typed if f"{prefix}-mode" in draft.typed else {}
        data = {f"{prefix}-{name}": value for name, value in suggested.items()}
        super().__init__(typed or data, prefix=prefix)
        columns = outline["columns"]
        cursors = [(one["name"], one["name"]) for one in columns if one["kind"] in drafts.CURSOR_KINDS]
        files = [(drafts.NEW_FILES, "Only when the file has changed")] * (draft.source_key == "path")
        self.fields["key"].choices = [(one["name"], one["name"]) for one in columns]  # type: ignore[attr-defined]
        self.fields["cursor"].choices = [("", "None: read every row"), *files, *cursors]  # type: ignore[attr-defined]
        for name in ("target", "mode", "cursor"):
            self.fields[name].widget.attrs["aria-label"] = f"{name.capitalize()} for {source}"

    def clean(self) -> None:
        values = self.cleaned_data
        if values.get("mode") == "merge" and values.get("key") == []:
            self.add_error("key", "A merge needs the columns that identify a row.")
        if values.get("mode") == "replace" and values.get("cursor"):
            self.add_error("cursor", "A replace reads every row. Choose no cursor, or another mode.")


class LoadForm(forms.Form):
    connection = forms.ChoiceField(
        label="Load into", error_messages={"required": "Choose or add a connection."}
    )
    name = make_name_field()
    type = forms.ChoiceField(help_text="Permissions attach to it.")
    schedule = forms.ChoiceField(required=False, choices=[(key, one[0]) for key, one in SCHEDULES.items()])
    rule = forms.CharField(label="Interval or cron", required=False, help_text="Such as 6h, or 30 2 * * 1-5.")
    max_error_percent = forms.FloatField(
        label="Error threshold (%)",
        min_value=0,
        max_value=100,
        help_text="With 0, one bad row fails its table.",
    )
    diagnostics = forms.BooleanField(required=False, label="Diagnostics: keep the values of rejected rows")

    def __init__(self, member: Member, draft: drafts.Draft) -> None:
        usable = Connection.objects.restrict(member, Action.EDIT)
        self.targets = {one.name: one for one in usable if kinds.find_abilities(one.scheme).is_writable}
        choices = [(name, name) for name in self.targets]
        if services.may_keep_databases() and not any(map(is_site_database, usable)):
            choices.append((SITE_DATABASE, "A new SQLite database, kept by this site"))
        others = self.other_targets = [name for name, _ in choices if name != draft.connection]
        names = WorkflowType.objects.values_list("name", flat=True)
        types = sorted((n for n in names if member.may(Action.EDIT, n)), key=lambda n: (n != "lake", n))
        self.taken = set(Workflow.objects.filter(tenant=member.tenant).values_list("name", flat=True))
        subject = (
            drafts.suggest_target(draft, draft.chosen[0]) if len(draft.chosen) == 1 else draft.connection
        )
        suggested = {
            # Among several databases, a guess could write to one that is only meant to be read.
            "connection": others[0] if len(others) == 1 else "",
            "name": drafts.make_unique(drafts.make_name(subject), set(self.taken)),
            "type": types[0],
            "max_error_percent": 0,
            "diagnostics": True,
        }
        super().__init__(suggested | draft.typed)
        self.fields["name"].label = "Workflow name"
        self.fields["connection"].choices = [("", "Choose a connection"), *choices]  # type: ignore[attr-defined]
        self.fields["type"].choices = [(name, name) for name in types]  # type: ignore[attr-defined]
        used: set[str] = set()
        self.tables = [
            TableForm(draft, name, drafts.make_unique(drafts.suggest_target(draft, name), used))
            for name in draft.order()
        ]
        self.draft = draft

    def is_valid(self) -> bool:
        return all([super().is_valid(), *(table.is_valid() for table in self.tables)])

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
        written: set[str] = set()
        is_same = values.get("connection") == self.draft.connection
        read = {one.casefold() for name in self.draft.chosen for one in (name, name.removeprefix("public."))}
        for table in filter(TableForm.is_valid, self.tables):
            to = self._describe_target(table)
            target = (to.get("table") or to["path"]).casefold()
            if target in written or (is_same and target in read):
                table.add_error("target", "This workflow already reads or writes that. Give another name.")
            elif "path" in to and to["mode"] == "merge":
                table.add_error("mode", "Rows cannot be merged into a file. Append or replace.")
            written.add(target)

    def read_loads(self) -> dict[str, dict[str, Any]]:
        return {
            table.source: {"to": self._describe_target(table), "cursor": table.cleaned_data["cursor"]}
            for table in self.tables
        }

    def _describe_target(self, table: TableForm) -> dict[str, Any]:
        values, name = table.cleaned_data, self.cleaned_data.get("connection", "")
        target, key = values["target"], "table"
        if name in self.targets and kinds.find_abilities(self.targets[name].scheme).source_key == "path":
            target, key = target if "." in target else f"{target}.csv", "path"
        to = {"connection": name, key: target, "mode": values["mode"]}
        return to | ({"key": values["key"]} if values["mode"] == "merge" else {})
