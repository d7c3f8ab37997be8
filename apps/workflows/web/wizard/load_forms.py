"""The forms that say how single tables and files are loaded."""

import posixpath
from contextlib import suppress
from hashlib import sha256
from typing import Any

from django import forms

from apps.engine.definition.replicate import TARGET_SYSTEMS
from apps.engine.free_names import choose_free, fold_target
from apps.execution.worker import rpc_previews
from apps.execution.worker.rpc import Unanswered
from apps.permissions.models import Member
from apps.workflows.web.wizard import drafts, targets
from apps.workflows.web.wizard.forms import WorkflowForm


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
        suggested = {"max_error_percent": 0, "diagnostics": True}
        super().__init__(member, draft, suggested=suggested)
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
            "unreadable": [{"name": name, "problem": why} for name, why in self.draft.unreadable.items()],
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
