import pytest
from cryptography.fernet import Fernet
from django.core.exceptions import PermissionDenied

from apps.connections.endpoints import load_endpoints
from apps.connections.models import Connection
from apps.connections.services import add_allowance, add_connection, change_connection
from apps.core.errors import Invalid
from apps.engine.errors import StepError
from apps.permissions.members import command_line_member
from apps.permissions.models import AuditEvent
from tests.support.cast import connect

URL = "postgresql://etl:%24ecret-word@127.0.0.1:1/shop"


def read_password(tenant):
    return load_endpoints(tenant.pk, ["shop"])["shop"].secrets["password"]


def test_a_password_is_stored_encrypted(acme):
    connect(acme, "shop", URL)

    assert "ecret-word" not in str([*Connection.objects.values(), *AuditEvent.objects.values()])
    assert read_password(acme) == "$ecret-word"


def test_a_new_key_can_be_put_first_and_a_lost_one_is_named(acme, settings):
    connect(acme, "shop", URL)
    new = Fernet.generate_key().decode()

    settings.TOWPATH_ENCRYPTION_KEYS = [new, *settings.TOWPATH_ENCRYPTION_KEYS]
    assert read_password(acme) == "$ecret-word"

    settings.TOWPATH_ENCRYPTION_KEYS = [new]
    with pytest.raises(StepError, match="encryption key"):
        read_password(acme)


def test_a_stored_password_never_follows_a_new_address(acme, editor):
    shop = connect(acme, "shop", URL)

    with pytest.raises(Invalid, match="enter the password again"):
        change_connection(member=editor, connection=shop, url="postgresql://etl@127.0.0.2:1/shop")
    changed = change_connection(member=editor, connection=shop, url=shop.display_url, description="Orders")

    assert (changed.is_trusted, read_password(acme)) == (True, "$ecret-word")


def test_an_editor_reaches_only_the_folders_that_the_site_allowed(acme, editor, tmp_path):
    with pytest.raises(Invalid, match="outside the folders"):
        add_connection(member=editor, name="drop", url=tmp_path.as_uri())
    with pytest.raises(PermissionDenied):
        add_allowance(member=editor, kind="folder", value=str(tmp_path))

    add_allowance(member=command_line_member(acme), kind="folder", value=str(tmp_path))

    assert not add_connection(member=editor, name="drop", url=tmp_path.as_uri()).is_trusted


def test_a_name_is_taken_only_within_its_tenant(acme, globex):
    connect(acme, "shop", URL)
    connect(globex, "shop", URL)

    with pytest.raises(Invalid, match="already has a connection"):
        connect(acme, "shop", URL)
