"""Read LabKey's XML, and track what was read, so that anything left unconverted can be reported."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import fromstring

from apps.core.errors import Invalid

NAMESPACE = "{http://labkey.org/etl/xml}"
MAX_BYTES = 1_000_000
MAX_ELEMENTS = 10_000


class XmlElement:
    """An element whose attributes, children and text can each be taken once."""

    def __init__(self, element: Element) -> None:
        self.tag = element.tag.removeprefix(NAMESPACE)
        self._attributes = dict(element.attrib)
        self._text = "".join([element.text or "", *(child.tail or "" for child in element)]).strip()
        self._children = list(element)
        self._taken: list[XmlElement] = []

    def take_exactly(self, name: str) -> str | None:
        return self._attributes.pop(name, None)

    def take(self, name: str) -> str:
        return (self.take_exactly(name) or "").strip()

    def take_text(self) -> str:
        text, self._text = self._text, ""
        return text

    def take_children(self, tag: str, *, limit: int | None = None) -> list["XmlElement"]:
        found = [child for child in self._children if child.tag.removeprefix(NAMESPACE) == tag][:limit]
        gone = set(found)
        self._children = [child for child in self._children if child not in gone]
        parts = [XmlElement(child) for child in found]
        self._taken += parts
        return parts

    def take_child(self, tag: str) -> "XmlElement | None":
        return next(iter(self.take_children(tag, limit=1)), None)

    def take_child_text(self, tag: str) -> str:
        return child.take_text() if (child := self.take_child(tag)) else ""

    def take_list(self, outer: str, inner: str) -> list["XmlElement"]:
        return [one for group in self.take_children(outer) for one in group.take_children(inner)]

    def take_rest(self) -> Iterator[str]:
        """Describe everything that was not taken, in this element and under its taken children."""
        yield from (f'{self.tag}: {name}="{value}"' for name, value in self._attributes.items())
        if text := self.take_text():
            yield f'{self.tag}: the text "{text}"'
        for child in self._children:
            yield f"{self.tag}: {' '.join(map(_format_element, child.iter()))}"
        self._attributes, self._children = {}, []
        for part in self._taken:
            yield from part.take_rest()


def _format_element(element: Element) -> str:
    attributes = "".join(f' {name}="{value}"' for name, value in element.attrib.items())
    return f"<{element.tag.removeprefix(NAMESPACE)}{attributes}>{(element.text or '').strip()}"


def read_etl(data: bytes) -> XmlElement:
    if len(data) > MAX_BYTES:
        raise Invalid(f"An ETL definition may have {MAX_BYTES:,} bytes. Split it into several.")
    try:
        root = fromstring(data, forbid_dtd=True)
    except DefusedXmlException:
        raise Invalid("It has a DOCTYPE, which ETL definitions do not use. Remove that.") from None
    except (ParseError, LookupError, ValueError) as error:
        raise Invalid(f"It cannot be read as XML: {error}. Fix that, and save it as UTF-8.") from None
    if root.tag.removeprefix(NAMESPACE) != "etl":
        raise Invalid(f"Its root is <{root.tag}>, not LabKey's <etl>. Look in the module's etls folder.")
    if sum(1 for _ in root.iter()) > MAX_ELEMENTS:
        raise Invalid(f"An ETL definition may have {MAX_ELEMENTS:,} elements. Split it into several.")
    return XmlElement(root)


@dataclass
class Findings:
    """The problems and notes for one step, or for the whole file."""

    problems: list[str] = field(default_factory=list)  # each needs a person
    notes: list[str] = field(default_factory=list)

    def ignore(self, part: XmlElement, reasons: dict[str, str]) -> None:
        for name, reason in reasons.items():
            if value := part.take(name):
                self.notes.append(f'{name}="{value}" is ignored: {reason}.')

    def add_rest(self, part: XmlElement) -> None:
        self.problems += (f"This was not converted. {rest}" for rest in part.take_rest())
