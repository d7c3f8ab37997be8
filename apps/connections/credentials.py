"""The parts of a connection that are given beside its URL, such as a certificate or a private key."""

import ssl
from collections.abc import Mapping
from dataclasses import replace

from apps.core.errors import Invalid
from apps.engine.catalogue import Part, list_kinds
from apps.engine.catalogue.builtin import CA_CERTIFICATE
from apps.engine.endpoints import Endpoint
from apps.engine.secret_store import MAX_TOKEN_LENGTH

MAX_CHARACTERS = 500_000  # A cloud provider's CA bundle takes a third of this.


def list_parts() -> list[Part]:
    """Return the parts of all kinds. One form serves them all, so a part is secret if any kind says so."""
    every = [part for kind in list_kinds() for part in kind.parts]
    secret = {part.name for part in every if part.secret}
    return list({part.name: replace(part, secret=part.name in secret) for part in every}.values())


def attach(endpoint: Endpoint, texts: Mapping[str, str]) -> Endpoint:
    """Return the endpoint with these parts validated and added. Empty texts are skipped."""
    parts = {part.name: part for part in endpoint.kind.parts}
    options, secrets = dict(endpoint.options), dict(endpoint.secrets)
    for name, given in texts.items():
        text = given.replace("\r\n", "\n").lstrip("\ufeff").strip()
        if name in parts and parts[name].is_password:
            text = given
        if not text:
            continue
        if name not in parts:
            choice = f"It takes {' and '.join(parts)}." if parts else "Leave it out."
            raise Invalid(f"A connection to {endpoint.kind.title} takes no {name}. {choice}")
        _check(parts[name], text)
        (secrets if parts[name].secret else options)[name] = text
    return replace(endpoint, options=options, secrets=secrets)


def _check(part: Part, text: str) -> None:
    if len(text) > MAX_CHARACTERS or "\0" in text:
        raise Invalid(f"{part.title}: give a text of at most {MAX_CHARACTERS:,} characters.")
    if part.is_line and not (text.isprintable() and len(text) <= MAX_TOKEN_LENGTH):
        raise Invalid(f"{part.title}: give one line of at most {MAX_TOKEN_LENGTH:,} characters.")
    if not part.secret and "PRIVATE KEY" in text:
        raise Invalid(
            f"{part.title}: this holds a private key, and others can read it here. Leave the key out."
        )
    if part.pattern not in text:
        raise Invalid(f"{part.title}: give the whole text of the file, which holds {part.pattern}.")
    if part.name == CA_CERTIFICATE.name:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text)
        except (ssl.SSLError, TypeError, ValueError):
            raise Invalid(f"{part.title}: it cannot be read. Give the PEM blocks, whole and alone.") from None
