"""All Job Histories in the site API."""

from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.response import Response

from apps.execution.actions.registry import list_run_actions
from apps.execution.wait_reasons import Audience, attach_waits
from apps.nodes.nested_workflows import reveal_errors
from apps.permissions.api.base import SiteViewSet, with_tenant
from apps.permissions.members import act_as
from apps.permissions.models import Member
from apps.runs.api.actions import add_bulk_endpoint
from apps.runs.api.filters import SiteApiRunFilterSet
from apps.runs.api.serializers import ListedRunSerializer, RunDetailSerializer
from apps.runs.api.views import describe_run
from apps.runs.models import Run, RunQuerySet
from apps.ui.api.base import PAGE_PARAMETERS

SiteRunSerializer = with_tenant(ListedRunSerializer)


def list_runs(view: SiteViewSet, runs: RunQuerySet) -> Response:
    """Respond with a page of these runs, after the filters of All Job Histories."""
    history = runs.history().select_related("tenant", "version").defer("trace", "version__source")
    filters = SiteApiRunFilterSet(view.request.query_params, history, user_id=view.admin.user.pk)
    page = view.paginate_queryset(filters.require_rows(also_known=PAGE_PARAMETERS)) or []
    reveal_errors(None, page)
    attach_waits(Audience.SITE, page)
    return view.get_paginated_response(SiteRunSerializer(page, many=True).data)


class SiteRunViewSet(SiteViewSet):
    serializer_class = SiteRunSerializer
    filterset_class = SiteApiRunFilterSet

    def get_queryset(self) -> QuerySet[Run]:
        return Run.objects.select_related("tenant")

    def find_actor(self, run: Run) -> Member:
        return act_as(self.admin, run.tenant)

    @extend_schema(summary="List every tenant's runs, newest first")
    def list(self, request: Request) -> Response:
        return list_runs(self, Run.objects.all())

    @extend_schema(summary="Get any tenant's run", responses=with_tenant(RunDetailSerializer))
    def retrieve(self, request: Request, pk: str) -> Response:
        run = self.get_object()
        return Response({"tenant": run.tenant.slug, **describe_run(self.find_actor(run), run)})


for run_action in list_run_actions():
    if run_action.bulk_explanation:
        add_bulk_endpoint(SiteRunViewSet, run_action, "site_runs")
