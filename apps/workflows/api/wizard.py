"""The wizard in one call. The answers go through the forms of its pages, so the rules are the same."""

from collections.abc import Iterator
from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.exceptions import ValidationError
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from apps.connections.models import Connection
from apps.permissions.actions import Action
from apps.permissions.api.authentication import get_member
from apps.permissions.models import Member
from apps.ui.api.base import InputSerializer, read
from apps.workflows.web.wizard.drafts import MAX_SOURCES, Draft, find_source_key
from apps.workflows.web.wizard.forms import LoadForm

KEYS_OF_FIELDS = {"connection": "into", "rule": "schedule"}


class DraftSourceSerializer(InputSerializer):
    """What is left out is suggested, as on the wizard's pages."""

    name = serializers.CharField(max_length=1024, help_text="The table, or the path.")
    options = serializers.DictField(required=False, help_text="A file's options, as beside `path` in YAML.")
    target = serializers.CharField(required=False, help_text="By default, a name that is free.")
    mode = serializers.ChoiceField(["merge", "append", "replace"], required=False)
    key = serializers.ListField(child=serializers.CharField(), required=False)
    cursor = serializers.CharField(
        required=False, allow_blank=True, help_text="A column, `*` for changed files, or empty for every row."
    )


class AskDraftSerializer(InputSerializer):
    connection = serializers.CharField(max_length=100, help_text="The connection to read.")
    sources = serializers.ListField(child=DraftSourceSerializer(), allow_empty=False, max_length=MAX_SOURCES)
    into = serializers.CharField(max_length=100, help_text="The connection to write.")
    name = serializers.CharField(required=False)
    type = serializers.CharField(required=False)
    schedule = serializers.CharField(required=False, help_text="An interval such as 6h, or cron.")
    max_error_percent = serializers.FloatField(required=False)
    diagnostics = serializers.BooleanField(required=False)


def make_names_field(help_text: str) -> serializers.ListField:
    return serializers.ListField(child=serializers.CharField(), help_text=help_text)


class TakenTargetSerializer(serializers.Serializer[Any]):
    target = serializers.CharField()
    mode = serializers.CharField()
    writers = make_names_field("The other workflows that write it.")


class DraftSerializer(serializers.Serializer[Any]):
    definition = serializers.CharField(help_text="The YAML, to be sent to `workflows/`.")
    new = make_names_field("The targets that the first run creates.")
    existing = make_names_field("The targets that already exist.")
    taken = TakenTargetSerializer(many=True, help_text="Targets that exist, or that another workflow writes.")
    replaced = make_names_field("The targets whose rows would be replaced.")
    repeated = make_names_field("The targets to which every run would add all rows again.")


class DraftDefinition(APIView):
    @extend_schema(
        summary="Write a definition, as the wizard does",
        request=AskDraftSerializer,
        responses=DraftSerializer,
    )
    def post(self, request: Request) -> Response:
        """A worker previews each source to suggest its mode, key and cursor. Nothing is saved."""
        member = get_member(request)
        member.require_any(Action.EDIT)
        body = read(AskDraftSerializer, request.data)
        sources = {one.pop("name"): one for one in body["sources"]}
        if len(sources) < len(body.pop("sources")):
            raise ValidationError({"sources": "Name each source once."})
        draft = _preview_sources(member, body.pop("connection"), sources)
        if rule := body.pop("schedule", ""):
            body |= {"schedule": "other", "rule": rule}
        draft.typed = {"connection": body.pop("into"), **body}
        for table in LoadForm(member, draft).tables:
            given = {table.add_prefix(name): value for name, value in sources[table.source].items()}
            if sources[table.source].get("mode") == "replace":
                given.setdefault(table.add_prefix("cursor"), "")
            data = {name: value for name, value in table.data.items() if name != table.add_prefix("target")}
            draft.typed |= data | given
        LoadForm(member, draft).suggest_targets()
        form = LoadForm(member, draft)
        if draft.typed["connection"] not in form.targets:
            raise ValidationError({"into": "There is no such connection that you may write to."})
        if not form.is_valid():
            raise ValidationError(dict(_list_errors(form)))
        return Response(form.review())


def _preview_sources(member: Member, name: str, sources: dict[str, dict[str, Any]]) -> Draft:
    connection = Connection.objects.restrict(member, Action.EDIT).filter(name=name).first()
    if connection is None or not (key := find_source_key(connection)):
        raise ValidationError({"connection": "There is no such connection that you may read."})
    options = {source: answers.pop("options", {}) for source, answers in sources.items()}
    draft = Draft(name, key, connection.address.is_web, list(sources), options)
    for source in sources:
        if problem := draft.preview(source, member=member, connection=connection)["problem"]:
            raise ValidationError({f"sources.{source}": problem["message"]})
    return draft


def _list_errors(form: LoadForm) -> Iterator[tuple[str, list[str]]]:
    for field, errors in form.errors.items():
        yield KEYS_OF_FIELDS.get(field, field), list(map(str, errors))
    for table in form.tables:
        for field, errors in table.errors.items():
            yield f"sources.{table.source}.{field}", list(map(str, errors))
