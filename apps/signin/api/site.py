"""Site tokens in the site API."""

from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework import mixins
from rest_framework.request import Request
from rest_framework.response import Response

from apps.permissions.api.base import SiteViewSet
from apps.permissions.tokens import create_site_token, list_site_tokens, revoke_site_token
from apps.signin.api.views import AddTokenSerializer, NewTokenSerializer, TokenSerializer
from apps.ui.api.base import read


@extend_schema_view(list=extend_schema(summary="List every site admin's site tokens"))
class SiteTokenViewSet(mixins.ListModelMixin, SiteViewSet):
    queryset = list_site_tokens()
    serializer_class = TokenSerializer

    @extend_schema(
        summary="Make a site token", request=AddTokenSerializer, responses={201: NewTokenSerializer}
    )
    def create(self, request: Request) -> Response:
        body = read(AddTokenSerializer, request.data)
        token, text = create_site_token(by=self.admin, user=self.admin.user, **body)
        return Response(NewTokenSerializer({"token": token, "text": text}).data, status=201)

    @extend_schema(summary="Revoke a site token", responses={204: None})
    def destroy(self, request: Request, pk: str) -> Response:
        revoke_site_token(by=self.admin, token=self.get_object())
        return Response(status=204)
