from typing import Any

from django.db.models import QuerySet
from django_filters import rest_framework as filters
from rest_framework import serializers, viewsets
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.execution.stopping import stop_run
from apps.nodes.serializers import LogLineSerializer, NodeSerializer
from apps.permissions.api import get_member
from apps.runs.models import Run
from apps.runs.serializers import RunSerializer
from apps.runs.status import Status


class RunFilterSet(filters.FilterSet):
    status = filters.MultipleChoiceFilter(choices=Status.choices, distinct=False)
    workflow = filters.CharFilter("workflow__name")


class LogQuerySerializer(serializers.Serializer[None]):
    after = serializers.IntegerField(min_value=0, max_value=2**63 - 1, default=0)


class RunViewSet(viewsets.ReadOnlyModelViewSet[Run]):
    serializer_class = RunSerializer
    filterset_class = RunFilterSet
    lookup_value_regex = "[0-9]{1,18}"

    def get_queryset(self) -> QuerySet[Run]:
        runs = Run.objects.restrict(get_member(self.request), "view")
        return runs.select_related("workflow", "version").defer("version__source", "trace")

    def filter_queryset(self, queryset: QuerySet[Run]) -> QuerySet[Run]:
        return queryset if self.detail else super().filter_queryset(queryset)

    @action(detail=True, methods=["post"])
    def stop(self, request: Request, pk: str) -> Response:
        return Response(RunSerializer(stop_run(member=get_member(request), run=self.get_object())).data)

    @action(detail=True, serializer_class=NodeSerializer)
    def nodes(self, request: Request, pk: str) -> Response:
        return self._list(self.get_object().nodes.all())

    @action(detail=True, serializer_class=LogLineSerializer)
    def log(self, request: Request, pk: str) -> Response:
        query = LogQuerySerializer(data=request.query_params)
        query.is_valid(raise_exception=True)
        return self._list(self.get_object().log.filter(pk__gt=query.data["after"]).select_related("node"))

    def _list(self, rows: QuerySet[Any]) -> Response:
        return self.get_paginated_response(self.get_serializer(self.paginate_queryset(rows), many=True).data)
