from typing import Any

from rest_framework import serializers

from apps.connections.credentials import MAX_CHARACTERS, list_parts
from apps.connections.models import Connection, Upload
from apps.engine.definition.base import NAME_PATTERN
from apps.ui.api.base import InputSerializer
from apps.workflows.api.serializers import AnswerSerializer

SHARED_WITH = "The remote agents that get its password or key. Only a site admin can change it."


class ConnectionSerializer(serializers.ModelSerializer[Connection]):
    url = serializers.CharField(source="display_url", help_text="Without its password.")
    agent = serializers.CharField(allow_blank=True, help_text="The one agent that reaches it, if any.")
    shared_with = serializers.ListField(child=serializers.CharField(), help_text=SHARED_WITH)
    via = serializers.CharField(source="options.via", default="", help_text="Its SSH bastion, if any.")
    has_password = serializers.BooleanField(source="sealed_secrets")
    parts = serializers.SerializerMethodField(help_text="The public parts, such as `ca_certificate`.")
    roles = serializers.SerializerMethodField(help_text="Null where every role may use it.")

    class Meta:
        model = Connection
        fields = (
            "name",
            "description",
            "url",
            "via",
            "agent",
            "shared_with",
            "has_password",
            "parts",
            "roles",
            "updated_at",
        )

    def get_parts(self, connection: Connection) -> dict[str, str]:
        options = connection.options
        return {part.name: options[part.name] for part in list_parts() if part.name in options}

    def get_roles(self, connection: Connection) -> list[str] | None:
        return sorted(role.name for role in connection.roles.all()) if connection.is_limited else None


class ChangeConnectionSerializer(AnswerSerializer):
    url = serializers.CharField(max_length=2000, required=False)
    password = serializers.CharField(max_length=2000, required=False, trim_whitespace=False, write_only=True)
    parts = serializers.DictField(
        child=serializers.CharField(max_length=MAX_CHARACTERS, allow_blank=True, trim_whitespace=False),
        required=False,
        write_only=True,
        help_text="Texts such as `ca_certificate`, `host_key` or `private_key`. An empty one is removed.",
    )
    via = serializers.CharField(
        max_length=2000, required=False, allow_blank=True, help_text="An SSH bastion: `ssh://user@host:22`."
    )
    agent = serializers.CharField(
        max_length=100, required=False, allow_blank=True, help_text="The one agent that reaches it, or empty."
    )
    shared_with = serializers.ListField(
        child=serializers.CharField(max_length=100), max_length=200, required=False, help_text=SHARED_WITH
    )
    description = serializers.CharField(max_length=200, required=False, allow_blank=True)
    roles = serializers.ListField(
        child=serializers.CharField(max_length=100),
        max_length=200,
        required=False,
        allow_null=True,
        help_text="For admins: limit it to these roles, or with null open it to all.",
    )

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        if "via" in attrs:
            attrs["parts"] = {**attrs.get("parts", {}), "via": attrs.pop("via")}
        return dict(super().validate(attrs))


class TryChangeSerializer(ChangeConnectionSerializer):
    description = roles = shared_with = watermarks = None  # type: ignore[assignment]


class TryAddressSerializer(TryChangeSerializer):
    url = serializers.CharField(max_length=2000)
    name = serializers.RegexField(
        NAME_PATTERN,
        max_length=100,
        default="untitled",
        help_text="By which an agent finds its own password.",
    )


class AddConnectionSerializer(ChangeConnectionSerializer):
    name = serializers.CharField(max_length=100)
    url = serializers.CharField(max_length=2000)


class LogRequirementSerializer(serializers.Serializer[Any]):
    problem = serializers.CharField()
    sql = serializers.CharField(allow_blank=True)
    advice = serializers.CharField(allow_blank=True, help_text="What SQL cannot do, such as a restart.")


class ComparedTableSerializer(serializers.Serializer[Any]):
    table = serializers.CharField()
    reason = serializers.CharField()


class LogCheckSerializer(serializers.Serializer[Any]):
    can_follow = serializers.BooleanField(help_text="Whether the source has all that `changes: log` needs.")
    requirements = LogRequirementSerializer(many=True, help_text="The settings and grants that it lacks.")
    sql = serializers.CharField(allow_blank=True, help_text="All of them, as a script for its owner.")
    compared = ComparedTableSerializer(many=True, help_text="The chosen tables that are compared instead.")


class ConnectionTestSerializer(serializers.Serializer[Any]):
    answer = serializers.CharField()
    log = LogCheckSerializer(allow_null=True, help_text="Only for PostgreSQL and MySQL.")


class NameSearchSerializer(InputSerializer):
    search = serializers.CharField(max_length=200, required=False, allow_blank=True)


class SourceListSerializer(serializers.Serializer[Any]):
    kind = serializers.CharField(
        allow_null=True, help_text="The key that takes a name: `table`, `path` or `stream`."
    )
    names = serializers.ListField(child=serializers.CharField())
    count = serializers.IntegerField(help_text="The number of matches, listed or not.")


class AskPreviewSerializer(InputSerializer):
    table = serializers.CharField(max_length=1024, required=False)
    path = serializers.CharField(max_length=1024, required=False)
    stream = serializers.CharField(max_length=1024, required=False)
    options = serializers.DictField(required=False, help_text="A file's options, as beside `path` in YAML.")


class PreviewColumnSerializer(serializers.Serializer[Any]):
    name = serializers.CharField()
    kind = serializers.CharField()
    type = serializers.CharField()


class PreviewRejectSerializer(serializers.Serializer[Any]):
    line = serializers.IntegerField(allow_null=True)
    reason = serializers.CharField()


class PreviewProblemSerializer(serializers.Serializer[Any]):
    code = serializers.CharField()
    message = serializers.CharField()
    options = serializers.ListField(child=serializers.CharField(), help_text="Options that could fix it.")
    is_transient = serializers.BooleanField(help_text="Whether it may pass by itself, as a lock does.")


class PreviewObjectSerializer(serializers.Serializer[Any]):
    name = serializers.CharField(help_text="As `flatten` takes it.")
    keys = serializers.ListField(child=serializers.CharField())


class PreviewArraySerializer(serializers.Serializer[Any]):
    name = serializers.CharField(help_text="As `array` takes it, under `children`.")
    has_objects = serializers.BooleanField(help_text="Whether its elements hold objects to flatten.")
    columns = PreviewColumnSerializer(many=True)
    rows = serializers.ListField(child=serializers.ListField(child=serializers.CharField(allow_null=True)))
    problem = serializers.CharField(allow_blank=True)


class PreviewSerializer(serializers.Serializer[Any]):
    columns = PreviewColumnSerializer(many=True)
    rows = serializers.ListField(child=serializers.ListField(child=serializers.CharField(allow_null=True)))
    row_count = serializers.IntegerField(allow_null=True, help_text="Set if a file was read to its end.")
    keys = serializers.ListField(child=serializers.ListField(child=serializers.CharField()))
    refers_to = serializers.ListField(child=serializers.CharField())
    rejected = serializers.IntegerField()
    rejects = PreviewRejectSerializer(many=True)
    settled = serializers.DictField(help_text="The options that were inferred from the file's values.")
    objects = PreviewObjectSerializer(many=True)
    arrays = PreviewArraySerializer(many=True)
    problem = PreviewProblemSerializer(allow_null=True)


class UploadSerializer(serializers.ModelSerializer[Upload]):
    connection = serializers.CharField(source="connection.name")

    class Meta:
        model = Upload
        fields = ("name", "connection", "size", "uploaded_by", "uploaded_at")


class AddUploadSerializer(InputSerializer):
    file = serializers.FileField()
    replace = serializers.BooleanField(default=False, help_text="Replace an upload of the same name.")
