"""Verifies an SSH server's pinned host key, then authenticates. No agent or ~/.ssh is used."""

import io
import logging
import re
import textwrap
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import paramiko
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from apps.engine.errors import StepError
from apps.engine.ssh.host_keys import make_fingerprint, name_family, read_pins

HANDSHAKE_SECONDS = 20
MAX_KEY_CHARACTERS = 20_000  # The largest RSA key takes 13,000.
PEM = re.compile(r"-----BEGIN ([A-Z ]*PRIVATE KEY)-----(.*?)-----END \1-----", re.DOTALL)
PEM_HEADER = re.compile(r"(?:Proc-Type|DEK-Info): *\S+")

# paramiko's thread would log a traceback for each failure that it also raises.
logging.getLogger("paramiko").setLevel(logging.CRITICAL)


@dataclass(frozen=True)
class Login:
    subject: str  # what messages call the server, such as "connection drop"
    host: str  # picks its own lines from a known_hosts file
    port: int
    username: str
    host_key: str = ""
    private_key: str = field(default="", repr=False)
    passphrase: str = field(default="", repr=False)
    password: str = field(default="", repr=False)

    @property
    def title(self) -> str:
        return self.subject[0].upper() + self.subject[1:]


def sign_in(login: Login, open_transport: Callable[[], paramiko.Transport]) -> paramiko.Transport:
    """Return a transport that is signed in. The caller closes those that it has opened."""
    transport = _verify_server(login, open_transport)
    if login.private_key:
        key = read_private_key(login)
        # Some servers want a password as well as a key.
        with suppress(paramiko.AuthenticationException):
            transport.auth_publickey(login.username, key)
    if login.password and not transport.is_authenticated():
        with suppress(paramiko.AuthenticationException):
            transport.auth_password(login.username, login.password.rstrip("\r\n"))
    if transport.is_authenticated():
        return transport
    if not (login.private_key or login.password):
        raise StepError("login_failed", f"{login.title} has no private key or password. Give it one.")
    message = f"{login.title} refused the login. Check its user, and its password or private key."
    raise StepError("login_failed", message)


def _verify_server(login: Login, open_transport: Callable[[], paramiko.Transport]) -> paramiko.Transport:
    """A server shows one key for each connection, and a fingerprint does not say which to ask for."""
    pins = read_pins(login.host_key, login.host, login.port)
    shown: dict[str, str] = {}  # fingerprints, by key type
    while True:
        transport = open_transport()
        options = transport.get_security_options()
        left = [kind for kind in options.key_types if re.sub(r"rsa-sha2-\d+", "ssh-rsa", kind) not in shown]
        options.key_types = sorted(left, key=lambda kind: name_family(kind) not in pins.values())
        try:
            transport.start_client(timeout=HANDSHAKE_SECONDS)
        except paramiko.ssh_exception.IncompatiblePeer:
            if shown:
                break
            message = f"{login.title} offers only ciphers or key types that are too old. Upgrade its server."
            raise StepError("connection_failed", message) from None
        key = transport.get_remote_server_key()
        if (fingerprint := make_fingerprint(key.asbytes())) in pins:
            return transport
        transport.close()
        is_repeat = key.get_name() in shown
        shown[key.get_name()] = fingerprint
        if is_repeat or "" not in pins.values():
            break
    raise _refuse_host_key(login, *next(iter(shown.items())))


def _refuse_host_key(login: Login, key_type: str, fingerprint: str) -> StepError:
    shown = f"The server shows the {key_type} key {fingerprint}."
    if not login.host_key:
        return StepError(
            "host_key_unpinned",
            f"{login.title} has no host key, so Towpath did not sign in. {shown} "
            "Check that fingerprint with the server's owner, then give it as the host key.",
        )
    return StepError(
        "host_key_changed",
        f"The host key of {login.subject} is not the pinned one, so Towpath did not sign in. {shown} "
        "Another machine may be posing as it. Pin the new key only if the server's owner confirms it.",
    )


def read_private_key(login: Login) -> paramiko.PKey:
    """Read a key in OpenSSH's form, PEM or PKCS #8. paramiko's own readers know only some of each."""
    # A damaged key fails in any number of ways.
    with suppress(Exception):
        key = _load(_restore_lines(login.private_key[:MAX_KEY_CHARACTERS]), login.passphrase)
        if isinstance(key, rsa.RSAPrivateKey):
            return paramiko.RSAKey(key=key)
        if isinstance(key, ec.EllipticCurvePrivateKey):
            return paramiko.ECDSAKey(vals=(key, key.public_key()))
        if isinstance(key, ed25519.Ed25519PrivateKey):
            form = serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH
            text = key.private_bytes(*form, serialization.NoEncryption()).decode()
            return paramiko.Ed25519Key(file_obj=io.StringIO(text))
    raise StepError(
        "bad_private_key",
        f"The private key of {login.subject} cannot be read. Check its passphrase, and that it is "
        "a whole Ed25519, ECDSA or RSA key in the form that ssh-keygen writes.",
    )


def _restore_lines(text: str) -> bytes:
    """Undo what YAML, variables and one-line fields do to a key's line breaks."""
    label, body = PEM.findall(re.sub(r"\\[rn]", "\n", text))[0]
    headers = PEM_HEADER.findall(body)
    lines = textwrap.wrap("".join(PEM_HEADER.sub("", body).split()), 64)
    lines = [f"-----BEGIN {label}-----", *headers, *[""] * bool(headers), *lines, f"-----END {label}-----\n"]
    return "\n".join(lines).encode()


def _load(pem: bytes, passphrase: str) -> Any:
    is_openssh = pem.startswith(b"-----BEGIN OPENSSH")
    load = serialization.load_ssh_private_key if is_openssh else serialization.load_pem_private_key
    # A key may need no passphrase, and one that came from a file may have gained a line break.
    for password in dict.fromkeys(("", passphrase.rstrip("\r\n"))):
        with suppress(TypeError, ValueError):
            return load(pem, password.encode() or None)
    return None
