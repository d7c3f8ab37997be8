"""What the operator sets, and the examples that show how."""

import re
import shlex
from pathlib import Path

import pytest
import yaml

from apps.core.errors import Invalid
from apps.ops.agent.settings import load_settings
from apps.ops.cli.agent_run import run

ROOT = Path(__file__).parents[3]


@pytest.fixture
def load(monkeypatch):
    def load(*arguments, **environment):
        usual = {"TOWPATH_AGENT_URL": "https://portal.test", "TOWPATH_AGENT_TOKEN": "tpa_x"}
        for name, value in (usual | environment).items():
            monkeypatch.setenv(name, value)
        return load_settings(**run.make_context("run", list(arguments)).params)

    return load


@pytest.mark.parametrize(
    ("arguments", "environment", "message"),
    [
        ([], {"TOWPATH_AGENT_TOKEN": ""}, "Set TOWPATH_AGENT_TOKEN"),
        (["--allow-folder", ""], {}, "--allow-folder is empty"),
        ([], {"TOWPATH_AGENT_ALLOW_ADDRESS": "db.test"}, "ALLOW_ADDRESS is empty or misspelt"),
        ([], {"TOWPATH_AGENT_ALLOW_FOLDERS": ""}, "ALLOW_FOLDERS is empty or misspelt"),
    ],
)
def test_a_wrong_setting_is_refused(load, arguments, environment, message):
    with pytest.raises(Invalid, match=message):
        load(*arguments, **environment)


def test_it_warns_if_nothing_is_limited(load, caplog):
    assert load().allowlist.is_open
    assert "any server on its network" in caplog.text


def test_the_service_and_the_container_start_with_the_documented_limits(load):
    page = (ROOT / "docs/agents.md").read_text()
    environment = dict(re.findall(r"^(TOWPATH_AGENT_(?:URL|ALLOW_\w+))=(.*)$", page, re.MULTILINE))
    service = shlex.split(re.search("ExecStart=(.*)", page)[1])
    container = yaml.safe_load((ROOT / "docker/agent.yaml").read_text())["services"]["agent"]["command"]

    for _, *arguments in service, container:
        assert arguments[:2] == ["agent", "run"]
        limits = load(*arguments[2:], **environment).allowlist
        assert (len(limits.addresses), limits.folders) == (2, (Path("/srv/drop"),))
