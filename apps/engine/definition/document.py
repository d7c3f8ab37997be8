"""YAML text as plain data that remembers its lines."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from operator import getitem
from typing import Any

import yaml

MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 80
MAX_VALUES = 300_000  # once aliases are expanded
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
        super().__init__("\n".join(map(str, problems)))
        self.problems = problems


@dataclass
class Document:
    data: Any = None
    lines: dict[Location, int] = field(default_factory=dict)

    def find_line(self, location: Location) -> int:
        """The line of a key or item or, where that is missing, of the nearest thing that holds it."""
        while location and location not in self.lines:
            location = location[:-1]
        return self.lines.get(location, 1)

    def find_value(self, key: str, value: str) -> int:
        """The first line on which a key has a value."""
        for location, line in self.lines.items():
            if location[-1:] == (key,):
                with suppress(LookupError, TypeError):  # a key that was inherited and then overridden
                    if str(reduce(getitem, location, self.data)) == value:
                        return line
        return 1


def read_document(text: str) -> Document:
    if len(text) > MAX_CHARACTERS:
        raise DefinitionError(Problem(1, f"A definition may have {MAX_CHARACTERS:,} characters at most."))
    try:
        _refuse_deep_nesting(text)
        root = yaml.compose(text, Loader=yaml.CSafeLoader)
    except yaml.MarkedYAMLError as error:
        raise DefinitionError(_describe_syntax_error(error, text)) from None
    except yaml.YAMLError as error:
        raise DefinitionError(Problem(1, f"This is not YAML: {str(error).splitlines()[0]}.")) from None
    except UnicodeEncodeError:
        raise DefinitionError(Problem(1, "The text holds a broken Unicode character.")) from None
    document = Document()
    if root is not None:
        document.data = _Builder(document).build(root, ())
    return document


def _refuse_deep_nesting(text: str) -> None:
    # The composer recurses in C, where too deep a document would crash the process.
    depth = 0
    for event in yaml.parse(text, Loader=yaml.CSafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise _refuse(event, f"A definition may nest {MAX_DEPTH} levels deep at most.")


def _describe_syntax_error(error: yaml.MarkedYAMLError, text: str) -> Problem:
    line = error.problem_mark.line if error.problem_mark else 0
    if "another document" in (error.problem or ""):
        return Problem(line + 1, "A second document starts here. Give each workflow a file of its own.")
    lines = text.splitlines()
    for number in (line, max(line - 1, 0)):
        for mark, mend in STRAY_MARKS.items():
            if mark in "".join(lines[number : number + 1]):
                return Problem(number + 1, mend)
    context = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
    return Problem(
        line + 1,
        f"This is not valid YAML: {error.problem}{context}. Check the indentation, and put quotes around "
        "text that holds a colon or starts with a symbol.",
    )


def _refuse(place: Any, message: str) -> DefinitionError:
    return DefinitionError(Problem(place.start_mark.line + 1, message))


class _Builder:
    def __init__(self, document: Document) -> None:
        self.lines = document.lines
        self.values = 0

    def build(self, node: yaml.Node, location: Location, depth: int = 0) -> Any:
        self.values += 1
        if self.values > MAX_VALUES or depth > MAX_DEPTH:
            raise _refuse(
                node, f"Aliases may expand to {MAX_VALUES:,} values and {MAX_DEPTH} levels at most."
            )
        self.lines.setdefault(location, node.start_mark.line + 1)
        if isinstance(node, yaml.MappingNode):
            return self._build_mapping(node, location, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, (*location, index), depth + 1) for index, item in enumerate(node.value)]
        assert isinstance(node, yaml.ScalarNode)
        if "\0" in node.value:
            raise _refuse(node, "A definition cannot hold the NUL character.")
        return node.value if node.style else _read_plain(node.value)

    def _build_mapping(self, node: yaml.MappingNode, location: Location, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _refuse(key, "A key must be plain text. Put quotes around a value that starts with {.")
            if key.tag == "tag:yaml.org,2002:merge":
                for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(base, yaml.MappingNode):
                        raise _refuse(key, "`<<` needs the alias of a mapping.")
                    inherited = self.build(base, location, depth) | inherited
                continue
            if key.value in own:
                raise _refuse(
                    key, f"`{key.value}` is given twice. Remove one, or start a new item with `- `."
                )
            self.lines[*location, key.value] = key.start_mark.line + 1
            own[key.value] = self.build(value, (*location, key.value), depth)
        return inherited | own


def _read_plain(text: str) -> Any:
    """An unquoted value. Unlike YAML 1.1, this leaves `no`, `01569`, `1.10` and `02:30` as typed."""
    if text in ("", "~", "null", "Null", "NULL"):
        return None
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"0|-?[1-9][0-9]{0,37}", text):
        return int(text)
    if re.fullmatch(r"-?[0-9]+\.[0-9]+", text) and repr(float(text)) == text:
        return float(text)
    return text
