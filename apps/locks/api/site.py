"""Every tenant's locks in the site API."""

from drf_spectacular.utils import extend_schema
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.execution.actions.force_release import force_release
from apps.locks.api.serializers import LockSerializer
from apps.locks.models import Lock
from apps.locks.waits import find_holders
from apps.locks.web.filters import AllLocksFilterSet
from apps.permissions.api.base import SiteViewSet, with_tenant
from apps.permissions.members import act_as
from apps.ui import filters


class SiteLockFilterSet(AllLocksFilterSet):
    tenant = filters.ValueListFilter("node__run__tenant__slug", label="Tenant")


class SiteLockViewSet(SiteViewSet):
    queryset = Lock.objects.select_related("node__run__tenant")
    serializer_class = with_tenant(LockSerializer, "node.run.tenant.slug")
    filterset_class = SiteLockFilterSet

    @extend_schema(summary="List every tenant's held locks and their queues")
    def list(self, request: Request) -> Response:
        page = self.read_page()
        shown = self.serializer_class(page, many=True, context={"waits": find_holders(None, page)})
        return self.get_paginated_response(shown.data)

    @extend_schema(summary="Force the release of any tenant's lock", request=None, responses={204: None})
    @action(detail=True, methods=["post"])
    def release(self, request: Request, pk: str) -> Response:
        lock = self.get_object()
        force_release(member=act_as(self.admin, lock.node.run.tenant), lock=lock)
        return Response(status=204)
