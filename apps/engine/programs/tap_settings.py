"""Makes a Singer tap's config from what the site fixed and what a connection gives."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import unquote, urlsplit

from apps.engine import guard
from apps.engine.endpoints import Endpoint
from apps.engine.errors import StepError
from apps.engine.programs.catalog import Setting, Tap, format_value

MAX_CHARACTERS = 20_000
MAX_NESTING = 20
ANY_OTHER = "*"
URL_PORTS = {"http": 80, "https": 443, "postgresql": 5432, "postgres": 5432, "mysql": 3306, "redis": 6379}
# One host, and nothing that two parsers could read differently or a driver could take for another host.
URL = re.compile(r"[a-z][a-z0-9+]*://([^\s@/?#\\]*@)?([\w.-]+|\[[0-9a-f:]+\])(:\d+)?(/[^\s?#\\]*)?", re.I)


def parse_settings(text: str) -> dict[str, Any]:
    """Parse a connection's settings. No message quotes them."""
    if len(text) > MAX_CHARACTERS:
        raise _refuse(f"The settings are longer than the limit of {MAX_CHARACTERS:,} characters.")
    try:
        settings = json.loads(text or "{}")
        list(_list_values(settings))
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise _refuse(
            f"The settings are not valid JSON: {error.msg.removesuffix(' at')} at {place}."
        ) from None
    except (ValueError, RecursionError):
        raise _refuse("The settings are nested too deeply, or hold too long a number.") from None
    if not isinstance(settings, dict):
        raise _refuse('The settings must be a JSON object, such as {"api_key": "..."}.')
    return settings


def check_secrets(endpoint: Endpoint) -> None:
    """Check what does not depend on the tap, which perhaps only a remote agent knows."""
    if endpoint.secrets.get("password"):
        raise _refuse("A tap takes no password of its own. Put it in the settings.")
    parse_settings(endpoint.secrets.get("settings", ""))


def name_grant(tap: Tap, endpoint: Endpoint) -> str:
    """Return the digest under which the tap's renewed tokens are kept.

    It is of the tokens as they were entered, so that editing another setting brings back no spent one.
    """
    config = parse_settings(endpoint.secrets.get("settings", "")) | tap.config
    entered = {key: config[key] for key in tap.renews if key in config} or config
    return hashlib.sha256(json.dumps([endpoint.database, entered], sort_keys=True).encode()).hexdigest()


def make_config(tap: Tap, endpoint: Endpoint) -> dict[str, Any]:
    """Return the tap's whole config, or raise if the connection gives what the site does not allow."""
    name, given = endpoint.database, parse_settings(endpoint.secrets.get("settings", ""))
    for key, setting in tap.settings.items():
        if setting.required and key != ANY_OTHER and key not in tap.config and given.get(key) in (None, ""):
            raise _refuse(f"{name} needs the setting `{key}`. Add it to those of connection {endpoint.name}.")
    port = str((given | tap.config).get("port", ""))
    config = {}
    for key, value in given.items():
        if key in tap.config:
            raise _refuse(f"The site has fixed the setting `{key}` of {name}. Leave it out.")
        if not (rule := _find_rule(tap, key)):
            offered = ", ".join(tap.settings) or "none"
            raise _refuse(f"The site allows no setting `{key[:50]}` for {name}. It allows: {offered}.")
        place = replace(endpoint, port=int(port) if port.isdecimal() else None)
        if isinstance(value, list):
            config[key] = [_check(key, item, rule, place) for item in value]
        else:
            config[key] = _check(key, value, rule, place)
    return config | tap.config


def list_secrets(tap: Tap, config: Mapping[str, Any]) -> Iterator[str]:
    """Yield the texts to mask in what the tap prints."""
    yield from tap.secrets.values()
    for key, value in config.items():
        is_public = (rule := _find_rule(tap, key)) and not rule.secret
        for text in _list_values(value):
            if password := re.search(r"://[^/:@]*:([^/@]+)@", text):
                yield unquote(password[1])
            if not is_public:
                yield text
                # A key file is often given as a string, and the tap may print one of its values.
                with suppress(ValueError, RecursionError):
                    yield from _list_values(json.loads(text)) if text.startswith("{") else ()


def _find_rule(tap: Tap, key: str) -> Setting | None:
    return tap.settings.get(key) or tap.settings.get(ANY_OTHER)


def _list_values(value: Any, depth: int = 0) -> Iterator[str]:
    if depth > MAX_NESTING:
        raise RecursionError
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _list_values(item, depth + 1)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _check(key: str, value: Any, rule: Setting, endpoint: Endpoint) -> Any:
    """Return the value to give the tap."""
    if rule.type == "any" and not (rule.choices or rule.pattern):
        return value
    about, text = f"The setting `{key}` of {endpoint.database}", format_value(value)
    if value is None or isinstance(value, dict | list):
        raise _refuse(f"{about} takes a text or a number, or a list of them.")
    if rule.choices and text not in rule.choices:
        raise _refuse(f"{about} must be one of: {', '.join(rule.choices)}.")
    if rule.pattern and not rule.pattern.fullmatch(text):
        raise _refuse(f"{about} must match {rule.pattern.pattern}.")
    if rule.type == "path":
        if not text.startswith("/") or "\0" in text:
            raise _refuse(f"{about} must be a path that starts with a slash.")
        return str(guard.resolve_path(replace(endpoint, path=text)))
    if rule.type == "host":
        if not re.fullmatch(r"[\w.-]+|[0-9a-fA-F:]+", text):
            raise _refuse(f"{about} must be one host's name or address.")
        _check_server(about, replace(endpoint, host=text))
    elif rule.type == "url":
        try:
            url = urlsplit(text if URL.fullmatch(text) else "")
            port = url.port or URL_PORTS.get(url.scheme.partition("+")[0])
        except ValueError:
            url, port = urlsplit(""), None
        if not url.hostname or url.scheme.startswith(("file", "sqlite", "duckdb")):
            raise _refuse(f"{about} must be the URL of one server, with no ? or # in it.")
        _check_server(about, replace(endpoint, host=url.hostname, port=port))
    return value


def _check_server(about: str, server: Endpoint) -> None:
    try:
        guard.resolve_server(server)
    except StepError as error:
        if error.code != "unknown_host":
            raise
        # The guard's message names the host, which may be a secret here.
        message = f"{about} names a host that was not found. Check its spelling."
        raise StepError(error.code, message, transient=error.transient) from None


def _refuse(message: str) -> StepError:
    return StepError("bad_settings", message)
