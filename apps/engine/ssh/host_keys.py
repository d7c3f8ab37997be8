"""Reads pinned host keys, in the forms in which SSH tools print them."""

import hmac
import re
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256

MAX_CHARACTERS = 50_000
# The key types that can be verified, by the word that `ssh-keygen -l` has for them.
FAMILIES = ("ed25519", "ecdsa", "rsa")
# PuTTY and WinSCP leave out the prefix.
FINGERPRINT = re.compile(r"(?:SHA256:|(?<!\S))([A-Za-z0-9+/]{43})=?(?![\w+/=|@-])", re.IGNORECASE)
# A public key begins with the length of its type's name. Mail, and RFC 4716, break it over lines.
KEY = re.compile(r"(?<![\w+/|])AAAA[A-Za-z0-9+/]{12,}(?:[ \t]*\n[ \t>]*[A-Za-z0-9+/]*){0,40}")
KNOWN_HOST = re.compile(r"(?!(?:ssh|ecdsa)-\S+\s+AAAA)(\S+)\s+(?:ssh|ecdsa|sk)-\S+\s+AAAA")


def make_fingerprint(key: bytes) -> str:
    return "SHA256:" + b64encode(sha256(key).digest()).decode().rstrip("=")


def name_family(key_type: str) -> str:
    return next((family for family in FAMILIES if family in key_type), "")


def read_pins(text: str, host: str, port: int) -> dict[str, str]:
    """Return each pinned key's fingerprint with its family, which is "" where only a fingerprint is given.

    Where lines of a known_hosts file name this server, those of other servers are left out.
    """
    lines = [line.strip() for line in text.splitlines()]
    revoked = _find_pins("\n".join(line for line in lines if line.startswith("@revoked")))
    lines = [line for line in lines if not line.startswith(("#", "@"))]
    names = {line: found[1] for line in lines if (found := KNOWN_HOST.match(line))}
    ours = host.lower() if port == 22 else f"[{host.lower()}]:{port}"
    if own := {line for line, listed in names.items() if _is_named(ours, listed)}:
        lines = [line for line in lines if line in own or line not in names]
    return {pin: family for pin, family in _find_pins("\n".join(lines)).items() if pin not in revoked}


def explain_unusable(text: str, host: str, port: int) -> str:
    """Return why a text pins no key, or "" if it does."""
    if len(text) > MAX_CHARACTERS:
        return f"give this server's keys alone, in at most {MAX_CHARACTERS:,} characters."
    if read_pins(text, host, port):
        return ""
    if re.search(r"([0-9a-f]{2}:){15}", text, re.IGNORECASE):
        cause = "an MD5 fingerprint is too weak"
    elif "@cert-authority" in text or "-cert-v01@" in text:
        cause = "host certificates are not supported"
    else:
        cause = "it holds no whole Ed25519, ECDSA or RSA key"
    return f"{cause}. Give what `ssh-keyscan` prints for the server, or its SHA256: fingerprint."


def _is_named(name: str, listed: str) -> bool:
    with suppress(ValueError):
        _, _, salt, digest = listed.split("|")
        return hmac.digest(b64decode(salt), name.encode(), "sha1") == b64decode(digest)
    return name in listed.lower().split(",")


def _find_pins(text: str) -> dict[str, str]:
    pins = {}
    # Key by key, since what follows one on the next line may be the start of another.
    for start in re.finditer("AAAA", text):
        if (found := KEY.match(text, start.start())) and (key := _decode_key(found[0])):
            pins[make_fingerprint(key)] = name_family(next(_split_fields(key)).decode())
    return {f"SHA256:{digest}": "" for digest in FINGERPRINT.findall(text)} | pins


def _decode_key(text: str) -> bytes | None:
    """Return the key with which some Base64 begins, or None if it is cut short or of another type."""
    letters = re.sub(r"[\s>]", "", text)
    fields = list(_split_fields(b64decode(letters[: len(letters) - (len(letters) % 4 == 1)] + "==")))
    if not fields or not re.fullmatch(rb"ssh-ed25519|ssh-rsa|ecdsa-sha2-nistp\d+", fields[0]):
        return None
    count = 2 if fields[0] == b"ssh-ed25519" else 3
    key = b"".join(len(field).to_bytes(4) + field for field in fields[:count])
    return key if len(fields) >= count else None


def _split_fields(key: bytes) -> Iterator[bytes]:
    while 0 < (size := int.from_bytes(key[:4])) <= len(key) - 4:
        yield key[4 : 4 + size]
        key = key[4 + size :]
