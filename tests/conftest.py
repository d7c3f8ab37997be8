import gc
import os
from pathlib import Path

import pytest
from django.db.models.signals import post_migrate
from hypothesis import HealthCheck, settings

from tests.support import stack

pytest_plugins = [
    "tests.support.browser",
    "tests.support.cast",
    "tests.support.depot",
    "tests.support.mysql",
    "tests.support.orders",
    "tests.support.processes",
    "tests.support.remote_agent",
    "tests.support.running",
    "tests.support.servers",
    "tests.support.s3",
    "tests.support.sftp",
    "tests.support.backfills",  # these last, since they import some of the others
    "tests.support.bastion",
    "tests.support.full_site",
    "tests.support.network",
    "tests.support.search",
]

# Tests write a file and load it at once. Those about files that still grow take this away.
os.environ["TOWPATH_FILE_QUIET_SECONDS"] = "0"

# The same examples on every run, and no verdict that depends on how busy the machine is.
settings.register_profile(
    "towpath", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("towpath")


def pytest_collection_modifyitems(items):
    for item in items:
        if "browser" in item.fixturenames:
            item.add_marker("browser")


def pytest_collection_finish():
    # Otherwise each full garbage collection goes through every module and test again.
    gc.freeze()


@pytest.fixture(scope="session")
def django_db_modify_db_settings():
    """Take the place of pytest-django's renaming: each test process has its own home and servers."""
    # Towpath has roles of its own. Making Django's permissions again took most of each flush of the database.
    post_migrate.disconnect(dispatch_uid="django.contrib.auth.management.create_permissions")
    with stack.running():
        yield


@pytest.fixture(scope="session")
def shared_data():
    """The folder of public sample files that sits beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("../shared/data is not there")
    return folder
