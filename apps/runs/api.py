from dataclasses import asdict
from itertools import islice
from typing import Any

from django.db.models import QuerySet
from django_filters import rest_framework as filters
from rest_framework import serializers, viewsets
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.urls import replace_query_param

from apps.execution.reloading import reload_rejects
from apps.execution.stopping import stop_run
from apps.nodes.rejects import find_parts, read_rejects, summarise_rejects
from apps.nodes.serializers import CauseSerializer, LogLineSerializer, NodeSerializer
from apps.permissions.actions import Action
from apps.permissions.api import get_member
from apps.runs.models import Run
from apps.runs.serializers import RunSerializer
from apps.runs.status import Status
from apps.tenants.errors import Invalid
from apps.ui.api import InputSerializer, Pagination, read


class RunFilterSet(filters.FilterSet):  # type: ignore[misc]
    status = filters.MultipleChoiceFilter(choices=Status.choices, distinct=False)
    workflow = filters.CharFilter("workflow__name")


class LogQuerySerializer(serializers.Serializer[None]):
    after = serializers.IntegerField(min_value=0, max_value=2**63 - 1, default=0)


class RejectQuerySerializer(serializers.Serializer[None]):
    offset = serializers.IntegerField(min_value=0, default=0)
    limit = serializers.IntegerField(
        min_value=1, max_value=Pagination.max_page_size, default=Pagination.page_size
    )


class ReloadSerializer(InputSerializer):
    step = serializers.CharField(
        required=False, help_text="Its path. Needed where several steps rejected rows."
    )


class RunViewSet(viewsets.ReadOnlyModelViewSet[Run]):
    serializer_class = RunSerializer
    filterset_class = RunFilterSet
    lookup_value_regex = "[0-9]{1,18}"

    def get_queryset(self) -> QuerySet[Run]:
        runs = Run.objects.restrict(get_member(self.request), "view")
        return runs.select_related("workflow", "version").defer("version__source", "trace")

    def filter_queryset(self, queryset: Any) -> Any:
        return queryset if self.detail else super().filter_queryset(queryset.history())

    @action(detail=True, methods=["post"])
    def stop(self, request: Request, pk: str) -> Response:
        return Response(RunSerializer(stop_run(member=get_member(request), run=self.get_object())).data)

    @action(detail=True, serializer_class=NodeSerializer)
    def nodes(self, request: Request, pk: str) -> Response:
        return self._list(self.get_object().nodes.all())

    @action(detail=True, serializer_class=LogLineSerializer)
    def log(self, request: Request, pk: str) -> Response:
        after = read(LogQuerySerializer, request.query_params)["after"]
        return self._list(self.get_object().log.filter(pk__gt=after).select_related("node"))

    @action(detail=True)
    def rejects(self, request: Request, pk: str) -> Response:
        run = self.get_object()
        get_member(request).require(Action.VIEW_OBJECTS, run)
        query = read(RejectQuerySerializer, request.query_params)
        offset, limit = query["offset"], query["limit"]
        found = list(islice(read_rejects(find_parts(run), skip=offset), limit + 1))
        later = replace_query_param(request.build_absolute_uri(), "offset", offset + limit)
        results = [{"step": node.path, **asdict(reject)} for node, reject in found[:limit]]
        return Response({"results": results, "next": later if len(found) > limit else None})

    @action(detail=True, url_path="rejects/summary")
    def reject_summary(self, request: Request, pk: str) -> Response:
        return Response(
            {"results": CauseSerializer(summarise_rejects(self.get_object()), many=True).data, "next": None}
        )

    @action(detail=True, methods=["post"], url_path="rejects/reload")
    def reload(self, request: Request, pk: str) -> Response:
        run, member = self.get_object(), get_member(request)
        member.require(Action.RUN, run)
        nodes = run.nodes.filter(pk__in=find_parts(run).values("node"))
        if step := read(ReloadSerializer, request.data).get("step"):
            nodes = nodes.filter(path=step)
        if len(found := list(nodes[:20])) != 1:
            names = ", ".join(node.path for node in found)
            raise Invalid(f"Name one `step`: {names}." if found else "There are no such rejected rows.")
        return Response(RunSerializer(reload_rejects(member=member, node=found[0])).data, status=202)

    def _list(self, rows: QuerySet[Any]) -> Response:
        return self.get_paginated_response(self.get_serializer(self.paginate_queryset(rows), many=True).data)
