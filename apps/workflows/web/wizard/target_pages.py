"""The wizard's pages for choosing the targets and saving the workflow."""

from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect

from apps.connections import services
from apps.core.errors import Refused
from apps.execution.actions.start import start_run
from apps.permissions.actions import Action
from apps.workflows.web.wizard import drafts, forms
from apps.workflows.web.wizard.stage import Stage, go_to_stage


class Load(Stage):
    name = "load"

    def get(self, request: HttpRequest) -> HttpResponse:
        forms.LoadForm(self.member, self.draft).suggest_targets()
        return self.show()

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
            return go_to_stage("preview")
        if self.pressed == "connection":
            return go_to_stage("connection", "?for=load")
        if renamed := forms.LoadForm(self.member, self.draft).suggest_targets():
            return self.show(renamed=renamed.items())
        form = forms.LoadForm(self.member, self.draft)
        if not form.is_valid():
            return self.show()
        if form.cleaned_data["connection"] == forms.SITE_DATABASE:
            self.draft.typed["connection"] = services.add_site_database(member=self.member).name
        return go_to_stage("review")


class Review(Stage):
    name = "review"

    def get(self, request: HttpRequest) -> HttpResponse:
        return self.show() if self._read_form() else go_to_stage("load", "?check")

    def _read_form(self) -> forms.LoadForm | None:
        form = forms.LoadForm(self.member, self.draft)
        return form if form.is_valid() and form.cleaned_data["connection"] in form.targets else None

    def get_context(self) -> dict[str, Any]:
        if not (form := self._read_form()):
            return {}
        settings = form.cleaned_data
        review = form.review()
        taken = {one["target"] for one in review["taken"]}
        return {
            **review,
            "free": [name for name in review["new"] if name not in taken],
            "connection": form.targets[settings["connection"]],
            "schedule": settings["schedule"],
            "may_run": self.member.may(Action.RUN, settings["type"]),
        }

    def post(self, request: HttpRequest) -> HttpResponse:
        if self.pressed == "back":
            return go_to_stage("load")
        if not self._read_form():
            return go_to_stage("load", "?check")
        context = self.get_context()
        if request.POST.get("source", "").replace("\r\n", "\n") != context["definition"]:
            raise Refused("The answers were changed in another tab. Check the definition, and save again.")
        taken = {one["target"] for one in context["taken"]}
        if taken and ("agreed" not in request.POST or taken & set(request.POST.getlist("free"))):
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
