"""Splits XML into arrays of elements, since making an object for each of a sheet's tags takes far too long.

Expat parses each distinct tag, and checks that the XML is well formed. Namespaces are ignored.
"""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple
from xml.etree.ElementTree import fromstring
from xml.parsers import expat
from xml.sax.saxutils import escape

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from apps.engine.values.arrays import patch, read_bytes

Indexes = NDArray[np.intp]

# The limit for one row or string. A tag counts as more than its own bytes, since arrays describe it.
MAX_ELEMENT_BYTES = 16_000_000
TAG_BYTES = 80
# A sheet has 1,048,576 rows.
ROW_DIGITS = 7

_TAG = re.compile(rb"""<(?:[^<>"']++|"[^<"]*+"|'[^<']*+')*+>""")
# A comment, an instruction, a CDATA section, or the start of one of them whose end has yet to be read.
_MARKUP = re.compile(rb"<!--(?:[^-]++|-(?!-))*+-->|<\?.*?\?>|<!\[CDATA\[(.*?)]]>|(<[!?].*)", re.DOTALL)
_IS_SPACE = np.isin(np.arange(256), list(b"\t\r\n"))
_DECLARED_ENCODING = re.compile(rb"""<\?xml[^>]*\sencoding\s*=\s*["']([\w.-]+)""")


class ElementTooLong(Exception):
    pass


class Tag(NamedTuple):
    name: str  # without its prefix, and empty for an end tag
    attributes: Mapping[str, str]
    step: int  # 1 for a start tag, -1 for an end tag and 0 for an empty element


@dataclass(frozen=True)
class Elements:
    """A run of whole elements and their ancestors. An element is known by the index of its start tag."""

    tags: list[Tag]  # the distinct ones
    codes: Indexes  # each tag's place in `tags`
    parents: Indexes  # -1 for the root and for end tags
    # The number that ends each tag's attribute `r`. In `tags` it is zeros, so that all rows have the same.
    references: Indexes
    pieces: pa.BinaryArray  # each tag, then the text that follows it

    def map(self, elements: Indexes, read: Callable[[Tag], int]) -> Indexes:
        """Apply a function to the elements' tags, once for each distinct tag."""
        codes = self.codes[elements]
        results = np.zeros(len(self.tags), np.intp)
        used = np.flatnonzero(np.bincount(codes))
        results[used] = [read(self.tags[code]) for code in used.tolist()]
        return results[codes]

    @cached_property
    def _names(self) -> NDArray[np.object_]:
        return np.array([tag.name for tag in self.tags], object)

    def find(self, name: str) -> Indexes:
        is_named = self._names == name
        return np.flatnonzero(is_named[self.codes]) if is_named.any() else np.empty(0, np.intp)

    def find_children(self, parents: Indexes, name: str) -> tuple[Indexes, Indexes]:
        """Return the children of that name, and for each its parent's place in `parents`."""
        if not len(named := self.find(name)):
            return named, named
        places = np.full(len(self.codes) + 1, -1)
        places[parents] = np.arange(len(parents))
        owners = places[self.parents[named]]
        return named[owners >= 0], owners[owners >= 0]

    def list_children(self, parent: str, name: str) -> list[Mapping[str, str]]:
        """Return the attributes of each element of that name in a parent of that name."""
        parents = self.find(parent)
        # Hancom Office writes some children in two forms, of which the fallback is the standard one.
        fallbacks, _ = self.find_children(self.find_children(parents, "AlternateContent")[0], "Fallback")
        children, _ = self.find_children(np.append(parents, fallbacks), name)
        return [self.tags[code].attributes for code in self.codes[children].tolist()]

    def read_texts(self, elements: Indexes) -> pa.StringArray:
        """Return the text with which each element starts, or null for one that is a single tag."""
        is_empty = self.map(elements, lambda tag: tag.step) == 0
        texts = self.pieces.take(pa.array(2 * elements + 1, mask=is_empty)).view(pa.string())
        if b"&" in (held := bytes(read_bytes(texts))) or b"\r" in held:
            return patch(texts, pc.match_substring_regex(texts, "[&\r]"), _decode_texts)
        return texts


def _decode_texts(texts: pa.StringArray) -> pa.StringArray:
    items = "</t><t>".join(pc.replace_substring(texts, ">", "&gt;").to_pylist())
    root = fromstring(f"<a><t>{items}</t></a>")
    return pa.array([child.text for child in root], pa.string())


def split_elements(chunks: Iterable[bytes], depth: int) -> Iterator[Elements]:
    """Yield a document in runs, each of which ends with a whole element at `depth` below the root."""
    known: dict[bytes, Tag] = {}
    held = b""
    for chunk in _recode(chunks):
        data, unfinished = _drop_markup(held + chunk)
        starts, ends = _find_tags(data)
        held = data + unfinished
        if len(starts):
            blanked, references = _blank_references(data, starts, ends)
            distinct, codes = _number_tags(_cut(blanked, starts, ends))
            known |= _parse_tags([text for text in distinct if text not in known])
            known = {text: known[text] for text in distinct}
            tags = list(known.values())
            steps = np.array([tag.step for tag in tags])[codes]
            levels = np.cumsum(steps)  # how many elements are open after each tag
            bounds = np.flatnonzero(levels <= depth)
            if np.diff(ends[bounds] + TAG_BYTES * bounds).max(initial=0) > MAX_ELEMENT_BYTES:
                raise ElementTooLong
            count = bounds[-1] + 1
            _check_form(data, codes, ends[bounds], bounds, levels[bounds] == depth)
            parents = _find_parents(steps[:count], levels[:count], depth)
            yield Elements(tags, codes[:count], parents, references, _cut(data, starts, ends))
            opened = [np.flatnonzero(levels[:count] < level) for level in range(1, levels[count - 1] + 1)]
            ancestors = [above[-1] + 1 if len(above) else 0 for above in opened]
            context = b"".join(data[starts[at] : ends[at]] for at in ancestors) or b"<ended/>"
            held = context + held[ends[count - 1] :]
        if len(held) + TAG_BYTES * held.count(b"<") > MAX_ELEMENT_BYTES:
            raise ElementTooLong
    expat.ParserCreate("utf-8").Parse(held, True)


def _check_form(
    data: bytes, codes: Indexes, ends: Indexes, lasts: Indexes, is_inside: NDArray[np.bool_]
) -> None:
    """Have Expat parse the data, without the elements that differ from an earlier one only in plain text.

    The data is in parts, each with its last byte in `ends` and its last tag in `lasts`. One that is inside
    the parent of the elements at both its ends is a whole element.
    """
    offsets = (np.append(0, lasts + 1) * codes.itemsize).astype(np.int32)
    shapes = np.asarray(_make_binaries(offsets, codes).dictionary_encode().indices)
    is_whole = is_inside & np.append(False, is_inside[:-1])
    is_needed = ~is_whole
    is_needed[np.flatnonzero(is_whole)[np.unique(shapes[is_whole], return_index=True)[1]]] = True
    view = np.frombuffer(data, np.uint8, ends[-1])
    odd = np.flatnonzero((view < ord(" ")) | (view == ord("&")))
    is_needed[np.searchsorted(ends, odd[~_IS_SPACE[view[odd]]], "right")] = True
    parts = _make_binaries(np.append(0, ends).astype(np.int32), data).filter(is_needed)
    expat.ParserCreate("utf-8").Parse(read_bytes(parts))


def _recode(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the chunks in UTF-8."""
    decoder = None
    for chunk in chunks:
        decoder = decoder or codecs.getincrementaldecoder(_find_encoding(chunk))()
        yield decoder.decode(chunk).encode()


def _find_encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if declared := _DECLARED_ENCODING.match(start):
        return declared[1].decode()
    return {b"<\0": "utf-16-le", b"\0<": "utf-16-be"}.get(start[:2], "utf-8-sig")


def _drop_markup(data: bytes) -> tuple[bytes, bytes]:
    """Return the data with only tags and text in it, and any unfinished comment or such at its end."""
    unfinished = b""

    def replace(found: re.Match[bytes]) -> bytes:
        nonlocal unfinished
        unfinished = found[2] or b""
        return escape(found[1].decode()).encode() if found[1] else b""

    return _MARKUP.sub(replace, data) if b"!" in data or b"?" in data else data, unfinished


def _find_tags(data: bytes) -> tuple[Indexes, Indexes]:
    """Return where each whole tag starts and ends."""
    view = np.frombuffer(data, np.uint8)
    starts = np.flatnonzero(view == ord("<"))
    if len(starts) and not _TAG.match(data, starts[-1]):
        view, starts = view[: starts[-1]], starts[:-1]
    ends = np.flatnonzero(view == ord(">")) + 1
    if len(ends) > len(starts):
        # A text or an attribute holds that character too.
        first = np.searchsorted(ends, starts, "right")
        doubtful, ends = np.flatnonzero(np.diff(first, append=len(ends)) > 1), ends.take(first, mode="clip")
        ends[doubtful] = [
            tag.end() if (tag := _TAG.match(data, at)) else 0 for at in starts[doubtful].tolist()
        ]
    if len(ends) != len(starts) or (ends <= starts).any() or (ends[:-1] > starts[1:]).any():
        raise expat.ExpatError
    return starts, ends


def _blank_references(data: bytes, starts: Indexes, ends: Indexes) -> tuple[NDArray[np.uint8], Indexes]:
    """Turn each r="B12" into r="B00". Return the bytes, and for each tag the number that it had."""
    view = np.frombuffer(data, np.uint8, ends[-1]).copy()
    quotes = np.flatnonzero(view == ord('"'))
    found = np.flatnonzero(view.take(quotes[:-1] - 2, mode="clip") == ord("r"))
    for back, byte in ((1, "="), (3, " ")):
        found = found[view.take(quotes[found] - back, mode="clip") == ord(byte)]
    places = quotes[found + 1]
    numbers, is_digit = np.zeros(len(places), np.intp), np.ones(len(places), np.bool_)
    for power in range(ROW_DIGITS):
        places -= 1
        held = view.take(places, mode="clip")
        is_digit &= held - ord("0") < 10
        if not is_digit.any():
            break
        digits = (held - ord("0")) * is_digit
        numbers += digits * np.intp(10**power)
        view.put(places, held - digits, mode="clip")
    references = np.zeros(len(starts) + 1, np.intp)
    references[np.searchsorted(starts, quotes[found]) - 1] = numbers
    return view, references


def _cut(data: Any, starts: Indexes, ends: Indexes) -> pa.BinaryArray:
    offsets = np.empty(2 * len(starts) + 1, np.int32)
    offsets[:-1:2], offsets[1::2], offsets[-1] = starts, ends, ends[-1]
    return _make_binaries(offsets, data)


def _make_binaries(offsets: NDArray[np.int32], data: Any) -> pa.BinaryArray:
    return pa.Array.from_buffers(pa.binary(), len(offsets) - 1, [None, *map(pa.py_buffer, (offsets, data))])


def _number_tags(pieces: pa.BinaryArray) -> tuple[list[bytes], Indexes]:
    """Return the distinct tags, and each tag's place among them."""
    # Marking the texts between them as null is far faster than copying the tags out.
    every_other = pa.py_buffer(b"\x55" * (len(pieces) // 8 + 1))
    tags = pa.Array.from_buffers(pa.binary(), len(pieces), [every_other, *pieces.buffers()[1:]])
    encoded = tags.dictionary_encode()
    codes = np.frombuffer(encoded.indices.buffers()[1], np.int32, len(pieces))
    return encoded.dictionary.to_pylist(), codes[::2].astype(np.intp)


def _parse_tags(texts: list[bytes]) -> dict[bytes, Tag]:
    starts = [text for text in texts if not text.startswith(b"</")]
    found = []
    parser = expat.ParserCreate("utf-8")
    parser.StartElementHandler = lambda name, attributes: found.append((name.rpartition(":")[2], attributes))
    parser.Parse(b"<all>%b</all>" % b"".join([text[:-1].removesuffix(b"/") + b"/>" for text in starts]), True)
    return dict.fromkeys(texts, Tag("", {}, -1)) | {
        text: Tag(name, attributes, int(not text.endswith(b"/>")))
        for text, (name, attributes) in zip(starts, found[1:], strict=True)
    }


def _find_parents(steps: Indexes, levels: Indexes, depth: int) -> Indexes:
    """Return each element's parent, as far below `depth` as the text of a cell can be."""
    parents = np.full(len(steps), -1)
    elements = np.flatnonzero(steps >= 0)
    depths = (levels - steps)[elements]
    above = elements[depths == 0]
    for level in range(1, min(depths.max(initial=0), depth + 4) + 1):
        below = elements[depths == level]
        parents[below] = above[np.searchsorted(above, below) - 1]
        above = below
    return parents
