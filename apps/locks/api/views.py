from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema
from rest_framework import viewsets
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.execution.actions.force_release import force_release
from apps.locks.api.serializers import LockSerializer
from apps.locks.models import Lock
from apps.locks.waits import find_holders
from apps.locks.web.filters import LockFilterSet
from apps.permissions.api.authentication import get_member


class LockViewSet(viewsets.GenericViewSet[Lock]):
    filterset_class = LockFilterSet
    lookup_value_regex = "[0-9]{1,18}"

    def get_queryset(self) -> QuerySet[Lock]:
        return Lock.objects.restrict(get_member(self.request), "view").select_related("node__run__workflow")

    @extend_schema(summary="List held locks and their queues", responses=LockSerializer(many=True))
    def list(self, request: Request) -> Response:
        page = self.paginate_queryset(self.filter_queryset(self.get_queryset())) or []
        waits = find_holders(get_member(request), page)
        return self.get_paginated_response(LockSerializer(page, many=True, context={"waits": waits}).data)

    @extend_schema(summary="Force a lock's release", request=None, responses={204: None})
    @action(detail=True, methods=["post"])
    def release(self, request: Request, pk: str) -> Response:
        force_release(member=get_member(request), lock=self.get_object())
        return Response(status=204)
