"""Where stored and temporary files go."""

import os
import subprocess
import sys

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.core.files.base import ContentFile

from apps.ops.site_checks import check_keys
from apps.storage.s3 import BucketStorage
from config.environment import read_file_storage

SCRATCH = """
import sys, tempfile
from apps.core.temp_folders import claim_scratch_folder
claim_scratch_folder()
print(tempfile.mkstemp()[1], flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize(
    "url",
    [
        "files",
        "file://files",
        "s3://key:hunter2@host",
        "s3://key:hunter2/x@host/b",
        "s3://k:hunter2@host/b?tls=no",
    ],
)
def test_a_wrong_storage_is_named_and_not_quoted(url, monkeypatch, tmp_path):
    monkeypatch.setenv("TOWPATH_FILES_URL", url)

    with pytest.raises(ImproperlyConfigured, match="TOWPATH_FILES_URL") as refusal:
        read_file_storage(tmp_path)

    assert "hunter2" not in str(refusal.value)


def test_a_bucket_fails_as_a_disk_does(s3_server, monkeypatch, tmp_path):
    monkeypatch.setenv("TOWPATH_FILES_URL", f"s3://key:a%2Fb@127.0.0.1:{s3_server.port}/absent?secure=false")
    storage = BucketStorage(**read_file_storage(tmp_path)[1]["OPTIONS"])

    with pytest.raises(FileNotFoundError):
        storage.open("a")
    with pytest.raises(OSError, match="NoSuchBucket"):
        storage.save("a", ContentFile(b"a"))


def test_machines_that_share_a_storage_must_be_given_their_keys(monkeypatch, settings):
    check_keys()
    monkeypatch.setenv("TOWPATH_FILES_URL", "file:///srv/files")
    monkeypatch.setenv("SECRET_KEY", "given")

    with pytest.raises(ImproperlyConfigured, match="TOWPATH_ENCRYPTION_KEYS"):
        check_keys()

    settings.TOWPATH_ENCRYPTION_KEYS = list(settings.TOWPATH_ENCRYPTION_KEYS)
    check_keys()


def test_temporary_files_last_only_as_long_as_their_process(tmp_path):
    def start():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = subprocess.Popen(
            [sys.executable, "-c", SCRATCH], env=os.environ | {"TMPDIR": tmp_path}, **pipes
        )
        return process, tmp_path / process.stdout.readline().strip()

    (killed, left), (living, in_use) = start(), start()
    killed.kill(), killed.communicate()
    assert left.exists()

    start()[0].communicate()

    assert (left.exists(), in_use.exists()) == (False, True)
    living.communicate()
    assert list(tmp_path.iterdir()) == []
