"""The Ctrl-K search, in a tenant's API and in the site's."""

from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from apps.core.db.search import MAX_SEARCH_LENGTH, MAX_WORDS
from apps.permissions.api.authentication import get_member
from apps.permissions.api.base import SiteView
from apps.portal.web.search import SHOWN, Search
from apps.ui.api.base import InputSerializer, read


class WordsSerializer(InputSerializer):
    q = serializers.CharField(max_length=MAX_SEARCH_LENGTH, help_text=f"Up to {MAX_WORDS} words.")


class HitSerializer(serializers.Serializer[Any]):
    kind = serializers.CharField(help_text="workflow, run, table, connection or tenant")
    tenant = serializers.CharField(allow_null=True, help_text="The slug of the tenant that it is in.")
    title = serializers.CharField()
    detail = serializers.CharField(allow_blank=True)
    run = serializers.IntegerField(allow_null=True, help_text="A run's id.")
    url = serializers.CharField(help_text="The path of its page.")


class HitsSerializer(serializers.Serializer[Any]):
    results = HitSerializer(many=True, help_text=f"Up to {SHOWN} of each kind, the best first.")


def _respond(search: Search) -> Response:
    return Response({"results": [hit for section in search.find() for hit in section.describe()]})


class SearchView(APIView):
    @extend_schema(
        summary="Search workflows, runs, tables and connections",
        parameters=[WordsSerializer],
        responses=HitsSerializer,
    )
    def get(self, request: Request) -> Response:
        return _respond(Search(get_member(request), read(WordsSerializer, request.query_params)["q"]))


class SiteSearchView(SiteView):
    has_own_filters = True

    @extend_schema(summary="Search every tenant", parameters=[WordsSerializer], responses=HitsSerializer)
    def get(self, request: Request) -> Response:
        return _respond(Search(None, read(WordsSerializer, request.query_params)["q"], is_site_admin=True))
