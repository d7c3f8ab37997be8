"""Test connection, on the admin's form: it tries what is typed, and saves nothing."""

from typing import Any

from django.contrib import messages
from django.http import HttpRequest

from apps.connections.models import Connection
from apps.connections.web.forms import read_address
from apps.core.errors import Refused
from apps.execution.worker.rpc_previews import try_address, try_connection
from apps.permissions.models import Member
from apps.tenants.admin import ServiceAdmin

BUTTON = {"description": "Test connection", "action_name": "_test"}


class _Validated(Exception):
    """Leaves the admin's transaction, inside which no worker could see a request."""

    def __init__(self, member: Member, connection: Connection, values: dict[str, Any]) -> None:
        self.member, self.connection, self.values = member, connection, values


class TryingAdmin(ServiceAdmin):
    """The form goes through the admin twice: to be validated, and after the test to be shown as typed."""

    def changeform_view(
        self, request: Any, object_id: str | None = None, form_url: str = "", extra_context: Any = None
    ) -> Any:
        try:
            return super().changeform_view(request, object_id, form_url, extra_context)
        except _Validated as typed:
            context = self._test(request, typed)
        request.is_tested = True
        return super().changeform_view(request, object_id, form_url, context)

    def get_form(self, request: Any, obj: Any = None, change: bool = False, **kwargs: Any) -> Any:
        form_class = super().get_form(request, obj, change, **kwargs)
        if hasattr(request, "is_tested"):
            form_class = type(form_class.__name__, (form_class,), {"is_valid": lambda form: False})
        if "_test" in request.POST and "name" in form_class.base_fields:
            form_class.base_fields["name"].required = False
        return form_class

    def render_change_form(self, request: Any, context: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if self.has_change_permission(request, context["original"]):
            context["actions_submit_line"] = [BUTTON]
        return super().render_change_form(request, context, *args, **kwargs)

    def stop_if_testing(self, request: HttpRequest, member: Member, obj: Connection, form: Any) -> None:
        if "_test" in request.POST:
            raise _Validated(member, obj, read_address(form.cleaned_data))

    def _test(self, request: HttpRequest, typed: _Validated) -> dict[str, Any]:
        member, connection = typed.member, typed.connection
        try:
            if connection.pk:
                found = try_connection(member=member, connection=connection, **typed.values)
            else:
                found = try_address(member=member, name=connection.name or "untitled", **typed.values)
        except Refused as refusal:
            messages.error(request, str(refusal))
            return {}
        messages.success(
            request, f"The connection works: {found['answer'].rstrip('.')}. Testing saves nothing."
        )
        return {"log": found["log"]}
