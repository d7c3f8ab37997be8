"""Verifies an SSH server's pinned host key, then authenticates. No agent or ~/.ssh is used."""

import io
import logging
import re
from contextlib import suppress

import paramiko

from apps.engine.connectors.files.remote import CONNECT_SECONDS
from apps.engine.endpoints import Endpoint
from apps.engine.errors import StepError

# paramiko's thread would log a traceback for each failure that it also raises.
logging.getLogger("paramiko").setLevel(logging.CRITICAL)


def authenticate(endpoint: Endpoint, transport: paramiko.Transport) -> None:
    pinned = endpoint.options.get("host_key", "")
    _prefer_pinned(transport, pinned)
    transport.start_client(timeout=2 * CONNECT_SECONDS)
    _check_host_key(endpoint, transport.get_remote_server_key(), pinned)
    password = endpoint.secrets.get("password", "")
    with suppress(paramiko.AuthenticationException):
        if text := endpoint.secrets.get("private_key"):
            # Some servers want a password as well as a key.
            with suppress(paramiko.AuthenticationException):
                transport.auth_publickey(endpoint.username, _read_key(endpoint, text))
        if password and not transport.is_authenticated():
            transport.auth_password(endpoint.username, password)
    if not transport.is_authenticated():
        message = f"Connection {endpoint.name} was refused. Check its user, and its password or private key."
        raise StepError("login_failed", message)


def _prefer_pinned(transport: paramiko.Transport, pinned: str) -> None:
    """Ask for the pinned key's type first, since a server offers only the first type that it supports."""
    options, words = transport.get_security_options(), pinned.split()
    options.key_types = sorted(
        options.key_types, key=lambda kind: re.sub(r"^rsa-sha2-\d+$", "ssh-rsa", kind) not in words
    )


def _check_host_key(endpoint: Endpoint, key: paramiko.PKey, pinned: str) -> None:
    if {key.get_base64(), key.fingerprint} & {*pinned.split(), *pinned.replace("=", "").split()}:
        return
    shown = f"The server shows the {key.get_name()} key {key.fingerprint}."
    if not pinned:
        raise StepError(
            "host_key_unpinned",
            f"Connection {endpoint.name} has no host key, so it did not sign in. {shown} "
            "Check that fingerprint with the server's owner, then give it as the connection's host key.",
        )
    raise StepError(
        "host_key_changed",
        f"The host key of connection {endpoint.name} is not the pinned one, so it did not sign in. {shown} "
        "Another machine may be posing as it. Pin the new key only if the server's owner confirms it.",
    )


def _read_key(endpoint: Endpoint, text: str) -> paramiko.PKey:
    for kind in (paramiko.Ed25519Key, paramiko.ECDSAKey, paramiko.RSAKey):
        # A key of another type fails in any number of ways.
        with suppress(Exception):
            stream = io.StringIO(text.strip() + "\n")
            return kind.from_private_key(stream, endpoint.secrets.get("passphrase") or None)
    raise StepError(
        "bad_private_key",
        f"The private key of connection {endpoint.name} cannot be read. Check its passphrase, and that it is "
        "an Ed25519, ECDSA or RSA key in the form that ssh-keygen writes.",
    )
