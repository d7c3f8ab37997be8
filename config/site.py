"""Reads the site's URL, proxies, mail server and sign-in provider from the environment."""

import os
import re
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import Any
from urllib.parse import urlsplit

import environ
from django.core.exceptions import ImproperlyConfigured

STARTTLS_PORTS = (25, 587, 2525, 2587)
# In an Entra ID issuer, these stand for every organisation's directory.
SHARED_DIRECTORIES = {"common", "organizations", "consumers"}


def read_site_url() -> str:
    url = os.environ.get("TOWPATH_URL", "").strip().rstrip("/")
    parts = urlsplit(url)
    is_address = parts.scheme in ("http", "https") and parts.hostname and "@" not in parts.netloc
    if url and (not is_address or parts.path or parts.query or parts.fragment):
        raise ImproperlyConfigured("TOWPATH_URL must be like https://etl.example.com, with no path.")
    return parts.geturl()


def read_proxies(site_url: str) -> list[IPv4Network | IPv6Network]:
    words = os.environ.get("TOWPATH_TRUSTED_PROXIES", "").replace(",", " ").split()
    if site_url.startswith("https:") and not words:
        raise ImproperlyConfigured(
            "TOWPATH_URL is https, so TOWPATH_TRUSTED_PROXIES must give the address of the proxy that "
            "ends TLS, such as 127.0.0.1."
        )
    try:
        return [ip_network(word) for word in words]
    except ValueError as error:
        raise ImproperlyConfigured(
            f"TOWPATH_TRUSTED_PROXIES takes addresses and ranges, such as 10.0.0.0/24: {error}."
        ) from None


def read_mail(site_url: str) -> dict[str, Any]:
    """Return Django's mail settings, which are empty without EMAIL_URL."""
    if not (url := os.environ.get("EMAIL_URL", "")):
        return {}
    if not site_url:
        raise ImproperlyConfigured("EMAIL_URL needs TOWPATH_URL, from which the links in mail are made.")
    wrong = ImproperlyConfigured(
        "EMAIL_URL must be like smtps://user:password@mail.example.com:465, or smtp+tls://...:587 for "
        "STARTTLS, with any / ? or # in the password percent-encoded."
    )
    if (scheme := url.partition(":")[0]) not in environ.Env.EMAIL_SCHEMES:
        raise wrong
    try:
        port = urlsplit(url).port
    except ValueError:
        raise wrong from None
    if scheme == "smtps":
        # django-environ takes it for STARTTLS, which suits only the ports that start in plain text.
        url = url.replace(scheme, "smtp+tls" if port in STARTTLS_PORTS else "smtp+ssl", 1)
    mail = environ.Env.email_url_config(url)
    sender = os.environ.get("TOWPATH_EMAIL_FROM") or f"Towpath <towpath@{urlsplit(site_url).hostname}>"
    return {**mail, "DEFAULT_FROM_EMAIL": sender, "EMAIL_TIMEOUT": 10}


def read_providers() -> dict[str, Any]:
    """Return allauth's settings for the OpenID Connect provider."""
    names = [f"TOWPATH_OIDC_{name}" for name in ("ISSUER", "CLIENT_ID", "CLIENT_SECRET")]
    issuer, client, secret = values = [os.environ.get(name, "") for name in names]
    if not any(values):
        return {}
    if not all(values):
        raise ImproperlyConfigured(f"OpenID Connect needs all of {', '.join(names)}.")
    parts = urlsplit(issuer)
    # Only TLS authenticates the provider's responses.
    if parts.scheme != "https" and parts.hostname not in ("localhost", "127.0.0.1", "::1"):
        raise ImproperlyConfigured("TOWPATH_OIDC_ISSUER must be an https address.")
    app = {
        "provider_id": "sso",
        "name": os.environ.get("TOWPATH_OIDC_NAME") or "single sign-on",
        "client_id": client,
        "secret": secret,
        "settings": {"server_url": issuer.rstrip("/"), "oauth_pkce_enabled": True},
    }
    domains = _read_trusted_domains()
    if domains and SHARED_DIRECTORIES & set(parts.path.lower().split("/")):
        raise ImproperlyConfigured(
            "With TOWPATH_OIDC_TRUST_EMAIL, TOWPATH_OIDC_ISSUER must name your own directory by its id. "
            "In a shared one, any organisation could claim your users' addresses."
        )
    return {"openid_connect": {"APPS": [app], "TRUSTED_DOMAINS": domains}}


def _read_trusted_domains() -> list[str]:
    """Return the domains whose emails count as verified if the provider does not say. `*` means all."""
    words = os.environ.get("TOWPATH_OIDC_TRUST_EMAIL", "").lower().replace(",", " ").split()
    if words in (["true"], ["1"]):
        return ["*"]
    if words in (["false"], ["0"]):
        return []
    if not all(re.fullmatch(r"[a-z0-9-]+(\.[a-z0-9-]+)+", word) for word in words):
        raise ImproperlyConfigured("TOWPATH_OIDC_TRUST_EMAIL must be true, or domains such as example.com.")
    return words
