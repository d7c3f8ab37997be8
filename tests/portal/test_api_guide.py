import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from apps.permissions.tokens import create_site_token, create_token
from tests.support.programs import find_program
from tests.support.running import work_off

DOCS = Path(__file__).parents[2] / "docs"


def shorten(answer, like):
    if isinstance(like, dict):
        return {key: shorten(answer.get(key, answer), part) for key, part in like.items()}
    return [shorten(one, like[0]) for one in answer] if isinstance(like, list) else answer


@pytest.mark.parametrize("name", ["api.md", "site-api.md"])
def test_the_guides_examples_give_the_answers_shown(live_server, warehouse, editor, site_admin, name):
    find_program("curl")
    guide = (DOCS / name).read_text()
    _, token = create_token(member=editor) if name == "api.md" else create_site_token(user=site_admin)
    variables = {"PATH": os.environ["PATH"], "API": f"{live_server.url}/api/v1", "TOKEN": token}
    examples = re.findall(r"```sh\n(.*?)```\n```json\n(.*?)```", guide, re.DOTALL)
    assert len(examples) == guide.count("```sh") > 0

    for command, shown in examples:
        answer = json.loads(subprocess.check_output(["sh", "-c", command], env=variables))
        assert shorten(answer, json.loads(shown)) == json.loads(shown), command
        if "id" in answer:
            variables["RUN"] = str(answer["id"])
        work_off()
