"""Celery's settings for a Redis URL. Left to itself, Celery verifies nothing for rediss://."""

import ssl
from typing import Any
from urllib.parse import parse_qsl, urlencode

from django.core.exceptions import ImproperlyConfigured

REQUIREMENTS = {"required": ssl.CERT_REQUIRED, "optional": ssl.CERT_OPTIONAL, "none": ssl.CERT_NONE}


def read_redis_url(url: str) -> dict[str, Any]:
    address, _, query = url.partition("?")
    options = dict(parse_qsl(query))
    # Any of these that stayed in the URL would take the place of all the settings below.
    tls: dict[str, Any] = {name: options.pop(name) for name in list(options) if name.startswith("ssl_")}
    if not tls and not address.lower().startswith("rediss:"):
        return {"broker_url": url}
    requirement = REQUIREMENTS.get(tls.get("ssl_cert_reqs", "required").lower().removeprefix("cert_"))
    if requirement is None:
        raise ImproperlyConfigured("In REDIS_URL, ssl_cert_reqs must be required, optional or none.")
    checks_name = tls.get("ssl_check_hostname", "").lower() != "false" and requirement != ssl.CERT_NONE
    tls |= {
        "ssl_cert_reqs": requirement,
        "ssl_check_hostname": checks_name,
        # As for connections: Python 3.13 demands extensions that private authorities often leave out.
        "ssl_exclude_verify_flags": [ssl.VERIFY_X509_STRICT],
    }
    return {"broker_url": f"{address}?{urlencode(options)}" if options else address, "broker_use_ssl": tls}
