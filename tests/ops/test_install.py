"""Towpath works when installed from git, with nothing left of the checkout. tests/deploy installs a wheel."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.ops.journey import PRICES, Visitor, find_password, read_prices, set_up_prices
from tests.support.processes import Towpath
from tests.support.programs import find_program
from tests.support.stack import embedded_only

CHECKOUT = Path(__file__).resolve().parents[2]

pytestmark = [embedded_only, pytest.mark.timeout(600)]


def call(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def repository(tmp_path):
    """A git repository of the files as they are now, committed or not."""
    git, copy = find_program("git"), tmp_path / "repository"
    for name in call(git, "ls-files", "-z", "-co", "--exclude-standard", cwd=CHECKOUT).split("\0"):
        if (CHECKOUT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, copy / name)
    call(git, "init", cwd=copy)
    call(git, "add", ".", cwd=copy)
    identity = ["-c", "user.name=Test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    call(git, *identity, "commit", "-m", "Test", cwd=copy)
    return copy


def test_towpath_installed_from_git_loads_a_file_and_serves_its_pages(repository, tmp_path):
    uv, environment = find_uv_bin(), tmp_path / "environment"
    call(uv, "venv", "--python", sys.executable, environment, cwd=tmp_path)
    pinned = ["--constraint", CHECKOUT / "constraints.txt"]
    call(uv, "pip", "install", "--python", environment, *pinned, f"git+{repository.as_uri()}", cwd=tmp_path)
    shutil.rmtree(repository)
    # Users work in folders of their own, whose names may be the same as ours or a library's.
    for name in ("config", "apps", "yaml"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text(f"raise SystemExit('Imported the wrong {name}')")

    with Towpath(
        program=environment / "bin/towpath", cwd=tmp_path, TOWPATH_HOME=tmp_path / "home"
    ) as towpath:
        set_up_prices(towpath, tmp_path)
        towpath.run("run", "prices", "--tenant", "acme")
        assert read_prices(tmp_path) == PRICES

        site = towpath.up()
        visitor = Visitor(site.url)
        visitor.sign_in("admin", find_password(site.output, "admin"))
        page = visitor.fetch("/t/acme/")
        assert "prices" in page
        assets = re.findall(r'"(/static/[^"]+)"', page)
        assert assets
        assert all(visitor.fetch(asset) for asset in assets)
