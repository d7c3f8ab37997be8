from django.http import HttpResponse, HttpResponseBase
from django.shortcuts import get_object_or_404, render
from django.views.decorators.http import require_GET

from apps.execution.actions.restart.service import RESTART
from apps.nodes.nested_workflows import find_cause
from apps.nodes.web import downloads
from apps.runs.web.error_dialog import describe_error
from apps.runs.web.views import get_run
from apps.ui.requests import TenantRequest


@require_GET
def show_exception(request: TenantRequest, pk: int, node_id: int) -> HttpResponse:
    member, run = request.member, get_run(request, pk)
    nodes = run.nodes.restrict(member)
    node = get_object_or_404(nodes, pk=node_id)
    cause = nodes.filter(pk=find_cause(node).pk).first() or node
    may_see_trace = member.may_all("view_objects", f"{run.type_id} {cause.nested_types}")
    context = {
        **describe_error(request, run, cause, may_see_trace=may_see_trace),
        "node": node,
        "refusal": RESTART.explain_refusal(member, run, node=node),
    }
    return render(request, "nodes/exception.html", context)


@require_GET
def download_metrics(request: TenantRequest, pk: int) -> HttpResponseBase:
    return downloads.download_metrics(get_run(request, pk), request.member, request.GET.get("q", ""))


@require_GET
def download_file_metrics(request: TenantRequest, pk: int) -> HttpResponseBase:
    return downloads.download_file_metrics(get_run(request, pk), request.member, request.GET.get("q", ""))


@require_GET
def download_rejects(request: TenantRequest, pk: int) -> HttpResponseBase:
    return downloads.download_rejects(get_run(request, pk), request.member)
