"""Map the names of LabKey's files, schemas and queries to names in Towpath."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from apps.core.errors import Invalid
from apps.engine.definition.base import NAME_PATTERN
from apps.interop.labkey.etl_xml import Findings, XmlElement

MAX_STEM = 80  # leaves room for a number, within a name's 100 characters
PLAIN = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
Schemas = dict[str, tuple[str, str]]  # a connection and a database's schema, by LabKey's schema in lower case


def make_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", text).lstrip(".-")[:MAX_STEM] or "unnamed"


class UniqueNames:
    """Allocates names that differ in more than letter case, which some file systems ignore."""

    def __init__(self, wanted: Iterable[str] = ()) -> None:
        self._wanted = {make_name(one).lower() for one in wanted}
        self._given: set[str] = set()
        self._numbers: Counter[str] = Counter()

    def allocate(self, text: str) -> str:
        name = stem = make_name(text)
        while name.lower() in self._given or (name != stem and name.lower() in self._wanted):
            self._numbers[stem.lower()] += 1
            name = f"{stem}-{self._numbers[stem.lower()] + 1}"
        self._given.add(name.lower())
        return name


def read_schemas(lines: Iterable[str]) -> Schemas:
    schemas: Schemas = {}
    for line in filter(str.strip, lines):
        schema, _, target = (one.strip() for one in line.partition("="))
        connection, _, inner = (one.strip() for one in target.partition(":"))
        if not schema or not re.match(NAME_PATTERN, connection) or (inner and not PLAIN.fullmatch(inner)):
            raise Invalid(
                f"`{line.strip()}` is no mapping. Write study=warehouse, or study=warehouse:public."
            )
        if schemas.setdefault(schema.lower(), (connection, inner)) != (connection, inner):
            raise Invalid(f"The schema `{schema}` is mapped twice. Keep one.")
    return schemas


@dataclass(frozen=True)
class TableRef:
    connection: str
    table: str

    @property
    def is_plain(self) -> bool:
        """Return whether the table's name needs no quotes in any database's SQL."""
        return all(map(PLAIN.fullmatch, self.table.split(".")))


def take_table(
    part: XmlElement, schemas: Schemas, findings: Findings, keys: Sequence[str] = ("schemaName", "queryName")
) -> TableRef:
    schema, name = map(part.take, keys)
    if not schema or not name:
        findings.problems.append(f"{part.tag} lacks {' or '.join(keys)}. Fill in what is `unnamed`.")
    if re.search('[."]', name):
        findings.problems.append(f"The name `{name}` holds a dot or a quote. Check which table it means.")
    if remote := part.take("remoteSource"):
        schema = f"{remote}.{schema}"
        findings.notes.append(f"`{schema}` was on another LabKey server. Connect to that server's database.")
    connection, inner = schemas.get(schema.lower(), (make_name(schema), ""))
    return TableRef(connection, ".".join(filter(None, [inner, name or "unnamed"])))
