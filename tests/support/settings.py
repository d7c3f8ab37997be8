"""The real settings in a temporary home. Processes that tests start inherit the same environment."""

import os
import tempfile

from tests.support import stack

_home = tempfile.TemporaryDirectory(prefix="towpath-home-", ignore_cleanup_errors=True)
os.environ.update(
    TOWPATH_HOME=_home.name,
    DATABASE_URL=stack.postgres.url("portal") if stack.PRODUCTION else "",
    REDIS_URL=stack.redis.url if stack.PRODUCTION else "",
)

from config.settings import *  # noqa: E402, F403
from config.settings import DATABASES, INSTALLED_APPS  # noqa: E402

# Under its real name the test database is a file, not memory, and workers find it.
DATABASES["default"]["TEST"] = {"NAME": DATABASES["default"]["NAME"]}
# The live server's threads would keep their connections, and block dropping the database.
DATABASES["default"]["CONN_MAX_AGE"] = 0

# Tests name their provider after Django has started.
INSTALLED_APPS.append("allauth.socialaccount.providers.openid_connect")

PASSWORD_HASHERS = [
    "django.contrib.auth.hashers.MD5PasswordHasher",
    "django.contrib.auth.hashers.PBKDF2PasswordHasher",
]
# Otherwise each test client lists every static file before its first request.
WHITENOISE_AUTOREFRESH = True
