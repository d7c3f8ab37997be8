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


@pytest.mark.parametrize("api", ["tenant", "site"])
def test_the_guides_examples_give_the_answers_shown(live_server, warehouse, editor, site_admin, api):
    find_program("curl")
    tenant_guide, site_guide = (DOCS / "api.md").read_text().split("## The site API")
    guide = tenant_guide if api == "tenant" else site_guide
    _, token = create_token(member=editor) if api == "tenant" else create_site_token(user=site_admin)
    variables = {"PATH": os.environ["PATH"], "API": f"{live_server.url}/api/v1", "TOKEN": token}
    examples = re.findall(r"```sh\n(.*?)```\n```json\n(.*?)```", guide, re.DOTALL)
    assert len(examples) == guide.count("```sh\n") > 0

    for command, shown in examples:
        answer = json.loads(subprocess.check_output(["sh", "-c", command], env=variables))
        assert shorten(answer, json.loads(shown)) == json.loads(shown), command
        if "id" in answer:
            variables["RUN"] = str(answer["id"])
        work_off()
