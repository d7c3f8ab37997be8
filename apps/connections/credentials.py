"""The parts of a connection that are given beside its URL, such as a certificate or a private key."""

import ssl
from collections.abc import Mapping
from dataclasses import replace

from apps.core.errors import Invalid
from apps.engine.catalogue import Part, list_kinds
from apps.engine.catalogue.builtin import BASTION_PARTS, CA_CERTIFICATE, VIA
from apps.engine.endpoints import BASTION_PREFIX, Endpoint, parse_bastion
from apps.engine.errors import StepError
from apps.engine.secret_store import MAX_TOKEN_LENGTH
from apps.engine.ssh.host_keys import explain_unusable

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
        if name not in parts and name in {part.name for part in BASTION_PARTS}:
            able = ", ".join(kind.scheme for kind in list_kinds() if VIA in kind.parts)
            raise Invalid(
                f"A connection to {endpoint.kind.title} cannot use an SSH bastion. These can: {able}."
            )
        if name not in parts:
            choice = f"It takes {', '.join(parts)}." if parts else "Leave it out."
            raise Invalid(f"A connection to {endpoint.kind.title} takes no {name}. {choice}")
        _check(parts[name], text)
        (secrets if parts[name].secret else options)[name] = text
    endpoint = _settle_bastion(replace(endpoint, options=options, secrets=secrets))
    if VIA in parts.values():
        _check_host_key("Host key", endpoint)
    if endpoint.bastion:
        _check_host_key("Bastion's host key", endpoint.bastion)
    return endpoint


def _settle_bastion(endpoint: Endpoint) -> Endpoint:
    """Write the bastion's URL in one way, and move any password in it to the secrets."""
    if not (url := endpoint.options.get(VIA.name)):
        if stray := [
            name for name in (*endpoint.options, *endpoint.secrets) if name.startswith(BASTION_PREFIX)
        ]:
            raise Invalid(f"{stray[0]} is for an SSH bastion. Name one as `via`, such as ssh://user@host:22.")
        return endpoint
    try:
        bastion = parse_bastion(endpoint.name, url)
    except StepError as error:
        raise Invalid(error.message) from None
    in_url = {BASTION_PREFIX + name: text for name, text in bastion.secrets.items()}
    options = {**endpoint.options, VIA.name: bastion.display_url.rstrip("/")}
    return replace(endpoint, options=options, secrets={**in_url, **endpoint.secrets})


def _check_host_key(title: str, server: Endpoint) -> None:
    text = server.options.get("host_key")
    if text and (cause := explain_unusable(text, server.host, server.port or 22)):
        raise Invalid(f"{title}: {cause}")


def _check(part: Part, text: str) -> None:
    if len(text) > MAX_CHARACTERS or "\0" in text:
        raise Invalid(f"{part.title}: give a text of at most {MAX_CHARACTERS:,} characters.")
    if part.is_line and not (text.isprintable() and len(text) <= MAX_TOKEN_LENGTH):
        raise Invalid(f"{part.title}: give one line of at most {MAX_TOKEN_LENGTH:,} characters.")
    if not part.secret and "PRIVATE KEY" in text:
        raise Invalid(
            f"{part.title}: this holds a private key, and others can read it here. Leave the key out."
        )
    if "PuTTY-User-Key-File" in text:
        raise Invalid(
            f"{part.title}: this is a PuTTY key. Export it from PuTTYgen as an OpenSSH private key."
        )
    if part.pattern not in text:
        raise Invalid(f"{part.title}: give the whole text of the file, which holds {part.pattern}.")
    if part.name == CA_CERTIFICATE.name:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text)
        except (ssl.SSLError, TypeError, ValueError):
            raise Invalid(f"{part.title}: it cannot be read. Give the PEM blocks, whole and alone.") from None
