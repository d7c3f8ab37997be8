"""The settings that the pages need. Nothing here imports Django, so that config/settings.py can read it."""

# Unfold comes before the admin, whose templates it replaces.
INSTALLED_APPS = [
    "apps.ui",
    "unfold.apps.BasicAppConfig",
    "django.contrib.admin",
    "django_filters",
    "django_tables2",
]

# These go after Django's session, authentication and message middleware.
MIDDLEWARE = ["apps.portal.middleware.tenant.TenantMiddleware"]

CONTEXT_PROCESSORS = [
    "django.template.context_processors.request",
    "django.contrib.auth.context_processors.auth",
    "django.contrib.messages.context_processors.messages",
    "apps.portal.web.switcher.switcher",
]

LOGIN_URL = "account_login"
LOGIN_REDIRECT_URL = "home"
LOGOUT_REDIRECT_URL = "account_login"

UNFOLD = {
    "SITE_TITLE": "Towpath",
    "SITE_HEADER": "Towpath",
    "SHOW_HISTORY": False,
    "SHOW_VIEW_ON_SITE": False,
    "BORDER_RADIUS": "6px",
    "COLORS": {
        "primary": {
            "50": "#eef4ff",
            "100": "#dfe9fd",
            "200": "#c3d6fb",
            "300": "#9dbcf7",
            "400": "#7aa2f2",
            "500": "#5585e8",
            "600": "#2f5fcf",
            "700": "#274eab",
            "800": "#234189",
            "900": "#20386d",
            "950": "#162343",
        },
    },
}
