"""What the peers' definitions share. These files run in a peer's home and environment, not in Towpath's."""

import json
import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path

HOME = Path(__file__).parent
SHAPES = json.loads((HOME / "shapes.json").read_text())


def select_one():
    with closing(sqlite3.connect(HOME / "lite.db")) as database:
        database.execute("SELECT 1").fetchall()


def answer_calls(call):
    """Run each workflow named on standard input. `call` returns the names of the steps that succeeded."""
    for line in sys.stdin:
        succeeded = call(line.strip())
        print(json.dumps({"timestamp": time.time(), "succeeded": succeeded}), flush=True)
