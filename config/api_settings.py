"""The settings that the API needs."""

REST_FRAMEWORK: dict[str, object] = {
    "DEFAULT_AUTHENTICATION_CLASSES": ["apps.permissions.api.authentication.BearerAuthentication"],
    "DEFAULT_PERMISSION_CLASSES": ["rest_framework.permissions.IsAuthenticated"],
    "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
    "DEFAULT_PARSER_CLASSES": ["apps.ui.api.base.JsonParser"],
    "DEFAULT_CONTENT_NEGOTIATION_CLASS": "apps.ui.api.base.AlwaysJson",
    "DEFAULT_FILTER_BACKENDS": ["django_filters.rest_framework.DjangoFilterBackend"],
    "DEFAULT_PAGINATION_CLASS": "apps.ui.api.base.Pagination",
    "DEFAULT_SCHEMA_CLASS": "apps.ui.api.schema.AutoSchema",
    "DEFAULT_THROTTLE_CLASSES": ["apps.portal.api.throttles.TokenThrottle"],
    "EXCEPTION_HANDLER": "apps.ui.api.base.present_error",
    "TEST_REQUEST_DEFAULT_FORMAT": "json",
}

SPECTACULAR_SETTINGS: dict[str, object] = {
    "TITLE": "Towpath API",
    "DESCRIPTION": "Send `Authorization: Bearer TOKEN`. A token acts as one user in one tenant.",
    "VERSION": "1",
    "SCHEMA_PATH_PREFIX": "/api/v1",
    "COMPONENT_SPLIT_REQUEST": True,
    # Choices stay beside their fields. As shared components, every `status` and `state` would need a name.
    "POSTPROCESSING_HOOKS": [],
    "ENUM_GENERATE_CHOICE_DESCRIPTION": False,
}
