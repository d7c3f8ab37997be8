from rest_framework import serializers

from apps.alerts.models import Channel, Delivery, Incident, Kind, Medium, Mute, Rule
from apps.ui.api.base import InputSerializer

KINDS = f"One of {', '.join(Kind.values)}."


class IncidentSerializer(serializers.ModelSerializer[Incident]):
    workflow = serializers.CharField(source="workflow.name")
    kind = serializers.CharField(help_text=KINDS)
    state = serializers.CharField(help_text="open or recovered.")
    is_muted = serializers.BooleanField()
    cause = serializers.CharField(help_text="While it is open, its run's error or warning.")

    class Meta:
        model = Incident
        fields = [
            *("id", "workflow", "type", "run", "kind", "state", "is_muted"),
            *("reason", "cause", "error_code", "opened_at", "closed_at", "recovery"),
        ]


class MuteSerializer(serializers.ModelSerializer[Mute]):
    workflow = serializers.CharField(source="workflow.name")

    class Meta:
        model = Mute
        fields = ["workflow", "kind", "until", "muted_by"]


class SaveMuteSerializer(InputSerializer):
    hours = serializers.IntegerField(help_text="0 ends the mute.")
    kind = serializers.CharField(required=False, allow_blank=True, help_text=f"{KINDS} Without it, all.")


class ChannelSerializer(serializers.ModelSerializer[Channel]):
    recipients = serializers.ListField(child=serializers.CharField())

    class Meta:
        model = Channel
        fields = ["id", "name", "medium", "recipients"]


class SaveChannelSerializer(InputSerializer):
    name = serializers.CharField(max_length=100)
    medium = serializers.ChoiceField(Medium.choices)
    recipients = serializers.ListField(child=serializers.CharField(), required=False)
    url = serializers.CharField(required=False, help_text="A secret: it is never given back.")


class RuleSerializer(serializers.ModelSerializer[Rule]):
    kinds = serializers.ListField(child=serializers.CharField())
    types = serializers.ListField(child=serializers.CharField())

    class Meta:
        model = Rule
        fields = ["id", "channel", "kinds", "types"]


class SaveRuleSerializer(InputSerializer):
    channel = serializers.IntegerField()
    kinds = serializers.ListField(child=serializers.CharField(help_text=KINDS), required=False)
    types = serializers.ListField(child=serializers.CharField(), required=False)


class DeliverySerializer(serializers.ModelSerializer[Delivery]):
    state = serializers.CharField(help_text="pending, sent or failed.")

    class Meta:
        model = Delivery
        fields = ["id", "channel", "subject", "is_test", "state", "attempts", "error", "created_at", "due_at"]
