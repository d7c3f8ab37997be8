"""Keys and host keys as people paste them. What is expected comes from OpenSSH's own tools."""

import subprocess
import textwrap
from base64 import b64encode

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from hypothesis import given
from hypothesis import strategies as st

from apps.engine.errors import StepError
from apps.engine.ssh.host_keys import explain_unusable, make_fingerprint, read_pins
from apps.engine.ssh.login import Login, read_private_key
from tests.support.programs import find_program

FORMS = serialization.PrivateFormat


def keygen(*arguments):
    return subprocess.run(
        [find_program("ssh-keygen"), *arguments], check=True, capture_output=True, text=True
    ).stdout


@pytest.mark.parametrize("name", ["host.pub", "host_ecdsa.pub", "locked.pub"])
def test_a_host_key_is_read_in_every_usual_form(sftp_server, tmp_path, name):
    line, file = sftp_server.read(name), sftp_server.home / name
    key_type, key, _ = line.split()
    listed = keygen("-lf", file)
    fingerprint = listed.split()[1]
    (known := tmp_path / "known_hosts").write_text(
        f"[Gate.example]:2222 {key_type} {key}\nother {sftp_server.read('plain.pub')}"
    )
    plain = known.read_text()
    keygen("-Hf", known)
    forms = [
        line,
        key,
        f'"{key_type} {key}"',
        f"# 10.0.0.1:22 SSH-2.0-OpenSSH_9.2\r\n10.0.0.1 {key_type} {key}\r\n",
        plain,
        known.read_text(),
        keygen("-ef", file),
        textwrap.fill(line, 72, initial_indent="> ", subsequent_indent="> "),
        listed,
        f"ED25519 key fingerprint is {fingerprint}.",
        f"{fingerprint}=",
        f"{key_type} 255 {fingerprint.removeprefix('SHA256:')}",
        f"{line}@revoked * {sftp_server.read('plain.pub')}{sftp_server.read('plain.pub')}",
    ]
    for text in forms:
        assert list(read_pins(text, "gate.example", 2222)) == [fingerprint], text

    unusable = {
        keygen("-E", "md5", "-lf", file): "MD5",
        f"@cert-authority * {line}": "certificates",
        f"{key_type} {key[:-8]}": "no whole",
        f"# {line}": "no whole",
    }
    for text, cause in unusable.items():
        assert cause in explain_unusable(text, "gate.example", 22)


@given(
    st.lists(st.binary(min_size=32, max_size=32), min_size=1, max_size=4),
    st.sampled_from(["", "ssh-ed25519 ", "gate ssh-ed25519 "]),
    st.sampled_from(["\n", "\r\n", " ada@gate\n\n", ", "]),
    st.integers(40, 100),
)
def test_every_listed_key_is_pinned_however_it_is_wrapped(points, start, end, width):
    keys = [b"\0\0\0\x0bssh-ed25519\0\0\0\x20" + point for point in points]
    text = "".join(start + textwrap.fill(b64encode(key).decode(), width) + end for key in keys)

    pins = read_pins(text, "gate", 22)

    assert {pin for pin, family in pins.items() if family == "ed25519"} == set(map(make_fingerprint, keys))


@pytest.mark.parametrize(
    ("make_key", "form"),
    [
        (ed25519.Ed25519PrivateKey.generate, FORMS.OpenSSH),
        (ed25519.Ed25519PrivateKey.generate, FORMS.PKCS8),
        (lambda: ec.generate_private_key(ec.SECP384R1()), FORMS.TraditionalOpenSSL),
        (lambda: rsa.generate_private_key(65537, 1024), FORMS.PKCS8),
    ],
)
def test_a_private_key_is_read_whatever_became_of_its_lines(make_key, form):
    key = make_key()
    public = key.public_key().public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH)
    lock = serialization.BestAvailableEncryption(b"open sesame")
    if form is FORMS.OpenSSH:
        lock = form.encryption_builder().kdf_rounds(1).build(b"open sesame")

    def read(text, passphrase):
        login = Login("connection drop", "", 22, "", private_key=text, passphrase=passphrase)
        return read_private_key(login).get_base64()

    for encryption in (serialization.NoEncryption(), lock):
        pem = key.private_bytes(serialization.Encoding.PEM, form, encryption).decode()
        for text in (pem, pem.replace("\n", " "), pem.replace("\n", "\\n"), textwrap.indent(pem, "  ")):
            assert read(text, "open sesame\n") == public.decode().split()[1]
    for text, passphrase in ((pem, ""), (pem, "wrong"), (pem[:80] + pem[120:], "open sesame")):
        with pytest.raises(StepError, match="Check its passphrase"):
            read(text, passphrase)
