"""The base classes of the site API, under /api/v1/site/."""

from collections.abc import Sequence
from typing import Any

from django.core.exceptions import PermissionDenied
from django.http import Http404
from rest_framework import serializers, viewsets
from rest_framework.exceptions import NotFound
from rest_framework.permissions import SAFE_METHODS
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from apps.core.errors import Invalid
from apps.permissions.actors import SiteAdmin
from apps.permissions.api.authentication import TENANT_HEADER, SiteAuthentication
from apps.tenants.models import Tenant
from apps.ui.api.base import PAGE_PARAMETERS


class SiteView(APIView):
    """Lets only a site token in, and a read-only one only to read.

    Pass `self.admin` to a service as `by`. One that takes a member gets `act_as(self.admin, tenant)`.
    """

    authentication_classes = [SiteAuthentication]
    admin: SiteAdmin
    has_own_filters = False  # It reads and checks its query itself, without `filterset_class`.

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        """Refuse a call that names a tenant in a way that would be ignored, since it would act on all."""
        super().initial(request, *args, **kwargs)
        if request.headers.get(TENANT_HEADER, "").strip():
            raise Invalid(
                f"A call under site/ is about the whole site, so it takes no {TENANT_HEADER} header. "
                "Leave out site/ to act in that tenant, or narrow a list with ?tenant=SLUG."
            )
        if self.has_own_filters or self._find_filterset():
            self.check_tenants(request.query_params.getlist("tenant"))
        elif unknown := [key for key in request.query_params if key not in PAGE_PARAMETERS]:
            raise Invalid(f"This call has no filters. Leave `{unknown[0][:60]}` out of its query.")

    def check_tenants(self, slugs: Sequence[str]) -> None:
        """An empty slug would find every tenant's rows, and a mistyped one would look healthy."""
        require_tenants(slugs)

    def _find_filterset(self) -> Any:
        return getattr(self, "filterset_class", None) if getattr(self, "action", "") == "list" else None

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

    def filter_queryset(self, queryset: Any) -> Any:
        """Refuse an unknown filter, since a mistyped `tenant` would find every tenant's rows."""
        if (filterset := self._find_filterset()) is None:
            return queryset
        return filterset(self.request.query_params, queryset).require_rows(also_known=PAGE_PARAMETERS)

    def handle_exception(self, exc: Exception) -> Response:
        # The usual message speaks of a tenant, and of rows that are hidden.
        return super().handle_exception(
            NotFound("There is no such thing on this site.") if isinstance(exc, Http404) else exc
        )


class SiteViewSet(SiteView, viewsets.GenericViewSet[Any]):
    lookup_value_regex = "[0-9]{1,18}"

    def read_page(self) -> Sequence[Any]:
        return self.paginate_queryset(self.filter_queryset(self.get_queryset())) or []


def with_tenant(serializer: Any, source: str = "tenant.slug") -> Any:
    """Return a serializer that is the tenant API's, with the slug of the row's tenant in front."""
    more: dict[str, Any] = {"tenant": serializers.CharField(source=source)}
    if meta := getattr(serializer, "Meta", None):
        more["Meta"] = type("Meta", (meta,), {"fields": ["tenant", *meta.fields]})
    return type(f"Site{serializer.__name__}", (serializer,), more)


def require_tenants(slugs: Sequence[str]) -> list[Tenant]:
    """Return the tenants that a request names."""
    found = Tenant.objects.in_bulk([slug for slug in slugs if "\0" not in slug], field_name="slug")
    if unknown := [slug for slug in slugs if slug not in found]:
        raise Invalid(f"There is no tenant named “{unknown[0][:60]}”. site/tenants/ lists their slugs.")
    return list(found.values())
