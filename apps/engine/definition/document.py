"""Reads YAML text into plain data, and records the line of each key and item."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import yaml

MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 80
MAX_VALUES = 300_000  # once aliases are expanded
MAX_EXPANDED_CHARACTERS = 10_000_000
MAX_PROBLEMS = 20  # that one refusal lists
NUMBER = re.compile(r"(0|-?[1-9][0-9]{0,37})|-?[0-9]+\.[0-9]+")
# What an editor or a web page leaves behind. YAML's own message for these names no cause.
STRAY_MARKS = {
    "\t": "YAML does not allow tabs here. Indent with spaces.",
    "\u00a0": "This line holds a no-break space, as text copied from a web page does. Type a plain space.",
    "```": "Remove the ``` lines around the YAML.",
}

Location = tuple[str | int, ...]


@dataclass(frozen=True)
class Problem:
    line: int
    message: str

    def __str__(self) -> str:
        return f"Line {self.line}: {self.message}"


class DefinitionError(Exception):
    def __init__(self, *problems: Problem) -> None:
        self.problems = problems[:MAX_PROBLEMS]
        super().__init__("\n".join(map(str, self.problems)))


@dataclass
class Document:
    data: Any = None
    first_line: int = 1
    # For lists and mappings that span lines: the line of each item or key that is not on their own.
    lines: list[dict[str | int, int]] = field(default_factory=list)
    positions: dict[int, int] = field(default_factory=dict)  # in `lines`, by a list's or mapping's `id`

    def get_line(self, holder: object, part: str | int, otherwise: int) -> int:
        position = self.positions.get(id(holder))
        return otherwise if position is None else self.lines[position].get(part, otherwise)

    def set_line(self, holder: object, part: str | int, line: int) -> None:
        if (position := self.positions.setdefault(id(holder), len(self.lines))) == len(self.lines):
            self.lines.append({})
        self.lines[position][part] = line

    def find_line(self, location: Location) -> int:
        """Return the line of a key or item or, where that is missing, of its nearest parent."""
        line, holder = self.first_line, self.data
        with suppress(LookupError, TypeError):
            for part in location:
                line, holder = self.get_line(holder, part, line), holder[part]
        return line

    def find_values(self, key: str) -> dict[str, int]:
        """Return each value that a key has anywhere in the document, with its first line."""
        found: dict[str, int] = {}

        def visit(holder: Any, outer_line: int) -> None:
            for part, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
                if isinstance(value, dict | list):
                    visit(value, self.get_line(holder, part, outer_line))
                elif part == key:
                    found.setdefault(str(value), self.get_line(holder, part, outer_line))

        visit(self.data, self.first_line)
        return found


def read_document(text: str, subject: str = "definition") -> Document:
    """`subject` is what messages call the text."""
    if len(text) > MAX_CHARACTERS:
        raise DefinitionError(Problem(1, f"A {subject} may have {MAX_CHARACTERS:,} characters at most."))
    try:
        return _Builder(text, subject).read()
    except yaml.MarkedYAMLError as error:
        raise DefinitionError(_describe_syntax_error(error, text)) from None
    except yaml.YAMLError as error:
        raise DefinitionError(Problem(1, f"This is not YAML: {str(error).splitlines()[0]}.")) from None
    except UnicodeEncodeError:
        raise DefinitionError(Problem(1, "The text holds a broken Unicode character.")) from None


def _describe_syntax_error(error: yaml.MarkedYAMLError, text: str) -> Problem:
    line = error.problem_mark.line if error.problem_mark else 0
    lines = text.splitlines()
    for number in (line, max(line - 1, 0)):
        for mark, advice in STRAY_MARKS.items():
            if mark in "".join(lines[number : number + 1]):
                return Problem(number + 1, advice)
    context = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
    return Problem(
        line + 1,
        f"This is not valid YAML: {error.problem}{context}. Check the indentation, and put quotes around "
        "text that holds a colon or starts with a symbol.",
    )


def _refuse(place: Any, message: str) -> DefinitionError:
    return DefinitionError(Problem(place.start_mark.line + 1, message))


class _Anchor(NamedTuple):
    value: Any
    text: str | None  # of a scalar, which may serve as a key
    values: int
    characters: int
    levels: int


class _Builder:
    """Builds from the parser's events, since PyYAML's tree of nodes takes many times the time and memory.

    An alias shares its anchor's value, and counts toward the limits as if it had been written out.
    """

    def __init__(self, text: str, subject: str) -> None:
        self.subject = subject
        self.next_event: Callable[[], Any] = yaml.CSafeLoader(text).get_event
        self.document = Document()
        self.anchors: dict[str, _Anchor] = {}
        self.merged: list[Any] = []  # kept alive, so that nothing else gets their `id`
        self.values = self.characters = self.deepest = 0

    def read(self) -> Document:
        self.next_event()
        if isinstance(self.next_event(), yaml.DocumentStartEvent):
            event = self.next_event()
            self.document.first_line = event.start_mark.line + 1
            self.document.data = self._build(event, self.document.first_line, 0)
            self.next_event()
            if isinstance(event := self.next_event(), yaml.DocumentStartEvent):
                raise _refuse(event, "A second document starts here. Give each a file of its own.")
        return self.document

    def _build(self, event: Any, line: int, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            anchor = self._find_anchor(event)
            self._count(event, anchor.values, anchor.characters, depth + anchor.levels)
            return anchor.value
        if event.anchor is None:
            return self._build_new(event, line, depth)
        # An alias inside its own anchor would never end.
        self.anchors[event.anchor] = _Anchor(None, None, MAX_VALUES, 0, 0)
        values, characters, deepest, self.deepest = self.values, self.characters, self.deepest, depth
        value = self._build_new(event, line, depth)
        sizes = self.values - values, self.characters - characters, self.deepest - depth
        self.anchors[event.anchor] = _Anchor(value, getattr(event, "value", None), *sizes)
        self.deepest = max(deepest, self.deepest)
        return value

    def _build_new(self, event: Any, line: int, depth: int) -> Any:
        if isinstance(event, yaml.ScalarEvent):
            self._count(event, 1, len(event.value), depth)
            if "\0" in event.value:
                raise _refuse(event, f"A {self.subject} cannot hold the NUL character.")
            return event.value if event.style else _read_plain(event.value)
        if depth >= MAX_DEPTH:
            raise _refuse(event, f"A {self.subject} may nest {MAX_DEPTH} levels deep at most.")
        self._count(event, 1, 0, depth + 1)
        if isinstance(event, yaml.MappingStartEvent):
            return self._build_mapping(line, depth + 1)
        items: list[Any] = []
        while not isinstance(event := self.next_event(), yaml.SequenceEndEvent):
            items.append(self._build(event, self._note_line(items, len(items), event, line), depth + 1))
        return items

    def _build_mapping(self, line: int, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        bases: list[dict[str, Any]] = []
        while not isinstance(event := self.next_event(), yaml.MappingEndEvent):
            key = self._read_key(event)
            if key == "<<" and not getattr(event, "style", None):
                given = self._build(self.next_event(), line, depth - 1)
                given = given if isinstance(given, list) else [given]
                if not all(isinstance(base, dict) for base in given):
                    raise _refuse(event, "`<<` needs the alias of a mapping.")
                bases += given
            elif key in own:
                raise _refuse(event, f"`{key}` is given twice. Remove one, or start a new item with `- `.")
            else:
                own[key] = self._build(self.next_event(), self._note_line(own, key, event, line), depth)
        if bases:
            self._inherit(own, bases)
        return own

    def _inherit(self, own: dict[str, Any], bases: list[dict[str, Any]]) -> None:
        """Apply a YAML merge key. Inherited keys come first, and of several bases the first wins."""
        self.merged += bases
        written = dict(own)
        own.clear()
        for base in reversed(bases):
            own.update(base)
            for key in base.keys() - written.keys():
                if line := self.document.get_line(base, key, 0):
                    self.document.set_line(own, key, line)
        own.update(written)

    def _read_key(self, event: Any) -> str:
        is_alias = isinstance(event, yaml.AliasEvent)
        key: str | None = self._find_anchor(event).text if is_alias else getattr(event, "value", None)
        if key is None:
            raise _refuse(event, "A key must be plain text. Put quotes around a value that starts with {.")
        if event.anchor and not is_alias:
            self._build(event, 0, 0)
        self.characters += len(key)
        return key

    def _find_anchor(self, event: Any) -> _Anchor:
        if event.anchor not in self.anchors:
            raise _refuse(
                event,
                f"There is no anchor `&{event.anchor}` above. Put quotes around text that starts with *.",
            )
        return self.anchors[event.anchor]

    def _note_line(self, holder: object, part: str | int, event: Any, outer_line: int) -> int:
        line: int = event.start_mark.line + 1
        if line != outer_line:
            self.document.set_line(holder, part, line)
        return line

    def _count(self, event: Any, values: int, characters: int, depth: int) -> None:
        self.values += values
        self.characters += characters
        if depth > self.deepest:
            self.deepest = depth
        if self.values > MAX_VALUES or self.characters > MAX_EXPANDED_CHARACTERS or depth > MAX_DEPTH:
            raise _refuse(
                event,
                f"Aliases included, a {self.subject} may have {MAX_VALUES:,} values, "
                f"{MAX_EXPANDED_CHARACTERS:,} characters and {MAX_DEPTH} levels at most.",
            )


def _read_plain(text: str) -> Any:
    """Read an unquoted value. Unlike YAML 1.1, this leaves `no`, `01569`, `1.10` and `02:30` as typed."""
    if text in ("", "~", "null", "Null", "NULL"):
        return None
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if not (number := NUMBER.fullmatch(text)):
        return text
    if number[1]:
        return int(text)
    return float(text) if repr(float(text)) == text else text
