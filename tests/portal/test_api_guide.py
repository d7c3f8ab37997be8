import json
import os
import re
import subprocess
from pathlib import Path

from apps.permissions.tokens import create_token
from tests.support.programs import find_program
from tests.support.running import work_off

GUIDE = (Path(__file__).parents[2] / "docs" / "api.md").read_text()


def shorten(answer, like):
    if isinstance(like, dict):
        return {key: shorten(answer.get(key, answer), part) for key, part in like.items()}
    return [shorten(one, like[0]) for one in answer] if isinstance(like, list) else answer


def test_the_guides_examples_give_the_answers_shown(live_server, warehouse, editor):
    find_program("curl")
    token = create_token(member=editor)[1]
    variables = {"PATH": os.environ["PATH"], "API": f"{live_server.url}/api/v1", "TOKEN": token}
    examples = re.findall(r"```sh\n(.*?)```\n```json\n(.*?)```", GUIDE, re.DOTALL)
    assert len(examples) == GUIDE.count("```sh") > 0

    for command, shown in examples:
        answer = json.loads(subprocess.check_output(["sh", "-c", command], env=variables))
        assert shorten(answer, json.loads(shown)) == json.loads(shown), command
        if "id" in answer:
            variables["RUN"] = str(answer["id"])
        work_off()
