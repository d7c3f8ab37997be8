"""A run's nodes, metrics, log, running tasks and errors."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import islice
from typing import Any

from django.db.models import QuerySet
from django.http import HttpResponseBase, StreamingHttpResponse
from drf_spectacular.utils import extend_schema
from rest_framework import serializers, viewsets
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.core.db.search import MAX_SEARCH_LENGTH
from apps.core.errors import Invalid
from apps.execution.actions.reload_rejects import reload_rejects
from apps.nodes.api.serializers import (
    CauseSerializer,
    ErrorCountSerializer,
    ErrorCountsSerializer,
    FileOperationSerializer,
    LogLineSerializer,
    MetricSerializer,
    NodeSerializer,
    RejectSerializer,
    ReplicatedTableSerializer,
    ReplicationSerializer,
    TaskSerializer,
)
from apps.nodes.metrics.errors import count_failures, count_rejects
from apps.nodes.metrics.flat import FlatMetrics
from apps.nodes.metrics.iterations import tally_loops
from apps.nodes.metrics.replicated_tables import Outcome, find_tables, list_schema_changes, summarise_tables
from apps.nodes.metrics.running_tasks import describe_task, find_running
from apps.nodes.metrics.search import match_nodes
from apps.nodes.models import Node
from apps.nodes.rejects import find_parts, read_rejects, summarise_rejects
from apps.nodes.web import downloads
from apps.nodes.web.log_query import LogQuery, LogQuerySerializer
from apps.permissions.actions import Action
from apps.permissions.api.authentication import get_member
from apps.runs.api.serializers import RunSerializer
from apps.runs.models import Run
from apps.runs.status import Status
from apps.ui.api.base import InputSerializer, OffsetSerializer, Pagination, link_next_page, read
from apps.ui.api.schema import FILE


class SearchQuery(InputSerializer):
    search = serializers.CharField(default="", allow_blank=True, max_length=MAX_SEARCH_LENGTH)


class LimitQuery(SearchQuery):
    limit = serializers.IntegerField(min_value=1, default=Pagination.page_size)


class CursorQuery(LimitQuery):
    cursor = serializers.CharField(required=False)


class MetricQuery(LimitQuery):
    offset = serializers.IntegerField(min_value=0, max_value=2**31, default=0)


class NodeQuery(CursorQuery):
    parent = serializers.IntegerField(  # type: ignore[assignment]
        min_value=0, max_value=2**63 - 1, required=False, help_text="A node's id, or 0 for the top level."
    )
    status = serializers.ListField(child=serializers.ChoiceField(Status.values), required=False)


class TableQuery(CursorQuery):
    outcome = serializers.ListField(child=serializers.ChoiceField(Outcome.choices), required=False)


def _respond_with_page(request: Request, rows: Any, offset: int, limit: int) -> Response:
    later = link_next_page(request, offset + limit)
    return Response({"results": rows[:limit], "next": later if len(rows) > limit else None})


class RunPartsViewSet(viewsets.GenericViewSet[Run]):
    lookup_value_regex = "[0-9]{1,18}"

    def get_queryset(self) -> QuerySet[Run]:
        return Run.objects.restrict(get_member(self.request), "view").select_related("version", "tenant")


class MetricsViewSet(RunPartsViewSet):
    @extend_schema(
        summary="List a run's nodes, earlier attempts included",
        parameters=[NodeQuery],
        responses=NodeSerializer(many=True),
    )
    @action(detail=True)
    def nodes(self, request: Request, pk: str) -> Response:
        run, member, query = self.get_object(), get_member(request), read(NodeQuery, request.query_params)
        nodes: Any = run.nodes.restrict(member).filter(match_nodes(query["search"]))
        if "parent" in query:
            nodes = nodes.filter(parent=query["parent"] or None)
        if query.get("status"):
            nodes = nodes.filter(status__in=query["status"])
        page: Sequence[Any] = self.paginate_queryset(nodes) or []
        context = {"member": member, "tallies": tally_loops(page), "show_host": request.user.is_superuser}
        return self.get_paginated_response(NodeSerializer(page, many=True, context=context).data)

    @extend_schema(
        summary="List the tables of a run's replicate steps",
        parameters=[TableQuery],
        responses=ReplicatedTableSerializer(many=True),
    )
    @action(detail=True)
    def tables(self, request: Request, pk: str) -> Response:
        nodes, query = (
            self.get_object().nodes.restrict(get_member(request)),
            read(TableQuery, request.query_params),
        )
        tables: Any = find_tables(nodes).filter(match_nodes(query["search"]))
        if query.get("outcome"):
            tables = tables.filter(outcome__in=query["outcome"])
        page = self.paginate_queryset(tables)
        return self.get_paginated_response(ReplicatedTableSerializer(page, many=True).data)

    @extend_schema(
        summary="Count a run's replicated tables, and list its schema changes",
        responses=ReplicationSerializer,
    )
    @action(detail=True)
    def replication(self, request: Request, pk: str) -> Response:
        nodes = self.get_object().nodes.restrict(get_member(request))
        found = {"tables": summarise_tables(nodes), "schema_changes": list_schema_changes(nodes)}
        return Response(ReplicationSerializer(found).data)

    @extend_schema(
        summary="List a run's metrics, by step",
        parameters=[MetricQuery],
        responses=MetricSerializer(many=True),
    )
    @action(detail=True, pagination_class=None)
    def metrics(self, request: Request, pk: str) -> Response:
        run, query = self.get_object(), read(MetricQuery, request.query_params)
        start, size = query["offset"], min(query["limit"], Pagination.max_page_size)
        found = FlatMetrics(run, get_member(request), query["search"]).read(start, start + size + 1)
        return _respond_with_page(request, MetricSerializer(found, many=True).data, start, size)

    @extend_schema(
        summary="Download a run's metrics", parameters=[SearchQuery], responses={(200, "text/csv"): FILE}
    )
    @action(detail=True, url_path="metrics/download")
    def download_metrics(self, request: Request, pk: str) -> HttpResponseBase:
        run, search = self.get_object(), read(SearchQuery, request.query_params)["search"]
        return downloads.download_metrics(run, get_member(request), search)

    @extend_schema(
        summary="List what a run did to files",
        parameters=[CursorQuery],
        responses=FileOperationSerializer(many=True),
    )
    @action(detail=True)
    def files(self, request: Request, pk: str) -> Response:
        run, search = self.get_object(), read(CursorQuery, request.query_params)["search"]
        files: Any = downloads.find_files(run, get_member(request), search).select_related("node")
        page = self.paginate_queryset(files)
        return self.get_paginated_response(FileOperationSerializer(page, many=True).data)

    @extend_schema(
        summary="Download a run's file metrics", parameters=[SearchQuery], responses={(200, "text/csv"): FILE}
    )
    @action(detail=True, url_path="files/download")
    def download_files(self, request: Request, pk: str) -> HttpResponseBase:
        run, search = self.get_object(), read(SearchQuery, request.query_params)["search"]
        return downloads.download_file_metrics(run, get_member(request), search)

    @extend_schema(summary="List a run's running tasks", responses=TaskSerializer(many=True))
    @action(detail=True)
    def tasks(self, request: Request, pk: str) -> Response:
        return _list_tasks(self, self.get_object().nodes.restrict(get_member(request)))

    @extend_schema(summary="Count a run's failed steps and rejected rows", responses=ErrorCountsSerializer)
    @action(detail=True)
    def errors(self, request: Request, pk: str) -> Response:
        run, member = self.get_object(), get_member(request)
        rejected, is_partial = count_rejects(run, member)
        results = ErrorCountSerializer([*count_failures(run, member), *rejected], many=True).data
        return Response({"results": results, "next": None, "is_partial": is_partial})


class LogViewSet(RunPartsViewSet):
    @extend_schema(
        summary="Read a run's log",
        description="`after` returns only later lines, for following a live run.",
        parameters=[LogQuerySerializer],
        responses=LogLineSerializer(many=True),
    )
    @action(detail=True)
    def log(self, request: Request, pk: str) -> Response:
        query = LogQuery(get_member(request), self.get_object(), request.query_params)
        lines: Any = query.lines.select_related("node")
        return self.get_paginated_response(LogLineSerializer(self.paginate_queryset(lines), many=True).data)

    @extend_schema(
        summary="Download a run's log", parameters=[LogQuerySerializer], responses={(200, "text/plain"): FILE}
    )
    @action(detail=True, url_path="log/download")
    def log_file(self, request: Request, pk: str) -> StreamingHttpResponse:
        return LogQuery(get_member(request), self.get_object(), request.query_params).download()


class TaskViewSet(viewsets.GenericViewSet[Node]):
    @extend_schema(summary="List the tenant's running tasks", responses=TaskSerializer(many=True))
    def list(self, request: Request) -> Response:
        return _list_tasks(self, Node.objects.restrict(get_member(request)))


def _list_tasks(view: viewsets.GenericViewSet[Any], nodes: QuerySet[Node]) -> Response:
    page = view.paginate_queryset(find_running(nodes)) or []
    tasks = [describe_task(node, show_host=view.request.user.is_superuser) for node in page]
    return view.get_paginated_response(TaskSerializer(tasks, many=True).data)


class ReloadSerializer(InputSerializer):
    step = serializers.CharField(
        required=False, help_text="Its path. Needed where several steps rejected rows."
    )


class RejectViewSet(RunPartsViewSet):
    @extend_schema(
        summary="List a run's rejected rows",
        parameters=[OffsetSerializer],
        responses=RejectSerializer(many=True),
    )
    @action(detail=True, pagination_class=None)
    def rejects(self, request: Request, pk: str) -> Response:
        run = self.get_object()
        get_member(request).require(Action.VIEW_OBJECTS, run)
        query = read(OffsetSerializer, request.query_params)
        offset, limit = query["offset"], query["limit"]
        parts = find_parts(run).restrict(get_member(request), Action.VIEW_OBJECTS)
        found = islice(read_rejects(parts, skip=offset), limit + 1)
        rows = [{"step": node.path, **asdict(reject)} for node, reject in found]
        return _respond_with_page(request, rows, offset, limit)

    @extend_schema(summary="Count a run's rejected rows by cause", responses=CauseSerializer(many=True))
    @action(detail=True, url_path="rejects/summary", pagination_class=None)
    def reject_summary(self, request: Request, pk: str) -> Response:
        causes = summarise_rejects(self.get_object(), member=get_member(request))
        return Response({"results": CauseSerializer(causes, many=True).data, "next": None})

    @extend_schema(
        summary="Load a step's rejected rows again", request=ReloadSerializer, responses={202: RunSerializer}
    )
    @action(detail=True, methods=["post"], url_path="rejects/reload")
    def reload(self, request: Request, pk: str) -> Response:
        run, member = self.get_object(), get_member(request)
        member.require(Action.RUN, run)
        nodes = run.nodes.restrict(member).filter(pk__in=find_parts(run).values("node"))
        if step := read(ReloadSerializer, request.data).get("step"):
            nodes = nodes.filter(path=step)
        if len(found := list(nodes[:20])) != 1:
            names = ", ".join(node.path for node in found)
            raise Invalid(f"Name one `step`: {names}." if found else "There are no such rejected rows.")
        return Response(RunSerializer(reload_rejects(member=member, node=found[0])).data, status=202)

    @extend_schema(summary="Download a run's rejected rows", responses={(200, "application/zip"): FILE})
    @action(detail=True, url_path="rejects/download")
    def download_rejects(self, request: Request, pk: str) -> HttpResponseBase:
        return downloads.download_rejects(self.get_object(), get_member(request))
