import os
import subprocess
import sys
from pathlib import Path


def test_a_few_stand_in_steps_keep_their_leases():
    command = [sys.executable, "-m", "benchmarks.runs.leases", "--steps", "12", "--seconds", "2"]
    env = {name: value for name, value in os.environ.items() if name != "DJANGO_SETTINGS_MODULE"}

    result = subprocess.run(command, cwd=Path(__file__).parents[2], env=env, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
    assert "| 12 | 12 | 12 | 0 | 0 |" in result.stdout
