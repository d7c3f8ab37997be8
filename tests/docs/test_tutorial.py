"""The commands of docs/tutorial.md, run as they are written there."""

import os
import re
import subprocess

from tests.deploy.compose_runner import CHECKOUT
from tests.support.processes import PROGRAM
from tests.support.stack import embedded_only

pytestmark = embedded_only
BLOCKS = re.compile(r"```sh\n(.*?)```(?:\n```text\n(.*?)```)?", re.DOTALL)
END_OF_BLOCK = "--- end of block ---"
# So that `until` ends, and the test fails, if the schedule never fires.
IMPATIENT_SLEEP = "sleep() { ((++naps < 300)) || exit; command sleep 0.2; }"


def test_the_tutorial_prints_what_it_shows(towpath, tmp_path):
    page = (CHECKOUT / "docs/tutorial.md").read_text()
    # The first section installs and starts Towpath, which the fixture does here.
    blocks = BLOCKS.findall(page.partition("\n## 2. ")[2])
    script = "".join(f"{commands}echo {END_OF_BLOCK}\n" for commands, _ in blocks)
    towpath.up("--concurrency", 1)

    printed = subprocess.run(
        ["bash", "-c", f"exec 2>&1; {IMPATIENT_SLEEP}\n{script}"],
        env=towpath.env | {"PATH": f"{PROGRAM.parent}:{os.environ['PATH']}"},
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        text=True,
    ).stdout

    outputs = printed.split(END_OF_BLOCK)[:-1]
    assert len(outputs) == len(blocks) > 0, printed
    for (_, shown), output in zip(blocks, outputs, strict=True):
        assert "Error:" not in output
        for line in shown.splitlines():
            pattern = ".*".join(re.escape(part.strip()) for part in line.split("..."))
            assert re.search(f"^{pattern}$", output, re.MULTILINE), f"{line}\nis not in:\n{output}"
