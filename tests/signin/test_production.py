import os
import subprocess
import sys

import pytest
from click.testing import CliRunner
from cryptography.fernet import Fernet
from django.apps import apps

from apps.connections.encryption import decrypt, encrypt
from apps.connections.models import Connection
from apps.ops.cli import main
from config.keys import KeyFile
from tests.support.sign_in import enter, make_code, turn_on_totp


@pytest.fixture
def key_file(settings, tmp_path, monkeypatch):
    monkeypatch.setattr("apps.ops.cli.keys.open_portal", lambda: None)
    (path := tmp_path / "keys").write_bytes(Fernet.generate_key())
    settings.TOWPATH_ENCRYPTION_KEYS = KeyFile(path)
    return path


def test_after_rotation_the_old_key_can_go(key_file, warehouse, viewer):
    Connection.objects.update(sealed_secrets=encrypt({"password": "hunter2"}))
    key, recovery = turn_on_totp(enter("viewer").client)
    running = KeyFile(key_file)

    output = CliRunner().invoke(main, ["keys", "rotate"]).output
    assert "encrypted again: 3." in output
    assert "can be removed" in output
    new, _ = running
    key_file.write_text(new)

    assert decrypt(Connection.objects.get().sealed_secrets, owner="it") == {"password": "hunter2"}
    for code in make_code(key), recovery[0]:
        assert enter("viewer").client.post("/sign-in/code/", {"code": code}).url == "/"


def test_rotation_names_and_keeps_a_secret_that_no_key_opens(key_file, warehouse):
    Connection.objects.update(sealed_secrets=(lost := Fernet(Fernet.generate_key()).encrypt(b"{}").decode()))

    result = CliRunner().invoke(main, ["keys", "rotate"])

    assert result.exit_code == 1
    assert f"connection {Connection.objects.get(sealed_secrets=lost).pk}" in result.output


def test_every_encrypted_field_is_rotated(settings):
    fields = {(model._meta.label, field.name) for model in apps.get_models() for field in model._meta.fields}

    assert {one for one in fields if one[1].startswith("sealed")} <= set(settings.TOWPATH_SEALED_FIELDS)


def test_the_deployment_check_is_clean(tmp_path, monkeypatch):
    site = {"TOWPATH_URL": "https://etl.example.com", "TOWPATH_TRUSTED_PROXIES": "127.0.0.1"}
    monkeypatch.delenv("DJANGO_ALLOW_ASYNC_UNSAFE", raising=False)  # set for the browser tests
    result = subprocess.run(
        [sys.executable, "manage.py", "check", "--deploy", "--fail-level", "WARNING"],
        env=os.environ | site | {"TOWPATH_HOME": str(tmp_path), "DJANGO_SETTINGS_MODULE": "config.settings"},
        capture_output=True,
        text=True,
        check=False,
    )

    assert result.returncode == 0, result.stderr


def test_pages_may_run_no_inline_script(client, db):
    assert "script-src 'self' 'unsafe-eval';" in client.get("/sign-in/")["Content-Security-Policy"]
