"""How the API shows what a workflow waits for, and what it starts."""

from typing import Any

from rest_framework import serializers

from apps.execution.triggers.after.links import InputState, InputStatus, Link


class AwaitedSerializer(serializers.Serializer[InputStatus]):
    workflow = serializers.CharField(allow_null=True, help_text="Null for a table, or if you may not see it.")
    connection = serializers.CharField(allow_null=True)
    table = serializers.CharField(allow_null=True)
    table_id = serializers.CharField(allow_null=True, help_text="Its id under `tables/`, once it has one.")
    written_by = serializers.ListField(child=serializers.CharField())
    state = serializers.ChoiceField(InputState.choices)
    run = serializers.IntegerField(allow_null=True, help_text="The run that brought the data, or holds it.")
    arrived_at = serializers.DateTimeField(allow_null=True)
    warning = serializers.CharField()


class AfterSerializer(serializers.Serializer[Any]):
    summary = serializers.CharField(help_text="What it takes for the workflow to start.")
    inputs = AwaitedSerializer(many=True)


class StartedSerializer(serializers.Serializer[Link]):
    workflow = serializers.CharField()
    table = serializers.CharField(allow_null=True, help_text="The table that it waits for, if it names one.")
