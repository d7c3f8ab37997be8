"""A run's rejected rows in the API."""

from dataclasses import asdict
from itertools import islice

from django.http import HttpResponseBase
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.urls import replace_query_param

from apps.execution.reloading import reload_rejects
from apps.nodes import downloads
from apps.nodes.api import RunPartsViewSet
from apps.nodes.rejects import find_parts, read_rejects, summarise_rejects
from apps.nodes.serializers import CauseSerializer, RejectSerializer
from apps.permissions.actions import Action
from apps.permissions.api import get_member
from apps.runs.serializers import (
    RunSerializer,
)
from apps.tenants.errors import Invalid
from apps.ui.api import InputSerializer, Pagination, read
from apps.ui.api_schema import FILE


class RejectQuerySerializer(serializers.Serializer[None]):
    offset = serializers.IntegerField(min_value=0, max_value=2**53, default=0)
    limit = serializers.IntegerField(
        min_value=1, max_value=Pagination.max_page_size, default=Pagination.page_size
    )


class ReloadSerializer(InputSerializer):
    step = serializers.CharField(
        required=False, help_text="Its path. Needed where several steps rejected rows."
    )


class RejectViewSet(RunPartsViewSet):
    @extend_schema(
        summary="List a run's rejected rows",
        parameters=[RejectQuerySerializer],
        responses=RejectSerializer(many=True),
    )
    @action(detail=True, pagination_class=None)
    def rejects(self, request: Request, pk: str) -> Response:
        run = self.get_object()
        get_member(request).require(Action.VIEW_OBJECTS, run)
        query = read(RejectQuerySerializer, request.query_params)
        offset, limit = query["offset"], query["limit"]
        parts = find_parts(run).restrict(get_member(request), Action.VIEW_OBJECTS)
        found = list(islice(read_rejects(parts, skip=offset), limit + 1))
        later = replace_query_param(request.build_absolute_uri(), "offset", offset + limit)
        results = [{"step": node.path, **asdict(reject)} for node, reject in found[:limit]]
        return Response({"results": results, "next": later if len(found) > limit else None})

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
