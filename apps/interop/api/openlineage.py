"""The endpoints that receive OpenLineage events."""

import json
from typing import Any

from django.contrib.auth.models import AnonymousUser
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from apps.core.errors import Invalid
from apps.execution.triggers import webhook
from apps.execution.worker.openlineage import find_reporting_node
from apps.interop.openlineage.intake import accept_event, require_sender
from apps.nodes.models import Node
from apps.permissions.api.authentication import get_member
from apps.permissions.models import Member
from apps.workflows.api.views import open_body

MAX_MEGABYTES = 16
MAX_EVENTS = 1_000


class StepUser(AnonymousUser):
    """The request's user when a step's program authenticates with its key. It has no account."""

    @property
    def is_authenticated(self) -> Any:
        return True


class FailedEventSerializer(serializers.Serializer[Any]):
    index = serializers.IntegerField()
    reason = serializers.CharField()
    retriable = serializers.BooleanField()


class PartialBatchSerializer(serializers.Serializer[Any]):
    status = serializers.CharField()
    summary = serializers.DictField(child=serializers.IntegerField())
    failed_events = FailedEventSerializer(many=True)


class Intake(APIView):
    def perform_authentication(self, request: Request) -> None:
        """Accept a step's key as well as a token. No other endpoint accepts a step's key."""
        if node := find_reporting_node(request.headers.get("Authorization", "").partition(" ")[2].strip()):
            request.user, request.auth = StepUser(), node
        else:
            super().perform_authentication(request)

    def handle_exception(self, exc: Exception) -> Response:
        if isinstance(exc, webhook.TooLarge):
            return Response({"code": "too_large", "detail": str(exc)}, 413)
        return super().handle_exception(exc)

    def read(self, request: Request) -> tuple[Member | Node, Any]:
        sender = request.auth if isinstance(request.auth, Node) else get_member(request)
        require_sender(sender)
        too_large = webhook.TooLarge(f"A body may have {MAX_MEGABYTES} MB, decompressed. Send fewer events.")
        content = b"".join(webhook.unpack(open_body(request), MAX_MEGABYTES * webhook.MEGABYTE, too_large))
        try:
            return sender, json.loads(content)
        except (ValueError, RecursionError):
            raise Invalid(
                "The body is not JSON. If it is compressed, send `Content-Encoding: gzip`."
            ) from None


class EventIntake(Intake):
    @extend_schema(
        summary="Report an OpenLineage event",
        request={"application/json": OpenApiTypes.OBJECT},
        responses={200: OpenApiTypes.OBJECT},
    )
    def post(self, request: Request) -> Response:
        accept_event(*self.read(request))
        return Response({})


class BatchIntake(Intake):
    @extend_schema(
        summary="Report several OpenLineage events",
        request={"application/json": {"type": "array", "items": {"type": "object"}, "maxItems": MAX_EVENTS}},
        responses={204: None, 200: PartialBatchSerializer},
    )
    def post(self, request: Request) -> Response:
        """The response names each invalid event, and the other events are stored."""
        sender, events = self.read(request)
        if not isinstance(events, list):
            raise Invalid("A batch is a JSON array of events. Send a single one to /api/v1/lineage.")
        if len(events) > MAX_EVENTS:
            raise webhook.TooLarge(f"A batch may have {MAX_EVENTS:,} events. Send several batches.")
        failed = []
        for index, event in enumerate(events):
            try:
                accept_event(sender, event)
            except Invalid as error:
                failed.append({"index": index, "reason": str(error), "retriable": False})
        if not failed:
            return Response(status=204)
        summary = {"received": len(events), "successful": len(events) - len(failed), "failed": len(failed)}
        summary |= {"retriable": 0, "non_retriable": len(failed)}
        return Response({"status": "partial_success", "summary": summary, "failed_events": failed})
