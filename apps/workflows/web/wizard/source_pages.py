"""The wizard's pages for choosing and previewing the source."""

import json
from typing import Any

from django.http import HttpRequest, HttpResponse

from apps.connections import uploads
from apps.connections.web.forms import read_parts
from apps.core.errors import Invalid, Refused
from apps.engine.catalogue import list_kinds
from apps.execution.worker import rpc_previews
from apps.execution.worker.rpc import Unanswered
from apps.workflows import connections, keep_or_reset
from apps.workflows.web.wizard import drafts, replicate, source_forms
from apps.workflows.web.wizard.stage import Stage, go_to_stage

MAX_LISTED_TABLES = 5_000


class Source(Stage):
    name = "source"
    subject = ""

    def get_context(self) -> dict[str, Any]:
        readable = [one for one in self.usable if drafts.find_source_key(one)]
        return {"connections": readable, "form": source_forms.UploadForm()}

    def post(self, request: HttpRequest) -> HttpResponse:
        if self.pressed == "restart":
            self.draft = drafts.Draft()
            return go_to_stage("source")
        if self.pressed == "upload":
            form = source_forms.UploadForm(request.POST, request.FILES)
            if not form.is_valid():
                return self.show(form=form)
            upload = uploads.save_upload(member=self.member, **form.cleaned_data)
            self.draft.read_from(upload.connection)
            self.draft.choose([upload.name], is_replicating=False)
            return go_to_stage("preview")
        connection = next((one for one in self.usable if one.name == request.POST.get("connection")), None)
        if not connection or not drafts.find_source_key(connection):
            raise Invalid("Choose a connection, add one, or upload a file.")
        self.draft.read_from(connection)
        return go_to_stage("choose")


class AddConnection(Stage):
    name = "connection"
    subject = ""

    @property
    def place(self) -> str:  # type: ignore[override]
        return "load" if self.request.GET.get("for") == "load" else "source"

    def get_context(self) -> dict[str, Any]:
        return {
            "form": source_forms.AddressForm(self.member, self.request.POST or None),
            "kinds": json.dumps(
                {kind.scheme: source_forms.list_address_labels(kind) for kind in list_kinds()}
            ),
            "examples": json.dumps({kind.scheme: kind.example for kind in list_kinds()}),
        }

    def post(self, request: HttpRequest) -> HttpResponse:
        form = source_forms.AddressForm(self.member, request.POST)
        if not form.is_valid():
            return self.show()
        values = {name: form.cleaned_data[name] for name in ("name", "url", "password")}
        values["agent"] = form.cleaned_data.get("agent", "")
        values["parts"] = read_parts(form.cleaned_data)
        if self.pressed != "anyway":
            try:
                found = rpc_previews.try_address(member=self.member, **values)
            except Unanswered as failure:
                return self.show(refusal=str(failure), is_unanswered=True)
            if self.pressed == "test":
                return self.show(**found)
        try:
            connection = connections.add_connection(member=self.member, **values)
        except keep_or_reset.Unanswered:
            raise Refused(
                f"Workflows keep watermarks for a former connection {values['name']}. Choose another name, "
                "or add it under Connections, which asks what becomes of them."
            ) from None
        if self.place == "load":
            self.draft.typed["connection"] = connection.name
            return go_to_stage("load")
        self.draft.read_from(connection)
        return go_to_stage("choose")


class Choose(Stage):
    name = "choose"

    @property
    def subject(self) -> str:
        return self.draft.connection

    def get_context(self) -> dict[str, Any]:
        if self.draft.is_web:
            return {}  # A web service does not say what it offers.
        search = self.request.POST.get("search", "").replace("\0", "").strip()[:200]
        found = rpc_previews.list_sources(member=self.member, connection=self.source, search=search)
        hidden = [name for name in self.draft.ticked if name not in found["names"]]
        return {
            "search": search,
            "found": found,
            "names": hidden + found["names"],
            "can_replicate": replicate.can_replicate(self.source),
        }

    def post(self, request: HttpRequest) -> HttpResponse:
        draft, names = self.draft, self.draft.ticked
        if draft.is_web:
            paths = (line.strip() for line in request.POST.get("paths", "").replace("\0", "").splitlines())
            names = list(filter(None, paths))
        elif "search" in request.POST:  # Otherwise the list could not be shown, and nothing was unticked.
            names = [name for name in request.POST.getlist("chosen") if name and "\0" not in name]
        is_replicating = self.pressed == "replicate" and replicate.can_replicate(self.source)
        draft.choose(
            names,
            is_replicating=draft.is_replicating if self.pressed in ("back", "search") else is_replicating,
        )
        if self.pressed == "back":
            return go_to_stage("source")
        if self.pressed == "search":
            return self.show()
        if is_replicating:
            return go_to_stage("tables")
        if not 0 < len(self.draft.chosen) <= drafts.MAX_SOURCES:
            self.draft.chosen = self.draft.chosen[: drafts.MAX_SOURCES]
            verb = "Name" if self.draft.is_web else "Tick"
            raise Invalid(f"{verb} at least one, and at most {drafts.MAX_SOURCES}.")
        return go_to_stage("preview")


class Tables(Stage):
    """The schemas to replicate, and the tables to leave out."""

    name = "tables"

    def get_context(self) -> dict[str, Any]:
        found = rpc_previews.list_schemas(member=self.member, connection=self.source)
        catalog = found["tables"]
        chosen = self.draft.schemas or replicate.suggest_schemas(found)
        schemas, room = [], MAX_LISTED_TABLES
        for schema in sorted(catalog, key=lambda one: one not in chosen):
            names = catalog[schema][:room]
            room -= len(names)
            tables = [(name, replicate.format_pattern(catalog, schema, name)) for name in names]
            count = len(catalog[schema])
            schemas.append({"name": schema, "is_chosen": schema in chosen, "count": count, "tables": tables})
        return {"schemas": schemas, "has_schemas": list(catalog) != [found["own"]]}

    def post(self, request: HttpRequest) -> HttpResponse:
        draft = self.draft
        if "except" in request.POST:  # Otherwise the tables could not be shown, and nothing was changed.
            lines = (line.strip() for line in request.POST["except"].replace("\0", "").splitlines())
            draft.exceptions = list(dict.fromkeys(filter(None, lines)))
            draft.schemas = list(dict.fromkeys(request.POST.getlist("schemas")))
        if self.pressed == "back":
            return go_to_stage("choose")
        catalog = rpc_previews.list_schemas(member=self.member, connection=self.source)["tables"]
        replicate.check_selection(catalog, draft.schemas, draft.exceptions)
        return go_to_stage("load")
