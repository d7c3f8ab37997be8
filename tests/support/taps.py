"""Singer taps for tests: one that follows a script, and one built on singer-sdk."""

import json
import sys
from pathlib import Path

from apps.engine.programs.catalog import Tap

# Isolated, or the modules beside them would hide those of the same names.
SCRIPTED = (sys.executable, "-I", "-S", str(Path(__file__).with_name("scripted_tap.py")))
ON_SDK = (sys.executable, "-I", str(Path(__file__).with_name("sdk_tap.py")))
FIELDS = {"id": {"type": "integer"}, "name": {"type": ["null", "string"]}}


def schema(properties=FIELDS, key=("id",), stream="users"):
    return {"type": "SCHEMA", "stream": stream, "schema": {"properties": properties}, "key_properties": key}


def record(id, name=None, *, stream="users", version=None, **others):
    return {
        "type": "RECORD",
        "stream": stream,
        "record": {"id": id, "name": name, **others},
        "version": version,
    }


def state(value):
    return {"type": "STATE", "value": {"bookmarks": {"users": {"replication_key_value": value}}}}


def activate(version):
    return {"type": "ACTIVATE_VERSION", "stream": "users", "version": version}


def entry(name="users", properties=FIELDS, fields=None, **about):
    """Return a stream of a catalog. `about` is its metadata, and `fields` has that of its fields."""
    metadata = [{"breadcrumb": [], "metadata": {key.replace("_", "-"): one for key, one in about.items()}}]
    metadata += [{"breadcrumb": ["properties", key], "metadata": one} for key, one in (fields or {}).items()]
    return {"tap_stream_id": name, "stream": name, "schema": {"properties": properties}, "metadata": metadata}


class ScriptedTap:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        self.catalog = {"streams": [entry(table_key_properties=["id"])]}
        self.will_send()

    def declare(self, **options):
        return Tap.model_validate({"run": SCRIPTED, "folder": self.folder, **options})

    def will_send(self, *messages, log="", then=0, rewrite=None, end="\n"):
        """A text is printed as it is. `then` is an exit code, wait, hang (with a child), die or repeat."""
        output = "\n".join(one if isinstance(one, str) else json.dumps(one) for one in messages) + end
        catalog = self.catalog if isinstance(self.catalog, str) else json.dumps(self.catalog, indent=2)
        script = {"catalog": catalog, "output": output, "log": log, "then": then, "rewrite": rewrite}
        (self.folder / "script.json").write_text(json.dumps(script))

    @property
    def calls(self):
        file = self.folder / "calls.jsonl"
        lines = file.read_text().splitlines(keepends=True) if file.exists() else []
        return [json.loads(line) for line in lines if line.endswith("\n")]

    def was_given(self, name):
        """Return the config, catalog or state of the last call, or None."""
        return json.loads(self.calls[-1].get(name, "null"))
