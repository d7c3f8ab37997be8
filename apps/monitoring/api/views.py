from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from datetime import tzinfo
from functools import partial
from typing import Any

from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema
from rest_framework import viewsets
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from apps.core.errors import Invalid
from apps.execution.actions.verify import verify_table
from apps.execution.triggers.after.links import Links
from apps.locks.api.serializers import LockSerializer
from apps.locks.models import Lock
from apps.locks.waits import find_holders
from apps.monitoring import lineage
from apps.monitoring.api.serializers import (
    DashboardSerializer,
    LoadSerializer,
    RetentionSerializer,
    TableDetailSerializer,
    TableSerializer,
)
from apps.monitoring.figures import Bar, Dashboard, Figures, Line, MemberDashboard
from apps.monitoring.models import NO_SOURCE
from apps.monitoring.periods import Period
from apps.monitoring.rollups import update_rollups
from apps.monitoring.web.filters import TableFilterSet
from apps.monitoring.web.forms import DashboardForm
from apps.ops.retention import set_retention
from apps.permissions.api.authentication import get_member
from apps.runs.api.serializers import RunSerializer
from apps.ui.api.base import link_next_page, read
from apps.ui.api.schema import describe_form
from apps.verification.api.serializers import (
    TableSchemaChangeSerializer,
    VerificationSerializer,
    serialize_verifications,
)
from apps.verification.models import SchemaChange, Verification
from apps.verification.reports import find_proofs
from apps.workflows.models import TableUse


def _serialize(figures: Figures, *more: str) -> dict[str, Any]:
    names = (*more, "received", "ingested", "skipped", "failed", "undone")
    rate = figures.ingested / figures.received if figures.received else None
    return {**{name: getattr(figures, name) for name in names}, "rate": rate, "ingested_rate": figures.rate}


def _serialize_sums(total: Line, bars: list[Bar]) -> dict[str, Any]:
    return {
        "total": _serialize(total, "failed_workflows"),
        "chart": [_serialize(bar, "start") for bar in bars],
    }


def _serialize_line(line: Line) -> dict[str, Any]:
    if line.workflow_id:
        about = {"workflow": line.name, "sources": sorted(line.sources)}
        figures = _serialize(line, "targets", "data_type", "last_active", "failed_runs")
        return {**about, **figures, "last_failed_run": line.last_failure or None}
    return {
        "source": line.name if line.tenant else None,
        "kind": None if line.name == NO_SOURCE else line.kind.title,
        "category": line.kind.category,
        **_serialize(line, "failed_workflows"),
        "last_failed_run": line.last_failure or None,
    }


def describe_dashboard(
    request: Request,
    zone: tzinfo,
    make: Callable[[Period, str, str], Dashboard],
    page: Mapping[str, int] | None = None,
) -> dict[str, Any]:
    """Return the dashboard that the query asks for, with all its lines or a page of them."""
    form = DashboardForm(request.query_params, zone)
    known = [*form.fields, *(page or ())]
    if unknown := [key for key in request.query_params if key not in known]:
        raise Invalid(f"{unknown[0]}: Unknown. The keys are: {', '.join(known)}.")
    if problems := form.list_problems():
        raise Invalid(" ".join(problems))
    update_rollups()
    period, asked = form.make_period(), form.cleaned_data
    dashboard = make(period, asked["source"], asked["category"])
    lines = form.list_lines(dashboard, asked["by"] or ("workflow" if asked["source"] else "source"))
    start, end = (page["offset"], page["offset"] + page["limit"]) if page else (0, len(lines))
    dashboard.add_details(shown := lines[start:end])
    results = [_serialize_line(line) for line in shown]
    if dashboard.names_tenants:
        for line, result in zip(shown, results, strict=True):
            result["tenant"] = line.tenant and line.tenant.slug
    whole = make(period, asked["source"], "") if asked["category"] else dashboard
    sums = filtered = _serialize_sums(whole.summarise(), whole.list_bars())
    if form.is_filtered:
        filtered = _serialize_sums(dashboard.summarise(lines), dashboard.list_bars(lines))
    return {
        "start": period.edges[0].astimezone(period.zone),
        "end": period.edges[-1].astimezone(period.zone),
        **sums,
        "filtered": filtered,
        "results": results,
        "next": link_next_page(request, end) if len(lines) > end else None,
    }


class MonitoringViewSet(viewsets.ViewSet):
    @extend_schema(
        summary="Get the dashboard's figures",
        parameters=describe_form(DashboardForm),
        responses=DashboardSerializer,
    )
    def list(self, request: Request) -> Response:
        member = get_member(request)
        return Response(describe_dashboard(request, member.tenant.zone, partial(MemberDashboard, member)))


class TableViewSet(viewsets.GenericViewSet[TableUse]):
    filterset_class = TableFilterSet
    lookup_field = "identity"
    lookup_value_regex = "[0-9a-f]{64}"

    def get_queryset(self) -> QuerySet[TableUse]:
        return lineage.find_tables(get_member(self.request)).order_by("name")

    def _serialize(self, tables: Sequence[TableUse]) -> Sequence[dict[str, Any]]:
        found = lineage.trace(get_member(self.request), tables)
        proofs = find_proofs(get_member(self.request), list(found))
        return [
            {
                "id": table.identity,
                "name": table.name,
                "written_by": [*found[table.identity].writers],
                "read_by": [*found[table.identity].readers],
                "loaded_at": (load := found[table.identity].last_load) and load.finished_at,
                "verified_at": (proof := proofs.get(table.identity)) and proof.last.verified_at,
                "equal_at": proof and proof.equal_at,
                "differs": proof and proof.differs,
            }
            for table in tables
        ]

    @extend_schema(summary="List the tables that workflows use", responses=TableSerializer(many=True))
    def list(self, request: Request) -> Response:
        page = self.paginate_queryset(self.filter_queryset(self.get_queryset())) or []
        return self.get_paginated_response(self._serialize(page))

    @extend_schema(summary="Get a table, with its locks", responses=TableDetailSerializer)
    def retrieve(self, request: Request, identity: str) -> Response:
        member, table = get_member(request), self.get_object()
        locks = [*Lock.objects.restrict(member).filter(key=table.lock_key)]
        shown = LockSerializer(locks, many=True, context={"waits": find_holders(member, locks)}).data
        proof = find_proofs(member, [identity]).get(identity)
        verification = proof and serialize_verifications(member, [proof.last])[0]
        details = {
            "locks": shown,
            "verification": verification,
            "starts": Links(member).list_waiting_for(identity),
        }
        return Response({**self._serialize([table])[0], **details})

    @extend_schema(summary="Verify a table", request=None, responses={202: RunSerializer})
    @action(detail=True, methods=["post"])
    def verify(self, request: Request, identity: str) -> Response:
        run = verify_table(member=get_member(request), identity=self.get_object().identity)
        return Response(RunSerializer(run).data, status=202)

    @extend_schema(summary="List a table's verifications", responses=VerificationSerializer(many=True))
    @action(detail=True)
    def verifications(self, request: Request, identity: str) -> Response:
        member = get_member(request)
        found: Any = Verification.objects.restrict(member).filter(identity=self.get_object().identity)
        page: Any = self.paginate_queryset(found.order_by("-pk"))
        return self.get_paginated_response(serialize_verifications(member, page))

    @extend_schema(summary="List a table's schema changes", responses=TableSchemaChangeSerializer(many=True))
    @action(detail=True, url_path="schema-changes")
    def schema_changes(self, request: Request, identity: str) -> Response:
        member = get_member(request)
        found: Any = SchemaChange.objects.restrict(member).filter(identity=self.get_object().identity)
        page: Any = self.paginate_queryset(found.order_by("-pk"))
        return self.get_paginated_response(TableSchemaChangeSerializer(page, many=True).data)

    @extend_schema(summary="List a table's loads", responses=LoadSerializer(many=True))
    @action(detail=True)
    def loads(self, request: Request, identity: str) -> Response:
        loads: Any = lineage.count_loads(get_member(request), self.get_object().identity).order_by("-pk")
        page: Any = self.paginate_queryset(loads)
        return self.get_paginated_response(
            [
                {
                    "run": node.run_id,
                    "node": node.pk,
                    **{
                        name: getattr(node, name)
                        for name in ("path", "status", "display_status", "finished_at")
                    },
                    "rows": node.table_counts or asdict(node.counts),
                    "is_sql": node.is_sql,
                    "is_shared": node.is_shared,
                }
                for node in page
            ]
        )


class RetentionView(APIView):
    @extend_schema(summary="Get the retention", responses=RetentionSerializer)
    def get(self, request: Request) -> Response:
        return Response(RetentionSerializer(get_member(request).tenant).data)

    @extend_schema(summary="Change the retention", request=RetentionSerializer, responses=RetentionSerializer)
    def patch(self, request: Request) -> Response:
        tenant = set_retention(member=get_member(request), **read(RetentionSerializer, request.data))
        return Response(RetentionSerializer(tenant).data)
