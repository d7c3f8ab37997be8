"""The base classes of the site API, under /api/v1/site/."""

from typing import Any

from django.core.exceptions import PermissionDenied
from django.http import Http404
from rest_framework import viewsets
from rest_framework.exceptions import NotFound
from rest_framework.permissions import SAFE_METHODS
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from apps.permissions.actors import SiteAdmin
from apps.permissions.api.authentication import SiteAuthentication


class SiteView(APIView):
    """Lets only a site token in, and a read-only one only to read.

    Pass `self.admin` to a service as `by`. One that takes a member gets `act_as(self.admin, tenant)`.
    """

    authentication_classes = [SiteAuthentication]
    admin: SiteAdmin

    def check_throttles(self, request: Request) -> None:
        """Check the token after its call has been counted, and before any subclass's `initial` goes on."""
        super().check_throttles(request)
        if not isinstance(request.auth, SiteAdmin):
            raise PermissionDenied(
                "This is a tenant's token. A site admin can make a site token in the console, "
                "or with `towpath token add USER --site`."
            )
        if request.auth.read_only and request.method not in SAFE_METHODS:
            raise PermissionDenied("This token is read-only.")
        self.admin = request.auth

    def handle_exception(self, exc: Exception) -> Response:
        # The usual message speaks of a tenant, and of rows that are hidden.
        return super().handle_exception(
            NotFound("There is no such thing on this site.") if isinstance(exc, Http404) else exc
        )


class SiteViewSet(SiteView, viewsets.GenericViewSet[Any]):
    lookup_value_regex = "[0-9]{1,18}"
