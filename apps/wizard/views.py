"""The wizard's pages. Every button posts, so that what was typed is kept whichever way the user goes."""

import json
from dataclasses import asdict
from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse
from django.views import View

from apps.connections import services, uploads
from apps.connections.forms import read_parts
from apps.connections.models import Connection, Upload
from apps.execution.errands import Unanswered
from apps.execution.starting import start_run
from apps.permissions.actions import Action
from apps.tenants.errors import Invalid, Refused
from apps.ui.dialogs import Dialog
from apps.ui.requests import TenantRequest
from apps.ui.views import render_page
from apps.wizard import browsing, drafts, forms, kinds
from apps.wizard.options import FileOptionsForm, WebOptionsForm

STAGES = {"source": "Source", "choose": "Choose", "preview": "Preview", "load": "Load", "review": "Review"}


def go(stage: str, query: str = "") -> HttpResponse:
    return redirect(reverse(f"tenant:wizard_{stage}") + query)


class Stage(View):
    request: TenantRequest
    name: str
    place = ""  # the stage that it counts as, if that is another

    def dispatch(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
        self.member = self.request.member
        for action in (Action.EDIT, Action.VIEW_OBJECTS):
            self.member.require_any(action)
        key = f"wizard:{self.member.tenant_id}"
        self.draft = drafts.Draft(**request.session.get(key, {}))
        self.usable = Connection.objects.restrict(self.member, Action.EDIT)
        if missing := self._find_missing():
            return go(missing)
        try:
            response = super().dispatch(request, *args, **kwargs)
        except Refused as refusal:
            response = self.show(refusal=str(refusal))
        request.session[key] = asdict(self.draft)
        return response

    def _find_missing(self) -> str | None:
        """An earlier stage that has yet to be answered."""
        draft = self.draft
        answered = {
            "source": self.usable.filter(name=draft.connection).exists(),
            "choose": bool(draft.chosen),
            "preview": all(name in draft.outlines for name in draft.chosen),
        }
        earlier = list(STAGES)[: list(STAGES).index(self.name) if self.name in STAGES else 0]
        return next((stage for stage in earlier if not answered.get(stage, True)), None)

    @property
    def source(self) -> Connection:
        return self.usable.get(name=self.draft.connection)

    @property
    def pressed(self) -> str:
        return self.request.POST.get("go", "")

    def get(self, request: HttpRequest) -> HttpResponse:
        return self.show()

    def get_context(self) -> dict[str, Any]:
        return {}

    def show(self, **extra: Any) -> HttpResponse:
        context = {"draft": self.draft, "stages": STAGES, "stage": self.place or self.name}
        try:
            context |= self.get_context()
        except Refused as refusal:
            context["refusal"] = str(refusal)
        context["title"] = f"New workflow: {STAGES[self.place or self.name]}"
        return render_page(self.request, f"wizard/{self.name}.html", context | extra)


class Source(Stage):
    name = "source"

    def get_context(self) -> dict[str, Any]:
        readable = [one for one in self.usable if kinds.find_abilities(one.scheme).source_key]
        return {"connections": readable, "form": forms.UploadForm()}

    def post(self, request: HttpRequest) -> HttpResponse:
        if self.pressed == "upload":
            form = forms.UploadForm(request.POST, request.FILES)
            if not form.is_valid():
                return self.show(form=form)
            upload = uploads.save_upload(member=self.member, **form.cleaned_data)
            self.draft.read_from(upload.connection.name, "path")
            self.draft.chosen, self.draft.outlines = [upload.name], {}
            return go("preview")
        connection = next((one for one in self.usable if one.name == request.POST.get("connection")), None)
        if not connection or not (key := kinds.find_abilities(connection.scheme).source_key):
            raise Invalid("Choose a connection, add one, or upload a file.")
        self.draft.read_from(connection.name, key, is_web=connection.address.is_web)
        return go("choose")


class AddConnection(Stage):
    name = "connection"

    @property
    def place(self) -> str:  # type: ignore[override]
        return "load" if self.request.GET.get("for") == "load" else "source"

    def get_context(self) -> dict[str, Any]:
        form = forms.AddressForm(self.member, self.request.POST or None)
        return {"form": form, "kinds": json.dumps(kinds.describe_fields())}

    def post(self, request: HttpRequest) -> HttpResponse:
        form = forms.AddressForm(self.member, request.POST)
        if not form.is_valid():
            return self.show()
        values = {name: form.cleaned_data[name] for name in ("name", "url", "password")}
        values["parts"] = read_parts(form.cleaned_data)
        if self.pressed != "anyway":
            try:
                answer = browsing.try_address(member=self.member, **values)
            except Unanswered as failure:
                return self.show(refusal=str(failure), is_unanswered=True)
            if self.pressed == "test":
                return self.show(answer=answer)
        connection = services.add_connection(member=self.member, **values)
        if self.place == "load":
            self.draft.typed["connection"] = connection.name
            return go("load")
        abilities = kinds.find_abilities(connection.scheme)
        self.draft.read_from(connection.name, abilities.source_key or "table", is_web=abilities.is_web)
        return go("choose")


class Choose(Stage):
    name = "choose"

    def get_context(self) -> dict[str, Any]:
        if self.draft.is_web:
            return {}  # A web service does not say what it offers.
        search = self.request.POST.get("search", "").replace("\0", "").strip()[:200]
        found = browsing.list_sources(member=self.member, connection=self.source, search=search)
        hidden = [name for name in self.draft.chosen if name not in found["names"]]
        return {"search": search, "found": found, "names": hidden + found["names"]}

    def post(self, request: HttpRequest) -> HttpResponse:
        if self.draft.is_web:
            paths = (line.strip() for line in request.POST.get("paths", "").replace("\0", "").splitlines())
            self.draft.chosen, self.draft.outlines = list(dict.fromkeys(filter(None, paths))), {}
        elif "search" in request.POST:  # Otherwise the list could not be shown, and nothing was unticked.
            names = (name for name in request.POST.getlist("chosen") if name and "\0" not in name)
            self.draft.chosen, self.draft.outlines = list(dict.fromkeys(names)), {}
        if self.pressed == "back":
            return go("source")
        if self.pressed == "search":
            return self.show()
        if not 0 < len(self.draft.chosen) <= drafts.MAX_SOURCES:
            self.draft.chosen = self.draft.chosen[: drafts.MAX_SOURCES]
            verb = "Name" if self.draft.is_web else "Tick"
            raise Invalid(f"{verb} at least one, and at most {drafts.MAX_SOURCES}.")
        return go("preview")


class Preview(Stage):
    name = "preview"

    @property
    def shown(self) -> str:
        asked = self.request.GET.get("of", "")
        return asked if asked in self.draft.chosen else self.draft.chosen[0]

    @property
    def options_form(self) -> type[FileOptionsForm | WebOptionsForm]:
        return WebOptionsForm if self.draft.is_web else FileOptionsForm

    def look(self, name: str) -> dict[str, Any]:
        self.draft.outlines.pop(name, None)
        source = self.draft.describe_source(name)
        found = browsing.preview(member=self.member, connection=self.source, source=source)
        if not found["problem"]:
            self.draft.outlines[name] = {key: found[key] for key in ("columns", "keys", "refers_to")}
        return found

    def get_context(self) -> dict[str, Any]:
        context: dict[str, Any] = {"shown": self.shown}
        try:
            found = context["found"] = self.look(self.shown)
            context["rows"] = [zip(row, found["columns"], strict=True) for row in found["rows"]]
        except Refused as refusal:
            found = {"problem": None}
            context |= {"refusal": str(refusal), "is_unanswered": isinstance(refusal, Unanswered)}
        if self.draft.source_key == "path":
            options = self.draft.options.get(self.shown, {})
            form = self.options_form.show(options)
            asked = found["problem"]["options"] if found["problem"] else []
            asked = [*asked, *options, *options.get("http", ())]
            context["asked"] = [one for one in form if one.name in asked]
            context["others"] = [one for one in form if one.name not in asked]
        return context

    def post(self, request: HttpRequest) -> HttpResponse:
        draft = self.draft
        if draft.source_key == "path":
            form = self.options_form(request.POST)
            if not form.is_valid():
                raise Invalid(" ".join(f"{form[name].label}: {why[0]}" for name, why in form.errors.items()))
            if (options := form.read_options()) != draft.options.get(self.shown, {}):
                draft.options[self.shown] = options
                draft.outlines.pop(self.shown, None)
        if self.pressed == "back":
            return go("choose")
        if self.pressed == "skip":
            draft.outlines[self.shown] = {"columns": [], "keys": [], "refers_to": []}
        elif self.pressed != "next":
            return self.turn_to(request.POST.get("show", self.shown))
        for name in draft.chosen:
            try:
                if name not in draft.outlines and self.look(name)["problem"]:
                    return self.turn_to(name)
            except Refused:
                return self.turn_to(name)
        return go("load")

    def turn_to(self, name: str) -> HttpResponse:
        return redirect(reverse("tenant:wizard_preview", query={"of": name}))


class Load(Stage):
    name = "load"

    def get_context(self) -> dict[str, Any]:
        form = forms.LoadForm(self.member, self.draft)
        is_checked = self.request.method == "POST" or "check" in self.request.GET
        return {"form": form, "has_errors": not form.is_valid() and is_checked}

    def post(self, request: HttpRequest) -> HttpResponse:
        posted = request.POST
        self.draft.typed = {
            key: posted.getlist(key) if key.endswith("-key") else posted[key] for key in posted
        }
        self.draft.typed["diagnostics"] = "diagnostics" in posted
        self.draft.typed.pop("csrfmiddlewaretoken", None)
        if self.pressed == "back":
            return go("preview")
        if self.pressed == "connection":
            return go("connection", "?for=load")
        form = forms.LoadForm(self.member, self.draft)
        if not form.is_valid():
            return self.show()
        if form.cleaned_data["connection"] == forms.SITE_DATABASE:
            self.draft.typed["connection"] = services.add_site_database(member=self.member).name
        return go("review")


class Review(Stage):
    name = "review"

    def get(self, request: HttpRequest) -> HttpResponse:
        return self.show() if self._read_form() else go("load", "?check")

    def _read_form(self) -> forms.LoadForm | None:
        form = forms.LoadForm(self.member, self.draft)
        return form if form.is_valid() and form.cleaned_data["connection"] in form.targets else None

    def get_context(self) -> dict[str, Any]:
        if not (form := self._read_form()):
            return {}
        settings, loads = form.cleaned_data, form.read_loads()
        targets = {load["to"].get("table") or load["to"]["path"]: load for load in loads.values()}
        connection = form.targets[settings["connection"]]
        existing = browsing.find_existing(member=self.member, connection=connection, names=list(targets))
        appended = [name for name, load in targets.items() if load["to"]["mode"] == "append"]
        return {
            "source": drafts.write_definition(self.draft, settings, loads),
            "connection": connection,
            "new": [name for name in targets if name not in existing],
            "existing": existing,
            "replaced": [name for name in existing if targets[name]["to"]["mode"] == "replace"],
            "repeated": [name for name in appended if not targets[name]["cursor"]],
            "schedule": settings["schedule"],
            "may_run": self.member.may(Action.RUN, settings["type"]),
        }

    def post(self, request: HttpRequest) -> HttpResponse:
        if self.pressed == "back":
            return go("load")
        if not self._read_form():
            return go("load", "?check")
        context = self.get_context()
        if request.POST.get("source", "").replace("\r\n", "\n") != context["source"]:
            raise Refused("The answers were changed in another tab. Check the definition, and save again.")
        if context["replaced"] and "agreed" not in request.POST:
            raise Refused(
                "Agree that the rows which are there are replaced, or go back and rename the target."
            )
        workflow = drafts.create_workflow(member=self.member, source=context["source"])
        self.draft = drafts.Draft()
        messages.success(request, f"Workflow {workflow.name} was saved.")
        if self.pressed == "run" and context["may_run"]:
            try:
                start_run(member=self.member, workflow=workflow)
                return redirect("tenant:latest_run", workflow.name)
            except Refused as refusal:
                messages.error(request, str(refusal))
        return redirect("tenant:workflow", workflow.name)


class Uploads(Dialog):
    request: TenantRequest
    template_name = "wizard/uploads.html"
    title = "Uploads"

    def make_form(self, data: Any) -> forms.UploadForm:
        self.request.member.require_any(Action.VIEW_OBJECTS if data is None else Action.EDIT)
        return forms.UploadForm(data, self.request.FILES or None)

    def get_context(self) -> dict[str, Any]:
        member = self.request.member
        return {"uploads": Upload.objects.restrict(member), "may_edit": member.may(Action.EDIT)}

    def act(self, form: Any) -> HttpResponse:
        upload = uploads.save_upload(member=self.request.member, **form.cleaned_data)
        messages.success(self.request, f"{upload} is in the connection {upload.connection}.")
        return redirect("tenant:uploads")


class DeleteUpload(Dialog):
    request: TenantRequest
    template_name = "wizard/delete_upload.html"
    title = "Delete an upload"
    verb = "Delete"
    is_destructive = True

    def get_context(self) -> dict[str, Any]:
        member = self.request.member
        upload = get_object_or_404(Upload.objects.restrict(member), pk=self.kwargs["pk"])
        member.require(Action.EDIT, upload)
        return {"upload": upload, "trail": [("Uploads", reverse("tenant:uploads"))]}

    def act(self, form: Any) -> HttpResponse:
        uploads.delete_upload(member=self.request.member, upload=self.get_context()["upload"])
        return redirect("tenant:uploads")
