"""The wizard in one call. The answers go through the forms of its pages, so the rules are the same."""

from collections.abc import Iterator
from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.exceptions import ValidationError
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from apps.connections.api.serializers import LogCheckSerializer
from apps.connections.models import Connection
from apps.engine.definition.children import MAX_CHILDREN
from apps.execution.worker import rpc_previews
from apps.permissions.actions import Action
from apps.permissions.api.authentication import get_member
from apps.permissions.models import Member
from apps.ui.api.base import InputSerializer, read
from apps.workflows.web.wizard import replicate
from apps.workflows.web.wizard.drafts import MAX_SOURCES, Draft, find_source_key
from apps.workflows.web.wizard.forms import STREAM_SCHEDULE, WorkflowForm
from apps.workflows.web.wizard.load_forms import LoadForm

KEYS_OF_FIELDS = {
    "connection": "into",
    "rule": "schedule",
    "schema": "replicate.schema",
    "table_prefix": "replicate.prefix",
    "slot": "replicate.slot",
    "publication": "replicate.publication",
}


class DraftSourceSerializer(InputSerializer):
    """What is left out is suggested, as on the wizard's pages."""

    name = serializers.CharField(max_length=1024, help_text="The table, path or stream.")
    options = serializers.DictField(required=False, help_text="A file's options, as beside `path` in YAML.")
    children = serializers.ListField(
        child=serializers.CharField(max_length=1024),
        required=False,
        max_length=MAX_CHILDREN,
        help_text="The arrays to load as child tables.",
    )
    target = serializers.CharField(required=False, help_text="By default, a name that is free.")
    mode = serializers.ChoiceField(["merge", "append", "replace"], required=False)
    key = serializers.ListField(child=serializers.CharField(), required=False)
    cursor = serializers.CharField(
        required=False,
        allow_blank=True,
        help_text="A column, `*` for changed files, `*state` for a tap's bookmark, or empty for every row.",
    )


class DraftReplicateSerializer(InputSerializer):
    """What is left out is suggested, as on the wizard's pages."""

    schemas = serializers.ListField(
        child=serializers.CharField(allow_blank=True),
        required=False,
        help_text="By default, the connection's own.",
    )
    schema = serializers.CharField(required=False, allow_blank=True, help_text="The schema of the copies.")
    prefix = serializers.CharField(source="table_prefix", required=False, allow_blank=True)
    deletes = serializers.ChoiceField(replicate.DELETES, required=False)
    changes = serializers.ChoiceField(
        replicate.CHANGES, required=False, help_text="With `log`, the schedule is every 5s by default."
    )
    publication = serializers.CharField(required=False, help_text="One that the database's owner has made.")
    slot = serializers.CharField(required=False, help_text="One that the database's owner has made.")
    allow_overwrite = serializers.BooleanField(
        default=False, help_text="Let the first run change the tables that `existing` lists."
    )

    def get_fields(self) -> dict[str, Any]:
        names = serializers.ListField(
            child=serializers.CharField(), required=False, help_text="Names or wildcards."
        )
        return {**super().get_fields(), "except": names}  # Python reserves the word.


class AskDraftSerializer(InputSerializer):
    connection = serializers.CharField(max_length=100, help_text="The connection to read.")
    sources = serializers.ListField(
        child=DraftSourceSerializer(), allow_empty=False, max_length=MAX_SOURCES, required=False
    )
    replicate = DraftReplicateSerializer(
        required=False, help_text="In place of `sources`, for a whole database."
    )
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


class UnreadableSerializer(serializers.Serializer[Any]):
    name = serializers.CharField()
    problem = serializers.CharField()


class DraftSerializer(serializers.Serializer[Any]):
    definition = serializers.CharField(help_text="The YAML, to be sent to `workflows/`.")
    new = make_names_field("The targets that the first run creates.")
    existing = make_names_field("The targets that already exist.")
    taken = TakenTargetSerializer(many=True, help_text="Targets that exist, or that another workflow writes.")
    replaced = make_names_field("The targets whose rows would be replaced.")
    repeated = make_names_field("The targets to which every run would add all rows again.")
    unreadable = UnreadableSerializer(many=True, help_text="The tables that the definition leaves out.")
    log = LogCheckSerializer(required=False, allow_null=True, help_text="Set with `changes: log`.")


class DraftDefinition(APIView):
    @extend_schema(
        summary="Write a definition, as the wizard does",
        request=AskDraftSerializer,
        responses=DraftSerializer,
    )
    def post(self, request: Request) -> Response:
        """A worker reads the source, to suggest what was left out. Nothing is saved."""
        member = get_member(request)
        member.require_any(Action.EDIT)
        body = read(AskDraftSerializer, request.data)
        if ("sources" in body) == ("replicate" in body):
            raise ValidationError({"sources": "Give either `sources` or `replicate`."})
        connection = _find_source(member, body.pop("connection"))
        if rule := body.pop("schedule", ""):
            body |= {"schedule": "other", "rule": rule}
        body["connection"] = into = body.pop("into")
        form = (_fill_replicate_form if "replicate" in body else _fill_load_form)(member, connection, body)
        if into not in form.usable:
            raise ValidationError({"into": "There is no such connection that you may write to."})
        if reason := form.explain_unusable(form.usable[into]):
            raise ValidationError({"into": reason})
        if not form.is_valid():
            raise ValidationError(dict(_list_errors(form)))
        return Response(form.review())


def _find_source(member: Member, name: str) -> Connection:
    connection = Connection.objects.restrict(member, Action.EDIT).filter(name=name).first()
    if connection is None or not find_source_key(connection):
        raise ValidationError({"connection": "There is no such connection that you may read."})
    return connection


def _fill_replicate_form(member: Member, connection: Connection, body: dict[str, Any]) -> WorkflowForm:
    if not replicate.can_replicate(connection):
        raise ValidationError({"connection": "Only a database can be replicated. Give `sources` instead."})
    if unused := sorted(body.keys() & {"max_error_percent", "diagnostics"}):
        raise ValidationError({unused[0]: "This goes with `sources`, not with `replicate`."})
    answers = body.pop("replicate")
    schemas = answers.pop("schemas", None)
    if schemas is None:
        schemas = replicate.suggest_schemas(rpc_previews.list_schemas(member=member, connection=connection))
    draft = Draft(connection.name, is_replicating=True, schemas=list(dict.fromkeys(schemas)))
    draft.exceptions = answers.pop("except", [])
    follows_log = answers.get("changes") == "log"
    draft.typed = ({"schedule": STREAM_SCHEDULE} if follows_log else {}) | body | answers
    form = replicate.ReplicateForm(member, draft, may_overwrite=answers["allow_overwrite"])
    if follows_log and not form.has_log:
        raise ValidationError({"replicate.changes": "Only the logs of PostgreSQL and MySQL can be followed."})
    if (names := sorted(answers.keys() & replicate.LOG_NAMES)) and not (follows_log and form.has_slots):
        raise ValidationError({f"replicate.{names[0]}": "This goes with `changes: log` from PostgreSQL."})
    return form


def _fill_load_form(member: Member, connection: Connection, body: dict[str, Any]) -> WorkflowForm:
    sources = {one.pop("name"): one for one in body["sources"]}
    if len(sources) < len(body.pop("sources")):
        raise ValidationError({"sources": "Name each source once."})
    draft = _preview_sources(member, connection, sources)
    draft.typed = body
    for table in LoadForm(member, draft).tables:
        given = {table.add_prefix(name): value for name, value in sources[table.source].items()}
        if sources[table.source].get("mode") == "replace":
            given.setdefault(table.add_prefix("cursor"), "")
        data = {name: value for name, value in table.data.items() if name != table.add_prefix("target")}
        draft.typed |= data | given
    LoadForm(member, draft).suggest_targets()
    return LoadForm(member, draft)


def _preview_sources(member: Member, connection: Connection, sources: dict[str, dict[str, Any]]) -> Draft:
    draft = Draft()
    draft.read_from(connection)
    draft.chosen = list(sources)
    draft.options = {source: answers.pop("options", {}) for source, answers in sources.items()}
    draft.children = {source: answers.pop("children", []) for source, answers in sources.items()}
    for source in sources:
        if problem := draft.preview(source, member=member, connection=connection)["problem"]:
            if not draft.is_unreadable(problem):
                raise ValidationError({f"sources.{source}": problem["message"]})
            draft.leave_out(source, problem["message"])
    if not draft.chosen:
        raise ValidationError({f"sources.{source}": why for source, why in draft.unreadable.items()})
    return draft


def _list_errors(form: WorkflowForm) -> Iterator[tuple[str, list[str]]]:
    for field, errors in form.errors.items():
        yield KEYS_OF_FIELDS.get(field, field), list(map(str, errors))
    for table in form.tables if isinstance(form, LoadForm) else ():
        for field, errors in table.errors.items():
            yield f"sources.{table.source}.{field}", list(map(str, errors))
