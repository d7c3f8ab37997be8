"""Failures by cause, in the site API."""

from functools import partial
from typing import Any

from drf_spectacular.utils import extend_schema, inline_serializer
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from apps.health.causes import list_causes
from apps.health.restart_cause import make_confirmation, restart_batch
from apps.permissions.api.base import SiteView
from apps.permissions.members import act_as
from apps.ui.api.base import InputSerializer, read


class FailedRunSerializer(serializers.Serializer[Any]):
    id = serializers.IntegerField(allow_null=True, help_text="Null for an invalid definition.")
    tenant = serializers.CharField()
    workflow = serializers.CharField()
    error_code = serializers.CharField(allow_blank=True)
    error = serializers.CharField(allow_blank=True)


class FailureCauseSerializer(serializers.Serializer[Any]):
    id = serializers.CharField()
    summary = serializers.CharField()
    tenants = serializers.IntegerField(help_text="How many tenants have it.")
    runs = FailedRunSerializer(many=True)
    confirmation = serializers.CharField(
        allow_blank=True,
        help_text="Send it to restart these runs as they are now. Empty if no restart helps.",
    )


class RestartCauseSerializer(InputSerializer):
    confirmation = serializers.CharField(help_text="A cause's, or the one that the last call returned.")
    newest = serializers.BooleanField(default=False, help_text="Use each workflow's newest definition.")


class RestartOutcomeSerializer(serializers.Serializer[Any]):
    id = serializers.IntegerField()
    done = serializers.BooleanField()
    refusal = serializers.CharField(allow_blank=True)


class RestartBatchSerializer(serializers.Serializer[Any]):
    results = RestartOutcomeSerializer(many=True)
    remaining = serializers.IntegerField(help_text="How many runs this call did not reach.")
    confirmation = serializers.CharField(allow_blank=True, help_text="Send it to restart the remaining runs.")


class CausesView(SiteView):
    @extend_schema(
        summary="List all tenants' failures by cause",
        responses=inline_serializer("Causes", {"results": FailureCauseSerializer(many=True)}),
    )
    def get(self, request: Request) -> Response:
        causes = [{**one.describe(), "confirmation": make_confirmation(one)} for one in list_causes()]
        return Response({"results": causes})


class RestartCauseView(SiteView):
    @extend_schema(
        summary="Restart the runs of one cause",
        description="One call works for about two seconds. Call again while `remaining` is above 0.",
        request=RestartCauseSerializer,
        responses=RestartBatchSerializer,
    )
    def post(self, request: Request) -> Response:
        body = read(RestartCauseSerializer, request.data)
        batch = restart_batch(find_actor=partial(act_as, self.admin), **body)
        results = [one.describe("id") for one in batch.outcomes]
        return Response(
            {"results": results, "remaining": batch.remaining, "confirmation": batch.confirmation}
        )
