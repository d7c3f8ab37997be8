"""Settings. What a site may change comes from the environment: see docs/operations.md."""

import os
from pathlib import Path
from urllib.parse import urlsplit

import django_stubs_ext
import environ
from django.conf import global_settings

from config.environment import SQLITE, parse_database_url, read_file_storage, read_programs, read_seconds
from config.keys import read_encryption_keys, read_keys
from config.logs import configure_logging
from config.redis_url import read_redis_url
from config.site import read_mail, read_providers, read_proxies, read_site_url

# Lets annotations such as ModelAdmin[Run] be evaluated at run time.
django_stubs_ext.monkeypatch()

env = environ.Env()

# Files

BASE_DIR = Path(__file__).resolve().parents[1]
TOWPATH_HOME = Path(env.str("TOWPATH_HOME", "") or "~/.towpath").expanduser().resolve()
# All that tenants must never reach is in one folder, so that their data may sit beside it.
TOWPATH_PRIVATE = TOWPATH_HOME / "private"
TOWPATH_PRIVATE.mkdir(mode=0o700, parents=True, exist_ok=True)
TOWPATH_PRIVATE_PATHS = [TOWPATH_PRIVATE]

MEDIA_ROOT, _storage = read_file_storage(TOWPATH_PRIVATE / "files")
TOWPATH_PRIVATE_PATHS.append(MEDIA_ROOT)
STORAGES = {**global_settings.STORAGES, "default": _storage}

STATIC_URL = "/static/"
STATICFILES_DIRS = [BASE_DIR / "static"]
# Static files are served from where they are installed, so there is no collectstatic step.
WHITENOISE_USE_FINDERS = True

# Keys

SECRET_KEY = os.environ.get("SECRET_KEY") or read_keys("SECRET_KEY", TOWPATH_PRIVATE / "secret_key", 48)[0]
TOWPATH_ENCRYPTION_KEYS = read_encryption_keys(TOWPATH_PRIVATE / "encryption_keys")
# What `towpath keys rotate` encrypts again: a model, and a text field or one key of a JSON field.
TOWPATH_SEALED_FIELDS = [
    ("alerts.Channel", "sealed_url"),
    ("cdc.Subscription", "sealed_secrets"),
    ("connections.Connection", "sealed_secrets"),
    ("connections.MaskKey", "sealed_key"),
    ("connections.OAuthGrant", "sealed_tokens"),
    ("mfa.Authenticator", "data__secret"),
    ("mfa.Authenticator", "data__seed"),
]

# Database and broker

_database_url = env.str("DATABASE_URL", "")
TOWPATH_REDIS_URL = env.str("REDIS_URL", "")
TOWPATH_REDIS_OPTIONS = read_redis_url(TOWPATH_REDIS_URL)
TOWPATH_PORTAL_URLS = [url for url in (_database_url, TOWPATH_REDIS_URL) if url]

if _database_url:
    _database = parse_database_url(_database_url)
else:
    _database = {"ENGINE": SQLITE, "NAME": TOWPATH_PRIVATE / "towpath.sqlite3"}

if _database["ENGINE"] == SQLITE:
    # Without all three, processes that write at the same moment get "database is locked".
    _database["OPTIONS"] = {
        "init_command": "PRAGMA journal_mode=WAL",
        "transaction_mode": "IMMEDIATE",
        "timeout": 20,
    }
    _file = Path(_database["NAME"]).resolve()
    TOWPATH_PRIVATE_PATHS += [Path(f"{_file}{suffix}") for suffix in ("", "-wal", "-shm", "-journal")]

DATABASES = {"default": {"CONN_MAX_AGE": 600, "CONN_HEALTH_CHECKS": True, **_database}}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

TOWPATH_LEASE_SECONDS = read_seconds("TOWPATH_LEASE_SECONDS", 20.0)
TOWPATH_TICK_SECONDS = read_seconds("TOWPATH_TICK_SECONDS", 1.0)
TOWPATH_HEARTBEAT_URL = env.str("TOWPATH_HEARTBEAT_URL", "").strip()
TOWPATH_IDLE_SECONDS = read_seconds("TOWPATH_IDLE_SECONDS", 60.0)
TOWPATH_SHUTDOWN_SECONDS = read_seconds("TOWPATH_SHUTDOWN_SECONDS", 8.0)

# Unless the site says otherwise the file is in the private folder, where no tenant's step can write.
_programs_file = Path(env.str("TOWPATH_PROGRAMS_FILE", "") or TOWPATH_PRIVATE / "programs.toml").resolve()
TOWPATH_PRIVATE_PATHS.append(_programs_file)
TOWPATH_PROGRAMS = read_programs(_programs_file, required=bool(env.str("TOWPATH_PROGRAMS_FILE", "")))

# The web site

DEBUG = env.bool("TOWPATH_DEBUG", False)
ALLOWED_HOSTS = ["localhost", "127.0.0.1", "[::1]", *env.list("TOWPATH_ALLOWED_HOSTS", default=[])]

TOWPATH_URL = read_site_url()
if _host := urlsplit(TOWPATH_URL).hostname:
    ALLOWED_HOSTS.append(_host)

TOWPATH_TRUSTED_PROXIES = read_proxies(TOWPATH_URL)
# The first middleware removes this header unless a trusted proxy sent it.
SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")

if TOWPATH_URL.startswith("https:"):
    SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = SECURE_SSL_REDIRECT = True
    SECURE_REDIRECT_EXEMPT = ["^healthz$", "^agent/"]  # The agents' API says why it refuses plain HTTP.
    SECURE_HSTS_SECONDS = 365 * 24 * 3600
    SECURE_HSTS_INCLUDE_SUBDOMAINS = True
    # Joining the browsers' preload list binds a whole domain, which is for its owner to decide.
    SILENCED_SYSTEM_CHECKS = ["security.W021"]

TOWPATH_MAIL = read_mail(TOWPATH_URL)
globals().update(TOWPATH_MAIL)

ROOT_URLCONF = "config.urls"
WSGI_APPLICATION = "config.wsgi.application"
USE_I18N = False
USE_TZ = True
TIME_ZONE = "UTC"

# Every process imports these. apps.ui, DRF, django-filter and django-tables2 work without being listed, so
# they are left out, and only a process that serves pages loads them.
INSTALLED_APPS = [
    "apps.ops",
    "apps.portal",
    "apps.signin",
    "apps.health",
    "apps.monitoring",
    "apps.interop",
    "apps.agents",
    "apps.execution",
    "apps.exports",
    "apps.cdc",
    "apps.locks",
    "apps.verification",
    "apps.nodes",
    "apps.runs",
    "apps.workflows",
    "apps.alerts",
    "apps.connections",
    "apps.permissions",
    "apps.tenants",
    "apps.storage",
    "unfold.apps.BasicAppConfig",  # before the admin, whose templates it replaces
    "django.contrib.admin.apps.SimpleAdminConfig",  # apps.ui.sites imports each admin.py when URLs are needed
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.humanize",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "django.forms",
    "allauth",
    "allauth.account",
    "allauth.mfa",
    "allauth.socialaccount",
    "axes",
    "drf_spectacular",
    "drf_spectacular_sidecar",
]

TOWPATH_SILENT_HOURS = env.float("TOWPATH_SILENT_HOURS", 12)

MIDDLEWARE = [
    "apps.portal.web.middleware.proxies.TrustedProxies",
    "django.middleware.security.SecurityMiddleware",
    "apps.portal.web.middleware.api_errors.ApiErrorMiddleware",
    "apps.portal.web.middleware.security_headers.SecurityHeaders",
    "apps.portal.web.middleware.outages.OutageMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "apps.portal.web.middleware.polls.PollMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "allauth.account.middleware.AccountMiddleware",
    "axes.middleware.AxesMiddleware",
    "apps.portal.web.middleware.tenant.TenantMiddleware",
    "apps.portal.web.middleware.rpc.RpcMiddleware",
]

TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [BASE_DIR / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
                "apps.portal.web.switcher.switcher",
            ],
            "libraries": {"ui": "apps.ui.templatetags.ui"},
        },
    }
]
# The default renderer would not look in DIRS for a widget's template.
FORM_RENDERER = "django.forms.renderers.TemplatesSetting"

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

# Signing in

SESSION_ENGINE = "apps.signin.sessions"
AUTHENTICATION_BACKENDS = ["axes.backends.AxesStandaloneBackend", "apps.signin.sessions.UserBackend"]
CACHES = {
    "default": {
        "BACKEND": "django.core.cache.backends.db.DatabaseCache",
        "LOCATION": "signin_cacheentry",
        # Past this Django drops live entries, and with them the count of someone's guesses.
        "OPTIONS": {"MAX_ENTRIES": 200_000},
    }
}
# axes stops one address from guessing at one account. allauth's wider limits stop many addresses from
# guessing at one account, and one address from guessing at many.
AXES_FAILURE_LIMIT = 5
AXES_COOLOFF_TIME = 0.25
AXES_LOCKOUT_PARAMETERS = [["username", "ip_address"]]
AXES_RESET_ON_SUCCESS = True
AXES_RESET_COOL_OFF_ON_FAILURE_DURING_LOCKOUT = False
AXES_LOCKOUT_CALLABLE = "apps.signin.web.adapters.lock_out"
AXES_DISABLE_ACCESS_LOG = True
AXES_ENABLE_ADMIN = False
ACCOUNT_RATE_LIMITS = {
    "login_failed": "30/5m/ip,10/15m/key",
    "reset_password": "10/15m/ip,3/15m/key",
    "change_address": "5/h/user,5/h/key",
}
ACCOUNT_ADAPTER = "apps.signin.web.adapters.AccountAdapter"
ACCOUNT_EMAIL_VERIFICATION = "none"
ACCOUNT_SESSION_REMEMBER = True
PASSWORD_RESET_TIMEOUT = 3600
MFA_ADAPTER = "apps.signin.web.adapters.MFAAdapter"
MFA_TOTP_ISSUER = "Towpath"
MFA_TOTP_TOLERANCE = 1
MFA_RECOVERY_CODES_SHOW_ONCE = True
SOCIALACCOUNT_ADAPTER = "apps.signin.web.adapters.ProviderAdapter"
SOCIALACCOUNT_PROVIDERS = read_providers()
# It brings an HTTP client, which would slow the start of every command on a site with no provider.
INSTALLED_APPS += [f"allauth.socialaccount.providers.{name}" for name in SOCIALACCOUNT_PROVIDERS]

AUTH_PASSWORD_VALIDATORS = [
    {"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator"},
    {"NAME": "django.contrib.auth.password_validation.CommonPasswordValidator"},
]

LOGIN_URL = LOGOUT_REDIRECT_URL = "account_login"
LOGIN_REDIRECT_URL = "home"

# The API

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
    "DESCRIPTION": "Send `Authorization: Bearer TOKEN`. A tenant's token acts as one user in one tenant. "
    "A site token opens `site/`, and acts in the tenant that the header `Towpath-Tenant` names.",
    "VERSION": "1",
    "SCHEMA_PATH_PREFIX": "/api/v1",
    "COMPONENT_SPLIT_REQUEST": True,
    # Choices stay beside their fields. As shared components, every `status` and `state` would need a name.
    "POSTPROCESSING_HOOKS": [],
    "ENUM_GENERATE_CHOICE_DESCRIPTION": False,
}

TOWPATH_METRICS_TOKEN = env.str("TOWPATH_METRICS_TOKEN", "").strip()
DATA_UPLOAD_MAX_NUMBER_FILES = 500  # as many as one import from LabKey takes
TOWPATH_API_CALLS_PER_MINUTE = max(env.int("TOWPATH_API_CALLS_PER_MINUTE", 12_000), 1)
TOWPATH_API_FAILURES_PER_MINUTE = 1_200

LOGGING = configure_logging()
