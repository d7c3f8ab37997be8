"""A backup has every file that its tables name, whatever is deleted meanwhile."""

import io
from datetime import timedelta
from zipfile import ZipFile

import pytest
from django.core.files.base import ContentFile
from django.core.files.storage import default_storage
from django.utils import timezone

from apps.core.errors import Refused
from apps.ops.backup import archive, create
from apps.storage import services
from apps.storage.models import Orphan

pytestmark = pytest.mark.django_db(transaction=True)

NAME = "uploads/1/prices"


@pytest.fixture
def back_up(monkeypatch):
    """A function that takes a backup, and calls another between its tables and its files."""
    default_storage.save(NAME, ContentFile(b"id\n1\n"))
    write_files = create._write_files

    def run(meanwhile):
        def interrupt(backup, folder=""):
            if not folder:
                meanwhile()
            return write_files(backup, folder)

        monkeypatch.setattr(create, "_write_files", interrupt)
        create.back_up(file := io.BytesIO())
        return ZipFile(file)

    yield run
    default_storage.delete(NAME)


def sweep():
    Orphan.objects.update(delete_at=timezone.now())
    services.delete_orphans(seconds=60)


@pytest.mark.parametrize("name", [NAME, "uploads/1/"])
def test_a_file_that_is_deleted_meanwhile_lasts_until_the_backup_has_it(back_up, name):
    def delete():
        services.discard([name])
        sweep()

    assert back_up(delete).read(archive.FILES + NAME) == b"id\n1\n"

    sweep()
    assert not default_storage.exists(NAME)


def test_a_backup_that_fails_keeps_no_file(back_up):
    with pytest.raises(ZeroDivisionError):
        back_up(lambda: 1 / 0)

    services.discard([NAME])

    assert not default_storage.exists(NAME)


def test_a_backup_that_outlasts_its_hold_keeps_no_file_and_fails(back_up, monkeypatch):
    monkeypatch.setattr(services, "LONGEST_HOLD", timedelta(0))

    with pytest.raises(Refused, match="may lack"):
        back_up(lambda: services.discard([NAME]))

    assert not default_storage.exists(NAME)
