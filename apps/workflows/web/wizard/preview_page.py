"""The wizard's page that previews a source, and takes the options with which it is read."""

import re
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import reverse

from apps.core.errors import Invalid, Refused
from apps.engine.definition.children import MAX_CHILDREN
from apps.engine.definition.files import SEPARATOR
from apps.engine.definition.pagination import WAYS
from apps.engine.definition.parent import REFERENCE, name_parent_column
from apps.execution.worker.rpc import Unanswered
from apps.workflows.web.wizard import drafts, web_sources
from apps.workflows.web.wizard.options import FileOptionsForm, WebOptionsForm
from apps.workflows.web.wizard.stage import Stage, go_to_stage

SUGGESTED = (*WAYS, "cursor_parameter", "first_page")


class Preview(Stage):
    name = "preview"
    refused_form: FileOptionsForm | WebOptionsForm | None = None

    @property
    def names(self) -> list[str]:
        """The chosen sources, then the parents that are asked only for the sake of one of them."""
        draft = self.draft
        parents = (
            one for name in draft.chosen if draft.is_web for one in web_sources.list_ancestors(draft, name)
        )
        return list(dict.fromkeys([*draft.chosen, *parents]))

    @property
    def shown(self) -> str:
        asked = self.request.GET.get("of", "")
        return asked if asked in self.names else self.draft.chosen[0]

    @property
    def options_form(self) -> type[FileOptionsForm | WebOptionsForm]:
        return WebOptionsForm if self.draft.is_web else FileOptionsForm

    @property
    def can_leave_out(self) -> bool:
        return self.shown in self.draft.chosen and len(self.draft.chosen) > 1

    def preview(self, name: str) -> dict[str, Any]:
        return self.draft.preview(name, member=self.member, connection=self.source)

    def get_context(self) -> dict[str, Any]:
        context: dict[str, Any] = {
            "shown": self.shown,
            "names": self.names,
            "can_leave_out": self.can_leave_out,
        }
        try:
            found = context["found"] = self.preview(self.shown)
        except Refused as refusal:
            found = {"problem": None, "columns": [], "rows": [], "keys": [], "objects": [], "arrays": []}
            context |= {"refusal": str(refusal), "is_unanswered": isinstance(refusal, Unanswered)}
        context["sample"] = self._make_sample(found, "") | {"key": next(iter(found["keys"]), ())}
        if self.draft.source_key == "path":
            context |= self._group_fields(found)
            context |= self._list_nesting(found) if self.shown in self.draft.chosen else {}
        return context

    def _make_sample(self, found: dict[str, Any], start: str) -> dict[str, Any]:
        """Return the columns, and each row as pairs of a value and its column.

        The arrays whose names begin with `start` are left out if they get tables of their own.
        """
        arrays = (one for one in self.draft.children.get(self.shown, ()) if one.startswith(start))
        moved, columns = {one.removeprefix(start).replace(".", SEPARATOR) for one in arrays}, found["columns"]
        pairs = (zip(row, columns, strict=True) for row in found["rows"])
        return {
            "columns": [column for column in columns if column["name"] not in moved],
            "rows": [
                [(value, column) for value, column in row if column["name"] not in moved] for row in pairs
            ],
        }

    def _group_fields(self, found: dict[str, Any]) -> dict[str, Any]:
        """Put the fields that are set, or that could fix the problem, in sight."""
        draft, options = self.draft, self.draft.options.get(self.shown, {})
        parent = web_sources.find_parent(draft, self.shown) if draft.is_web else {}
        form = self.refused_form or self.options_form.from_options(
            options | ({"parent": parent} if parent else {})
        )
        wanted = found["problem"]["options"] if found["problem"] else []
        asked = [*wanted, *options, *options.get("http", ()), *(form.errors if form.is_bound else ())]
        groups: dict[str, Any] = {}
        if isinstance(form, WebOptionsForm):
            asked += [*form.REQUEST, *(form.PARENT if parent else ())]
            key = next((one["name"] for one in found["columns"] if one["name"].lower() == "id"), "id")
            groups = {
                "check": draft.checks.get(self.shown),
                "per_record": f"{REFERENCE.sub(_inherit, self.shown)}/{{{key}}}/",
            }
        groups["asked"] = [one for one in form if one.name in asked]
        groups["others"] = [one for one in form if one.name not in asked]
        return groups

    def _list_nesting(self, found: dict[str, Any]) -> dict[str, Any]:
        """Return the objects and arrays to tick. One that is ticked stays, even if the preview failed."""

        def mark(listed: list[dict[str, Any]], ticked: list[str]) -> list[dict[str, Any]]:
            by_name = {one["name"]: one for one in listed}
            for name in ticked:
                by_name.setdefault(name, {"name": name, "columns": [], "rows": [], "keys": []})
            return [one | {"is_ticked": name in ticked} for name, one in by_name.items()]

        arrays = mark(found["arrays"], self.draft.children.get(self.shown, []))
        return {
            "objects": mark(found["objects"], self.draft.options.get(self.shown, {}).get("flatten", [])),
            "arrays": [
                one
                | {
                    "sample": self._make_sample(one, f"{one['name']}.*."),
                    "names": [column["name"] for column in one["columns"]],
                }
                for one in arrays
            ],
        }

    def post(self, request: HttpRequest) -> HttpResponse:
        draft, shown = self.draft, self.shown
        if request.GET.get("of", shown) != shown:  # It has been unticked or left out since.
            return go_to_stage("preview")
        if draft.source_key == "path" and self.pressed != "leave_out":
            self._read_options(shown)
        if self.pressed == "back":
            return go_to_stage("choose")
        if self.pressed == "per_record" and draft.is_web:
            return self.redirect_to_preview(self._add_request(shown))
        if self.pressed == "skip":
            draft.outlines[shown] = {"columns": [], "keys": [], "refers_to": []}
        elif self.pressed == "leave_out" and self.can_leave_out:
            draft.leave_out(shown, "")
        elif self.pressed != "next":
            return self.redirect_to_preview(request.POST.get("show", shown))
        unreadable = {}
        for name in [one for one in draft.chosen if one not in draft.outlines]:
            try:
                problem = self.preview(name)["problem"]
            except Refused:
                return self.redirect_to_preview(name)
            if problem and not draft.is_unreadable(problem):
                return self.redirect_to_preview(name)
            if problem:
                unreadable[name] = problem["message"]
        if len(unreadable) == len(draft.chosen):
            return self.redirect_to_preview(draft.chosen[0])
        for name, message in unreadable.items():
            draft.leave_out(name, message)
        return go_to_stage("load")

    def _read_options(self, shown: str) -> None:
        draft, posted = self.draft, self.request.POST
        form = self.options_form(posted)
        if not form.is_valid():
            self.refused_form = form
            raise Invalid(" ".join(f"{form[name].label}: {why[0]}" for name, why in form.errors.items()))
        options = form.read_options()
        if self.pressed == "suggest":
            http = {key: value for key, value in options.pop("http", {}).items() if key not in SUGGESTED}
            options = {
                key: value for key, value in (options | {"records": "", "http": http}).items() if value
            }
            draft.checks.pop(shown, None)
        if objects := self._read_ticks("flatten"):
            # An object cannot be opened without the one around it.
            keys = [name.split(".") for name in objects]
            options["flatten"] = sorted({".".join(one[: end + 1]) for one in keys for end in range(len(one))})
        draft.children[shown] = self._read_ticks("children")[:MAX_CHILDREN]
        if options != draft.options.get(shown, {}):
            draft.options[shown] = options
            for name in list(draft.outlines):
                if name == shown or (draft.is_web and shown in web_sources.list_ancestors(draft, name)):
                    del draft.outlines[name]

    def _read_ticks(self, field: str) -> list[str]:
        return list(
            dict.fromkeys(name for name in self.request.POST.getlist(field) if name and "\0" not in name)
        )

    def _add_request(self, parent: str) -> str:
        draft, path = (
            self.draft,
            self.request.POST.get("per_record", "").replace("\0", "").strip().rstrip("/"),
        )
        if not REFERENCE.search(path) or path == parent:
            raise Invalid(f"Name a key of the records in braces, as in {parent}/{{id}}/items.")
        if path not in draft.chosen:
            if len(draft.chosen) >= drafts.MAX_SOURCES:
                raise Invalid(f"A workflow of the wizard has at most {drafts.MAX_SOURCES} sources.")
            draft.chosen.append(path)
            draft.options[path] = {"parent": {"path": parent}}
        return path

    def redirect_to_preview(self, name: str) -> HttpResponse:
        return redirect(reverse("tenant:wizard_preview", query={"of": name}))


def _inherit(reference: re.Match[str]) -> str:
    """Return the reference by which a grandchild's path gets the same value."""
    return f"{{{name_parent_column(reference[1])}}}"
