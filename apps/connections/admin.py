from copy import deepcopy
from typing import Any

from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import HttpRequest

from apps.connections import services
from apps.connections.models import Allowance, Connection
from apps.connections.web.filters import ConnectionSearch
from apps.connections.web.forms import (
    ConnectionForm,
    list_agent_choices,
    list_part_names,
    list_sharing_choices,
    read_address,
)
from apps.connections.web.try_typed import TryingAdmin
from apps.core.db.search import label_values
from apps.core.errors import Refused
from apps.permissions.models import Role
from apps.tenants.admin import ServiceAdmin, act_in
from apps.ui.requests import TenantRequest
from apps.ui.sites import console, tenant_site
from apps.workflows.agents import set_sharing
from apps.workflows.connections import (
    add_connection,
    change_connection,
    delete_connection,
    explain_dropped_secrets,
)
from apps.workflows.keep_or_reset import Unanswered


@admin.register(Connection, site=console)
class ConnectionAdmin(TryingAdmin):
    route = "connections"
    form = ConnectionForm
    change_form_template = "connections/change_form.html"
    list_display: tuple[str, ...] = ("name", "tenant", "address", "description")
    list_select_related = ("tenant",)
    search_class = ConnectionSearch
    search_fields: tuple[str, ...] = ("name", "host", "description", "tenant__name", "tenant__slug")
    empty_hint = "A connection is a database or a folder that workflows read and write."
    delete_warning = (
        "Workflows that use it will fail until there is a connection of this name again. Its data stays."
    )

    def get_fields(self, request: Any, obj: Connection | None = None) -> tuple[str, ...]:
        return ("tenant", "name", *self._list_address_fields(request, obj), "description")

    def _list_address_fields(self, request: Any, obj: Connection | None) -> tuple[str, ...]:
        agent = ("agent",) if self._list_agents(request, obj) else ()
        sharing = ("shared_agents",) if self._list_sharing(request, obj) else ()
        return ("url", *agent, "password", *list_part_names(obj), *sharing)

    def _list_sharing(self, request: Any, obj: Connection | None) -> list[tuple[str, str]]:
        if not hasattr(request, "sharing_choices"):
            request.sharing_choices = list_sharing_choices(obj) if obj else []
        return list(request.sharing_choices)

    def _list_agents(self, request: Any, obj: Connection | None) -> list[tuple[str, str]]:
        if not hasattr(request, "agent_choices"):  # The admin asks for the fields many times.
            tenant = obj.tenant_id if obj else request.tenant.pk if hasattr(request, "tenant") else None
            request.agent_choices = list_agent_choices(tenant, obj.agent if obj else "")
        return list(request.agent_choices)

    def get_form(self, request: Any, obj: Any = None, change: bool = False, **kwargs: Any) -> Any:
        form_class = super().get_form(request, obj, change, **kwargs)
        if "agent" in form_class.base_fields:
            field = form_class.base_fields["agent"] = deepcopy(form_class.base_fields["agent"])
            field.choices = self._list_agents(request, obj)
        field = form_class.base_fields["shared_agents"] = deepcopy(form_class.base_fields["shared_agents"])
        field.choices = self._list_sharing(request, obj)
        field.disabled = not (obj and field.choices and act_in(obj.tenant, request).is_trusted)
        return form_class

    def get_readonly_fields(self, request: HttpRequest, obj: Connection | None = None) -> tuple[str, ...]:
        return ("tenant", "name") if obj else ()  # Workflows refer to it by name.

    def save_model(self, request: HttpRequest, obj: Connection, form: Any, change: bool) -> None:
        member = act_in(obj.tenant, request)
        self.stop_if_testing(request, member, obj, form)
        values = {**read_address(form.cleaned_data), "description": form.cleaned_data["description"]}
        values |= {name: request.POST.get(name, "") for name in ("watermarks", "confirmation")}
        try:
            if change:
                before = Connection.objects.get(pk=obj.pk)
                changed = change_connection(member=member, connection=obj, **values)
                if note := explain_dropped_secrets(before, changed):
                    messages.warning(request, note)
                if "shared_agents" in form.changed_data:
                    set_sharing(member=member, connection=changed, agents=form.cleaned_data["shared_agents"])
            else:
                obj.pk = add_connection(member=member, name=obj.name, **values).pk
        except Unanswered as question:
            request.question = question  # type: ignore[attr-defined]
            raise Refused("Nothing is saved yet. Choose keep or reset above, and save again.") from None

    def delete_model(self, request: HttpRequest, obj: Connection) -> None:
        delete_connection(member=act_in(obj.tenant, request), connection=obj)

    @admin.display(description="URL")
    def address(self, connection: Connection) -> str:
        return connection.full_address


@admin.register(Connection, site=tenant_site)
class TenantConnectionAdmin(ConnectionAdmin):
    list_display = ("name", "address", "description", "access")
    search_fields = ("name", "host", "description")

    def get_queryset(self, request: TenantRequest) -> QuerySet[Connection]:
        return Connection.objects.restrict(request.member, "view")

    def get_fields(self, request: TenantRequest, obj: Connection | None = None) -> tuple[str, ...]:
        if obj and not self.has_change_permission(request, obj):
            return ("name", "address", "description")
        limits = ("is_limited", "role_names") if request.member.is_admin else ()
        return ("name", *self._list_address_fields(request, obj), "description", *limits)

    def get_form(self, request: TenantRequest, obj: Any = None, change: bool = False, **kwargs: Any) -> Any:  # type: ignore[override]
        roles = Role.objects.restrict(request.member, "view").filter(is_admin=False)
        form_class = super().get_form(request, obj, change, **kwargs)
        # The declared field is shared by every request, so this tenant's choices go on a copy.
        field = form_class.base_fields["role_names"] = deepcopy(form_class.base_fields["role_names"])
        field.choices = [(role.name, role.name) for role in roles]
        return form_class

    @admin.display(description="For")
    def access(self, connection: Connection) -> str:
        return "Chosen roles" if connection.is_limited else "Every role"

    def has_view_permission(self, request: TenantRequest, obj: Connection | None = None) -> bool:
        return request.member.may("view_objects")

    def has_add_permission(self, request: TenantRequest, obj: Connection | None = None) -> bool:
        return request.member.may("edit")

    has_change_permission = has_add_permission

    def has_delete_permission(self, request: TenantRequest, obj: Connection | None = None) -> bool:
        return obj is not None and Connection.objects.restrict(request.member, "delete").contains(obj)

    def save_model(self, request: TenantRequest, obj: Connection, form: Any, change: bool) -> None:  # type: ignore[override]
        obj.tenant = request.tenant
        super().save_model(request, obj, form, change)
        if request.member.is_admin:
            roles = form.cleaned_data["role_names"] if obj.is_limited else None
            services.limit_connection(member=request.member, connection=obj, roles=roles)


@admin.register(Allowance, site=console)
class AllowanceAdmin(ServiceAdmin):
    route = "allowed"
    fields = ("tenant", "kind", "value")
    list_display = ("value", "kind", "tenant")
    list_select_related = ("tenant",)
    search_fields = ("value", "tenant__name", "tenant__slug")
    search_labels = label_values("kind", Allowance.Kind.choices)
    ordering = ("tenant__name", "kind", "value")
    empty_hint = "Connections that a tenant adds reach only public addresses, unless you allow more here."
    delete_verb = "Remove"
    delete_warning = "Connections that the tenant added there stop working."

    def has_change_permission(self, request: HttpRequest, obj: Allowance | None = None) -> bool:
        return False

    def save_model(self, request: HttpRequest, obj: Allowance, form: Any, change: bool) -> None:
        obj.pk = services.add_allowance(member=act_in(obj.tenant, request), kind=obj.kind, value=obj.value).pk

    def delete_model(self, request: HttpRequest, obj: Allowance) -> None:
        services.remove_allowance(member=act_in(obj.tenant, request), allowance=obj)
