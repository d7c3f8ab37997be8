"""Generates each endpoint's part of the OpenAPI description."""

from typing import Any

from django import forms
from drf_spectacular import openapi
from drf_spectacular.extensions import OpenApiAuthenticationExtension
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter, OpenApiResponse
from rest_framework import serializers

from apps.ui.api.base import InputSerializer, Pagination

FILE = OpenApiResponse(OpenApiTypes.BINARY, "A file to save.")
IDEMPOTENCY_KEY = OpenApiParameter(
    "Idempotency-Key",
    {"type": "string", "minLength": 1, "maxLength": 200},
    "header",
    description="Your name for this request. Sent again within 7 days, it returns the same run.",
)
ERRORS = {
    "400": "The request is wrong, and repeating it would not help.",
    "401": "The token is missing, unknown or expired.",
    "403": "Your role or token may not do this.",
    "404": "There is no such thing in this tenant, or you may not see it.",
    "409": "The request is valid, but conflicts with the current state.",
    "413": "The body is too large.",
    "415": "The body is of a type that this call does not read.",
    "429": "Too many calls. Wait for `Retry-After` seconds.",
    "default": "Any other error.",
}
BODY_ERRORS = ("413", "415")
# A subclass comes before its base.
FORM_TYPES: dict[type[forms.Field], dict[str, str]] = {
    forms.FloatField: {"type": "number"},
    forms.IntegerField: {"type": "integer"},
    forms.DateField: {"type": "string", "format": "date"},
    forms.BooleanField: {"type": "boolean"},
}


class ProblemSerializer(serializers.Serializer[Any]):
    message = serializers.CharField()
    field = serializers.CharField(required=False)
    line = serializers.IntegerField(required=False, allow_null=True, help_text="In a definition.")


class ErrorSerializer(serializers.Serializer[Any]):
    code = serializers.CharField(help_text="For programs.")
    detail = serializers.CharField(help_text="For people: the cause, and what to try.")
    problems = ProblemSerializer(many=True, required=False)


class BearerScheme(OpenApiAuthenticationExtension):  # type: ignore[no-untyped-call]
    target_class = "apps.permissions.api.authentication.BearerAuthentication"
    name = ["token", "tenant"]

    def get_security_definition(self, auto_schema: Any) -> list[dict[str, str]]:
        about = "With a site token, the slug of the tenant to act in."
        return [
            {"type": "http", "scheme": "bearer"},
            {"type": "apiKey", "in": "header", "name": "Towpath-Tenant", "description": about},
        ]

    def get_security_requirement(self, auto_schema: Any) -> list[dict[str, list[str]]]:
        return [{"token": []}, {"siteToken": [], "tenant": []}]


class SiteScheme(OpenApiAuthenticationExtension):  # type: ignore[no-untyped-call]
    target_class = "apps.permissions.api.authentication.SiteAuthentication"
    name = "siteToken"

    def get_security_definition(self, auto_schema: Any) -> dict[str, str]:
        return {"type": "http", "scheme": "bearer", "description": "A site admin's site token."}


def describe_form(form: type[forms.Form]) -> list[OpenApiParameter]:
    return [
        OpenApiParameter(name, _describe_field(field), description=str(field.help_text))
        for name, field in form.base_fields.items()
    ]


def describe_filters(filterset: Any) -> list[OpenApiParameter]:
    found = []
    for name, one in filterset.base_filters.items():
        kind, label = getattr(one, "kind", ""), str(one.extra.get("placeholder") or one.label or "")
        if hasattr(one, "make_end"):
            for end in "from", "to":
                about = f"{label}, {end}. {type(one).__doc__}"
                found.append(
                    OpenApiParameter(f"{name}_{end}", _describe_field(one.make_end()), description=about)
                )
            continue
        schema: dict[str, Any]
        if kind == "values":
            schema = {"type": "array", "items": _describe_field(one.extra["each"])}
            label += ". Repeat it to find any of several."
        elif kind == "sort":
            schema = {"type": "string"}
            label = f"Keys with commas between, and `-` for descending: {', '.join(one.keys)}."
        else:
            schema = {"type": "boolean"} if kind == "switch" else _describe_field(one.field_class)
        found.append(OpenApiParameter(name, schema, description=label))
    return found


def _describe_field(field: Any) -> dict[str, Any]:
    if isinstance(field, forms.ChoiceField):
        choices: Any = field.choices
        return {"type": "string", "enum": [value for value, _ in choices]}
    kind = field if isinstance(field, type) else type(field)
    return dict(next((one for base, one in FORM_TYPES.items() if issubclass(kind, base)), {"type": "string"}))


class AutoSchema(openapi.AutoSchema):
    """Adds what all endpoints share, so that each states only what is its own."""

    def get_override_parameters(self) -> list[Any]:
        filterset = getattr(self.view, "filterset_class", None)
        return describe_filters(filterset) if filterset and getattr(self.view, "action", "") == "list" else []

    def _get_filter_parameters(self) -> list[Any]:
        return []  # The default needs a queryset, which needs a member.

    def _get_paginator(self) -> Pagination:
        return Pagination()  # A list that always fits on one page has the same shape.

    def _get_pagination_parameters(self) -> Any:
        if getattr(self.view, "pagination_class", None) is None:
            return []
        return super()._get_pagination_parameters()  # type: ignore[no-untyped-call]

    def _resolve_path_parameters(self, variables: Any) -> Any:
        parameters = super()._resolve_path_parameters(variables)  # type: ignore[no-untyped-call]
        for parameter in parameters:
            if parameter["schema"].get("pattern", "").startswith("^[0-9]{"):
                parameter["schema"] = {"type": "integer", "minimum": 1}
        return parameters

    def _map_basic_serializer(self, serializer: Any, direction: Any) -> Any:
        schema = super()._map_basic_serializer(serializer, direction)  # type: ignore[no-untyped-call]
        if isinstance(serializer, InputSerializer):
            schema["additionalProperties"] = False
        elif direction == "response" and isinstance(serializer, serializers.ModelSerializer):
            # A column that may be blank is still in every response.
            model: Any = serializer.Meta.model
            columns = {field.name for field in model._meta.fields}
            schema["required"] = sorted({*schema.get("required", ()), *columns & set(schema["properties"])})
        return schema

    def _get_response_bodies(self, direction: Any = "response") -> Any:
        responses = super()._get_response_bodies(direction)
        content = {"application/json": {"schema": self.resolve_serializer(ErrorSerializer, direction).ref}}
        for status, description in ERRORS.items():
            if status not in BODY_ERRORS or self.method in ("POST", "PUT", "PATCH"):
                responses.setdefault(status, {"description": description, "content": content})
        responses["429"]["headers"] = {"Retry-After": {"schema": {"type": "integer"}, "required": True}}
        return responses

    def get_summary(self) -> str | None:
        """Return the docstring's first sentence, since the reference lists calls by their summaries."""
        return super().get_description().partition(". ")[0].removesuffix(".") or None

    def get_operation_id(self) -> str:
        return super().get_operation_id().replace(".", "_")
