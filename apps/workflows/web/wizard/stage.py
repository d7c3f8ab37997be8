"""The base class of the wizard's pages. Every button posts, so that Back also keeps what was typed."""

from dataclasses import asdict
from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.shortcuts import redirect
from django.urls import reverse
from django.views import View

from apps.connections.models import Connection
from apps.core.errors import Refused
from apps.permissions.actions import Action
from apps.ui.requests import TenantRequest
from apps.ui.views import render_page
from apps.workflows.web.wizard import drafts

STAGES = {"source": "Source", "choose": "Choose", "preview": "Preview", "load": "Load", "review": "Review"}
REPLICATE_STAGES = {
    "source": "Source",
    "choose": "Choose",
    "tables": "Tables",
    "load": "Load",
    "review": "Review",
}


def go_to_stage(stage: str, query: str = "") -> HttpResponse:
    return redirect(reverse(f"tenant:wizard_{stage}") + query)


class Stage(View):
    request: TenantRequest
    name: str
    place = ""  # the stage to highlight in the progress bar, if not `name`

    def dispatch(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
        self.member = self.request.member
        for action in (Action.EDIT, Action.VIEW_OBJECTS):
            self.member.require_any(action)
        key = f"wizard:{self.member.tenant_id}"
        self.draft = drafts.Draft(**request.session.get(key, {}))
        self.usable = Connection.objects.restrict(self.member, Action.EDIT)
        self.stages = REPLICATE_STAGES if self.draft.is_replicating else STAGES
        if missing := self._find_missing():
            return go_to_stage(missing)
        if self.subject and request.POST.get("subject", self.subject) != self.subject:
            messages.warning(request, "That page was about another source, so its answers were not used.")
            return go_to_stage(self.name)
        try:
            return super().dispatch(request, *args, **kwargs)
        except Refused as refusal:
            return self.show(refusal=str(refusal))
        finally:  # Also when the page has to wait for a worker, so that what was typed is kept.
            request.session[key] = asdict(self.draft)

    def _find_missing(self) -> str | None:
        """Return the first earlier stage that has not been answered, if any."""
        draft = self.draft
        answered = {
            "source": self.usable.filter(name=draft.connection).exists(),
            "choose": draft.is_replicating or bool(draft.chosen),
            "tables": bool(draft.schemas),
            "preview": all(name in draft.outlines for name in draft.chosen),
        }
        if self.name in STAGES | REPLICATE_STAGES and self.name not in self.stages:
            return "choose"  # The page belongs to the other way of loading.
        earlier = list(self.stages)[: list(self.stages).index(self.name) if self.name in self.stages else 0]
        return next((stage for stage in earlier if not answered.get(stage, True)), None)

    @property
    def subject(self) -> str:
        """What the page's answers are about. A page left open in another tab may be about something else."""
        return self.draft.token

    @property
    def source(self) -> Connection:
        return self.usable.get(name=self.draft.connection)

    @property
    def template_name(self) -> str:
        return f"wizard/{self.name}.html"

    @property
    def pressed(self) -> str:
        return self.request.POST.get("go", "")

    def get(self, request: HttpRequest) -> HttpResponse:
        return self.show()

    def get_context(self) -> dict[str, Any]:
        return {}

    def show(self, **extra: Any) -> HttpResponse:
        context = {"draft": self.draft, "stages": self.stages, "stage": self.place or self.name}
        try:
            context |= self.get_context()
        except Refused as refusal:
            context["refusal"] = str(refusal)
        context["subject"] = self.subject
        context["title"] = f"New workflow: {self.stages[self.place or self.name]}"
        return render_page(self.request, self.template_name, context | extra)
