"""The wizard's pages for choosing the targets and saving the workflow."""

from hashlib import sha256
from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect

from apps.connections import services
from apps.core.errors import Refused
from apps.execution.actions.start import start_run
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.workflows.web.wizard import drafts, forms
from apps.workflows.web.wizard.load_forms import LoadForm
from apps.workflows.web.wizard.replicate import ReplicateForm
from apps.workflows.web.wizard.stage import Stage, go_to_stage

NAMES_SHOWN = 50


def make_form(member: Member, draft: drafts.Draft) -> forms.WorkflowForm:
    if draft.is_replicating:
        return ReplicateForm(member, draft, may_overwrite=True)  # The Review page asks before it saves that.
    return LoadForm(member, draft)


class Load(Stage):
    name = "load"

    @property
    def template_name(self) -> str:
        return "wizard/replicate_load.html" if self.draft.is_replicating else "wizard/load.html"

    def get(self, request: HttpRequest) -> HttpResponse:
        make_form(self.member, self.draft).suggest_targets()
        return self.show()

    def get_context(self) -> dict[str, Any]:
        form = make_form(self.member, self.draft)
        is_checked = self.request.method == "POST" or "check" in self.request.GET
        return {"form": form, "has_errors": not form.is_valid() and is_checked}

    def post(self, request: HttpRequest) -> HttpResponse:
        posted = request.POST
        self.draft.typed = {
            key: posted.getlist(key) if key.endswith("-key") else posted[key] for key in posted
        }
        if not self.draft.is_replicating:
            self.draft.typed["diagnostics"] = "diagnostics" in posted
        for name in ("csrfmiddlewaretoken", "subject"):
            self.draft.typed.pop(name, None)
        if self.pressed == "back":
            return go_to_stage("tables" if self.draft.is_replicating else "preview")
        if self.pressed == "connection":
            return go_to_stage("connection", "?for=load")
        if renamed := make_form(self.member, self.draft).suggest_targets():
            return self.show(renamed=renamed.items())
        form = make_form(self.member, self.draft)
        if not form.is_valid():
            return self.show()
        if form.cleaned_data["connection"] == forms.SITE_DATABASE:
            self.draft.typed["connection"] = services.add_site_database(member=self.member).name
        return go_to_stage("review")


class Review(Stage):
    name = "review"

    def get(self, request: HttpRequest) -> HttpResponse:
        return self.show() if self._read_form() else go_to_stage("load", "?check")

    def _read_form(self) -> forms.WorkflowForm | None:
        form = make_form(self.member, self.draft)
        return form if form.is_valid() and form.cleaned_data["connection"] in form.targets else None

    def get_context(self) -> dict[str, Any]:
        if not (form := self._read_form()):
            return {}
        settings = form.cleaned_data
        review = form.review()
        taken = sorted(one["target"] for one in review["taken"])
        log = review.get("log") or {"can_follow": True, "compared": []}
        return {
            **review,
            "taken_digest": sha256(repr(taken).encode()).hexdigest(),  # what the user agrees to
            "taken_shown": review["taken"][:NAMES_SHOWN],
            "more_taken": len(taken[NAMES_SHOWN:]),
            "connection": form.targets[settings["connection"]],
            "schedule": settings["schedule"],
            "may_run": self.member.may(Action.RUN, settings["type"]) and log["can_follow"],
            "compared_shown": log["compared"][:NAMES_SHOWN],
            "more_compared": len(log["compared"][NAMES_SHOWN:]),
            "has_slots": "slot" in form.fields,
        }

    def post(self, request: HttpRequest) -> HttpResponse:
        if self.pressed == "back":
            return go_to_stage("load")
        if self.pressed == "check":
            return go_to_stage("review")
        if not self._read_form():
            return go_to_stage("load", "?check")
        context = self.get_context()
        if request.POST.get("source", "").replace("\r\n", "\n") != context["definition"]:
            cause = "The answers were changed in another tab"
            cause += ", or the source's settings have changed" if context.get("log") else ""
            raise Refused(f"{cause}. Check the definition, and save again.")
        has_agreed = "agreed" in request.POST and request.POST.get("taken") == context["taken_digest"]
        if context["taken"] and not has_agreed:
            raise Refused("Agree that the targets which are taken are used, or go back and rename them.")
        workflow = drafts.create_workflow(member=self.member, source=context["definition"])
        self.draft = drafts.Draft()
        messages.success(request, f"Workflow {workflow.name} was saved.")
        if self.pressed == "run" and context["may_run"]:
            try:
                start_run(member=self.member, workflow=workflow)
                return redirect("tenant:latest_run", workflow.name)
            except Refused as refusal:
                messages.error(request, str(refusal))
        return redirect("tenant:workflow", workflow.name)
