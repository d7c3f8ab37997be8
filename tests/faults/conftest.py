import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest


class Disk:
    def __init__(self, path):
        self.path = path

    def fill(self, *, leaving=0):
        """Take all its room but that many bytes."""
        with (self.path / "ballast").open("wb") as ballast:
            os.posix_fallocate(ballast.fileno(), 0, shutil.disk_usage(self.path).free - leaving)

    def free(self):
        (self.path / "ballast").unlink()


@pytest.fixture
def disk():
    """A real file system of 32 MB. Only root may mount one."""
    # Not under tmp_path, which PostgreSQL's user may not enter.
    with tempfile.TemporaryDirectory(prefix="towpath-disk-") as folder:
        mount = ["mount", "-t", "tmpfs", "-o", "size=32m,mode=755", "tmpfs", folder]
        if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
            pytest.skip("this user may not mount a tmpfs")
        try:
            yield Disk(Path(folder))
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)
