"""The portal's side of a request to a tenant's system: what to ask, and what to do with the reply."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from django import db
from django.conf import settings

from apps.connections.endpoints import find_access, unseal
from apps.connections.models import Connection
from apps.connections.token_store import TokenStore
from apps.connections.uploads import TenantUploads
from apps.engine.errors import StepError
from apps.engine.monitor import Monitor
from apps.engine.worker.handlers import HANDLERS
from apps.engine.worker.requests import Reply, Request, answer_request, dump_arguments
from apps.tenants.models import Tenant


@dataclass(frozen=True)
class Call:
    connection: Connection  # which need not be saved
    handler: Callable[..., Any]  # of `apps.engine.worker.handlers`
    arguments: Mapping[str, Any] = field(default_factory=dict)
    # A module's function that takes the reply, and `context` as keywords. It may return the next call.
    # The reply may come from a remote agent, late or twice, so only `context` says what it is about.
    then: Callable[..., "Call | None"] | None = None
    context: Mapping[str, Any] = field(default_factory=dict)  # it fits in JSON
    # For a tenant that has been deleted: its slug, and the addresses that it was allowed.
    tenant_slug: str = ""
    networks: Sequence[str] | None = None

    def conclude(self, reply: Reply) -> "Call | None":
        return self.then(reply, **self.context) if self.then else None


def make_request(call: Call, *, request_id: str = "") -> Request:
    """Return the request, with the secrets of its one connection. Raise StepError if they cannot be read."""
    access, name = find_access(call.connection.tenant_id), call.handler.__name__
    if call.networks is not None:
        access = replace(access, networks=tuple(call.networks))
    arguments = json.dumps(dump_arguments(call.handler, call.arguments))
    endpoint = unseal(call.connection, access)
    slug = Tenant.objects.filter(pk=call.connection.tenant_id).values_list("slug", flat=True).first()
    return Request(request_id, name, slug or call.tenant_slug, endpoint, arguments, HANDLERS[name].seconds)


def answer_call(call: Call, *, disconnect: bool = False) -> Reply:
    """Answer in this process. `disconnect` is for threads, so that hung sources hold no portal connection."""
    try:
        request = make_request(call)
    except StepError as error:
        return Reply.refuse(error.code, error.message)
    monitor = Monitor()
    monitor.secret_store = TokenStore(call.connection.tenant_id, [call.connection.name])
    monitor.uploads = TenantUploads(call.connection.tenant_id)
    monitor.programs = settings.TOWPATH_PROGRAMS.offer_to(request.tenant)
    if disconnect:
        db.connection.close()
    return answer_request(request, monitor)


def carry_out(call: Call | None, *, disconnect: bool = False) -> None:
    """Answer and conclude a call in this process, and any that follow from it."""
    while call:
        call = call.conclude(answer_call(call, disconnect=disconnect))
