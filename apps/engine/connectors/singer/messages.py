"""Reads the messages that a tap prints, for one of its streams."""

import json
import re
from collections import Counter
from collections.abc import Collection
from decimal import Decimal
from typing import Any, TypedDict

import msgspec

from apps.engine.columns import Reject
from apps.engine.connectors.singer.catalog import list_names
from apps.engine.connectors.singer.records import RecordSpool
from apps.engine.connectors.singer.types import Fields, add_fields
from apps.engine.errors import StepError
from apps.engine.programs.transcript import Transcript
from apps.engine.values.json_marks import is_too_deep
from apps.engine.values.json_text import TOO_DEEP, JsonObject, Verbatim, decode, dump, is_python_json

MAX_LINE_BYTES = 32_000_000
MAX_STATE_CHARACTERS = 4_000_000
MAX_OUTPUT_BYTES = 50_000_000_000
MAX_STREAMS = 1_000
_TYPE = re.compile(r'"type"\s*:\s*"(record|schema|state|activate_version|batch)"', re.IGNORECASE)


class _Message(TypedDict, total=False):
    """What says where a message goes. A record stays as text, to be split together with many others."""

    type: Any
    stream: Any
    version: Any
    record: msgspec.Raw


_decode_message = msgspec.json.Decoder(_Message, float_hook=Decimal).decode
# A field's type depends on how its numbers are written: 1e2 is not an integer.
_decode_python = json.JSONDecoder(parse_float=Verbatim, object_pairs_hook=JsonObject).decode


def _parse(line: bytes) -> _Message | None:
    try:
        return _decode_message(line)
    except (msgspec.DecodeError, ArithmeticError):
        # msgspec refuses NaN, which a tap in Python may write.
        if not line.startswith(b"{") or not is_python_json(text := line.decode()):
            return None
    get = dict(decode(text)).get
    record = msgspec.Raw(dump(dict(_decode_python(text)).get("record")))
    return _Message(type=get("type"), stream=get("stream"), version=get("version"), record=record)


class Messages:
    """Takes a tap's standard output. `names` are what it may call the stream."""

    def __init__(self, tap: str, names: Collection[str], records: RecordSpool, strays: Transcript) -> None:
        self.tap, self.names, self.records, self.strays = tap, names, records, strays
        self.lines = self.size = 0
        self.has_any = False
        self.fields: Fields | None = None  # of every SCHEMA, once one has come
        self.schema: dict[str, Any] = {}  # the last
        self.key: list[str] | None = None
        self.version: str | None = None  # the last that a record or an ACTIVATE_VERSION named
        self.is_activated = False  # an ACTIVATE_VERSION has named that version
        self.other_streams: Counter[str] = Counter()
        self._state: dict[str, Any] | None = None  # the last STATE message
        self._schema_line = ""
        self._unfinished = bytearray()

    @property
    def state(self) -> str | None:
        """The last state as JSON, with its numbers exact, or None if the tap has sent none."""
        return dump(self._state["value"]) if self._state else None

    def add(self, chunk: bytes) -> None:
        self.size += len(chunk)
        if self.size > MAX_OUTPUT_BYTES:
            raise self._refuse(f"printed over {MAX_OUTPUT_BYTES:,} bytes. Ask for less with its settings")
        whole, newline, rest = chunk.rpartition(b"\n")
        if len(self._unfinished) + len(chunk.partition(b"\n")[0]) > MAX_LINE_BYTES:
            raise self._refuse(f"printed a line of over {MAX_LINE_BYTES:,} bytes")
        if newline:
            for line in (self._unfinished + whole).split(b"\n"):
                self._take_line(line)
            self._unfinished.clear()
        self._unfinished += rest

    def finish(self) -> None:
        self.add(b"\n")

    def _take_line(self, raw: bytearray) -> None:
        self.lines += 1
        try:
            line = raw.decode().strip(" \t\r\ufeff")
        except UnicodeError:
            self._take_unreadable(raw.decode(errors="replace"), "The line is not UTF-8.")
            return
        if not line:
            return
        if is_too_deep(encoded := line.encode()):
            self._take_unreadable(line, f"The record is {TOO_DEEP}.")
            return
        if (message := _parse(encoded)) is None:
            self._take_unreadable(line, "The line is not one valid JSON object.")
            return
        kind, stream = str(message.get("type")).upper(), message.get("stream")
        if kind not in ("RECORD", "SCHEMA", "STATE", "ACTIVATE_VERSION", "BATCH"):
            self._log_stray(line)  # The specification allows any other type.
            return
        self.has_any = True
        if kind == "STATE":
            self._take_state(line)
        elif not isinstance(stream, str):
            raise self._refuse(f"printed a {kind} without a stream, on line {self.lines:,}")
        elif stream not in self.names:
            if stream in self.other_streams or len(self.other_streams) < MAX_STREAMS:
                self.other_streams[stream] += kind in ("RECORD", "BATCH")
        elif kind == "RECORD":
            self._take_record(message)
        elif kind == "SCHEMA":
            self._take_schema(line)
        elif kind == "BATCH":
            raise self._refuse("sends its records as BATCH files. Remove `batch_config` from its settings")
        else:
            self.version, self.is_activated = str(message.get("version")), True
            self.records.activate(self.version)

    def _take_unreadable(self, line: str, reason: str) -> None:
        """Tell a damaged message, which must not be lost, from a line that was meant for people."""
        types = {name.upper() for name in _TYPE.findall(line)}
        if types == {"RECORD"}:
            self.has_any = True
            self.records.reject(Reject("invalid_json", reason, "", line))
        elif types or line.startswith('{"'):
            raise self._refuse_unreadable()
        else:
            self._log_stray(line)

    def _log_stray(self, line: str) -> None:
        self.strays.add(f"{line}\n".encode())

    def _take_record(self, message: _Message) -> None:
        if (version := message.get("version")) is not None and (version := str(version)) != self.version:
            self.version, self.is_activated = version, False
        self.records.add(bytes(message.get("record", b"null")), version)

    def _take_state(self, line: str) -> None:
        if len(line) > MAX_STATE_CHARACTERS:
            raise self._refuse(f"printed a STATE of over {MAX_STATE_CHARACTERS:,} characters")
        try:
            self._state = dict(decode(line))
        except (ValueError, ArithmeticError):  # A number is too large for Python.
            raise self._refuse_unreadable() from None
        if "value" not in self._state:
            raise self._refuse(f"printed a STATE without a value, on line {self.lines:,}")

    def _take_schema(self, line: str) -> None:
        # A child stream repeats its SCHEMA for each record of its parent.
        if line == self._schema_line:
            return
        try:
            self._schema_line, message = line, json.loads(line)
        except ValueError:  # A number is too large for Python.
            raise self._refuse_unreadable() from None
        schema, key = message.get("schema"), list_names(message.get("key_properties"))
        if not isinstance(schema, dict):
            raise self._refuse(f"printed a SCHEMA without a schema, on line {self.lines:,}")
        if self.records.count and self.key not in (None, key):
            raise self._refuse(f"changed the key of {self.records.stream} in mid-stream. Run the step again")
        if self.fields is None or not self.records.count:
            self.fields = {}
        self.key, self.schema = key, schema
        add_fields(self.fields, schema, schema)

    def _refuse_unreadable(self) -> StepError:
        return self._refuse(f"printed a message that cannot be read, on line {self.lines:,}")

    def _refuse(self, what: str) -> StepError:
        return StepError("bad_tap_output", f"Nothing was loaded, since {self.tap} {what}.")
