from typing import Any

from django.contrib import admin
from django.http import HttpRequest
from unfold.widgets import UnfoldAdminCheckboxSelectMultipleWidget

from apps.agents.tokens import configure_agent
from apps.execution.agents import remove_agent
from apps.execution.web import views
from apps.execution.web.parts import Agents, SiteAgentRuns, SiteAgents
from apps.tenants.admin import ServiceAdmin
from apps.ui.requests import SignedInRequest
from apps.ui.sites import console, tenant_site
from apps.ui.views import Page
from apps.workflows.models import DEFAULT_AGENT, Agent


@admin.register(Agent, site=console)
class AgentAdmin(ServiceAdmin):
    route = "agents"
    delete_warning = "Workflows that are pinned to it will not start until their definitions name another."

    def get_fields(self, request: HttpRequest, obj: Agent | None = None) -> tuple[str, ...]:
        return (
            "name",
            "description",
            *(() if obj and obj.name == DEFAULT_AGENT else ("is_remote", "tenants")),
        )

    def get_readonly_fields(self, request: HttpRequest, obj: Agent | None = None) -> tuple[str, ...]:
        return ("name",) if obj else ()  # Definitions and workers depend on it.

    def has_delete_permission(self, request: HttpRequest, obj: Agent | None = None) -> bool:
        return obj is None or obj.name != DEFAULT_AGENT

    def formfield_for_dbfield(self, db_field: Any, request: HttpRequest, **kwargs: Any) -> Any:
        if db_field.name == "tenants":
            return db_field.formfield(widget=UnfoldAdminCheckboxSelectMultipleWidget)
        if db_field.name == "is_remote":
            kwargs["show_hidden_initial"] = True
        return super().formfield_for_dbfield(db_field, request, **kwargs)

    def save_model(self, request: SignedInRequest, obj: Agent, form: Any, change: bool) -> None:
        # A form that was opened before the agent got its first token must not revoke it.
        is_remote = obj.is_remote if "is_remote" in form.changed_data else None
        tenants = form.cleaned_data.get("tenants")
        obj.pk = configure_agent(
            name=obj.name, description=obj.description, tenants=tenants, is_remote=is_remote, by=request.user
        ).pk

    def delete_model(self, request: SignedInRequest, obj: Agent) -> None:
        remove_agent(agent=obj, by=request.user)


tenant_site.add_page("agents/", Page.as_view(panel_class=Agents), name="agents")
tenant_site.add_page("agents/<slug:name>/runs/", views.AgentPage.as_view(), name="agent")

# This takes the URL of the admin's own list, which cannot update itself.
console.add_page("agents/", views.SiteAgentsPage.as_view(), name="agents")
agent_page = views.AgentPage.as_view(agents_class=SiteAgents, runs_class=SiteAgentRuns)
console.add_page("agents/<slug:name>/runs/", agent_page, name="agent")
