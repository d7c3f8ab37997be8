"""Provisioning in the site API."""

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from apps.ops.provision.changes import Change
from apps.ops.provision.inputs import RequestInputs
from apps.ops.provision.service import Result, provision
from apps.permissions.api.base import SiteView
from apps.ui.api.base import InputSerializer, read
from apps.workflows.keep_or_reset import ANSWERS


class ProvisionSerializer(InputSerializer):
    file = serializers.CharField(trim_whitespace=False, help_text="The text of the provisioning file.")
    secrets = serializers.DictField(
        child=serializers.CharField(trim_whitespace=False, allow_blank=True),
        required=False,
        help_text="The values of its `_env` and `_file` keys, by the name or path that they give.",
    )
    workflows = serializers.DictField(
        child=serializers.CharField(trim_whitespace=False),
        required=False,
        help_text="Definitions by path, such as `flows/nightly.yaml`. Without it, workflows are left alone.",
    )
    check = serializers.BooleanField(required=False, help_text="Return the difference, and save nothing.")
    prune = serializers.BooleanField(required=False, help_text="Remove what the file's lists leave out.")
    watermarks = serializers.ChoiceField(ANSWERS, required=False)


class ProvisionChangeSerializer(serializers.Serializer[Change]):
    tenant = serializers.CharField(help_text="Empty for a change to the whole site.")
    kind = serializers.CharField(help_text="Such as tenant, member or connection.")
    name = serializers.CharField()
    action = serializers.CharField(help_text="created, updated, removed, archived or restored.")
    details = serializers.ListField(child=serializers.CharField())
    difference = serializers.CharField(help_text="Of a workflow's text.")


class ProvisionResultSerializer(serializers.Serializer[Result]):
    is_saved = serializers.BooleanField()
    changes = ProvisionChangeSerializer(many=True)
    notes = serializers.ListField(child=serializers.CharField())


class ProvisionView(SiteView):
    @extend_schema(
        summary="Make tenants match a provisioning file",
        request=ProvisionSerializer,
        responses=ProvisionResultSerializer,
    )
    def post(self, request: Request) -> Response:
        """The server's own environment and files are never read."""
        body = read(ProvisionSerializer, request.data)
        inputs = RequestInputs(body.pop("secrets", {}), body.pop("workflows", None))
        result = provision(text=body.pop("file"), inputs=inputs, by=self.admin, **body)
        return Response(ProvisionResultSerializer(result).data)
