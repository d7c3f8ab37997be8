"""The console's pages for a remote agent's tokens."""

from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse
from django.utils.functional import cached_property

from apps.agents.tokens import create_token, revoke_tokens
from apps.execution.agents import write_start_command
from apps.ui.dialogs import Dialog
from apps.ui.requests import SignedInRequest
from apps.ui.resends import TOKEN_RESENT, only_once
from apps.ui.views import render_page
from apps.workflows.models import DEFAULT_AGENT, Agent


class AgentDialog(Dialog):
    request: SignedInRequest

    @cached_property
    def agent(self) -> Agent:
        return get_object_or_404(Agent.objects.exclude(name=DEFAULT_AGENT), name=self.kwargs["name"])

    def get_context(self) -> dict[str, Any]:
        return {
            "agent": self.agent,
            "command": write_start_command(self.agent, self.request.build_absolute_uri("/")),
            "trail": [("Agents", reverse("admin:agents"))],
        }


class Tokens(AgentDialog):
    template_name = "agents/tokens.html"
    title = "Tokens"
    verb = "Make a token"

    def act(self, form: forms.Form) -> HttpResponse:
        with only_once(self.request, TOKEN_RESENT):
            _, text = create_token(agent=self.agent, by=self.request.user)
        # No redirect: the token's text would have to be stored in the session or in a cookie.
        context = {"title": self.title, "text": text, **self.get_context()}
        return render_page(self.request, "agents/new_token.html", context)


class Revoke(AgentDialog):
    template_name = "agents/revoke.html"
    title = "Revoke a token"
    verb = "Revoke"
    is_destructive = True

    def get_context(self) -> dict[str, Any]:
        context = super().get_context()
        context["trail"].append(("Tokens", reverse("admin:agent_tokens", args=[self.agent.name])))
        return {**context, "token": get_object_or_404(self.agent.tokens, pk=self.kwargs["pk"])}

    def act(self, form: forms.Form) -> HttpResponse:
        revoke_tokens(tokens=self.agent.tokens.filter(pk=self.kwargs["pk"]), by=self.request.user)
        messages.success(self.request, "The token was revoked.")
        return redirect("admin:agent_tokens", self.agent.name)
