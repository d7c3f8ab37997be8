"""Cuts a panel's HTML into pieces, so that only those that changed are sent.

A piece is an element whose first attribute is its id, without the pieces inside it. Pieces are dealt into a
fixed number of buckets, and the browser holds a hash of each bucket. So any process can tell what a browser
lacks, and remembers nothing of what it has been sent.
"""

import re
from base64 import urlsafe_b64encode
from collections.abc import Iterator
from dataclasses import dataclass, field
from hashlib import blake2b
from zlib import crc32

# Rows have buckets of their own, so that a changed row brings along nothing but a few other rows.
ROW_BUCKETS, OTHER_BUCKETS = 32, 16
BUCKET_HASH_LENGTH = 5
DIGEST_LENGTH = 12
ROW_TAGS = ("tbody", "tr")
_TAGS = "a|details|div|dl|footer|form|header|li|nav|ol|section|table|tbody|thead|tr|ul"
# A browser can neither parse a part of a drawing on its own, nor find an element inside a template.
TAG = re.compile(rf'<(?:(svg|template)\b.*?</\1>|/({_TAGS})>|({_TAGS})(?=[\s>])(?: id="([^"]+)")?)', re.S)


def make_digest(text: str, length: int = DIGEST_LENGTH) -> str:
    return urlsafe_b64encode(blake2b(text.encode(), digest_size=12).digest()).decode()[:length]


@dataclass
class Piece:
    tag: str
    id: str
    parts: list["str | Piece"] = field(default_factory=list)

    @property
    def bucket(self) -> int:
        number = crc32(self.id.encode())
        return number % ROW_BUCKETS if self.tag in ROW_TAGS else ROW_BUCKETS + number % OTHER_BUCKETS

    @property
    def stub(self) -> str:
        """What stands for the piece where the browser is to leave it as it is."""
        return f'<{self.tag} id="{self.id}" data-same></{self.tag}>'

    def list_children(self) -> list["Piece"]:
        return [part for part in self.parts if isinstance(part, Piece)]

    def walk(self) -> Iterator["Piece"]:
        yield self
        for child in self.list_children():
            yield from child.walk()


class Pieces:
    def __init__(self, html: str) -> None:
        self.html = html = html.strip()
        self.root = _cut(html) or Piece("", "", [html])
        contents: list[list[str]] = [[] for _ in range(ROW_BUCKETS + OTHER_BUCKETS)]
        for piece in self.root.walk():
            contents[piece.bucket] += (part if isinstance(part, str) else part.stub for part in piece.parts)
        self.hashes = [make_digest("".join(texts), BUCKET_HASH_LENGTH) for texts in contents]
        self.digest = make_digest(html)

    def make_patches(self, held: str) -> list[str]:
        """Return the elements to morph, outermost first, in a copy whose joined `hashes` are `held`."""
        if len(held) != len(self.hashes) * BUCKET_HASH_LENGTH:
            return [self.html]
        changed = {
            at for at, ours in enumerate(self.hashes) if not held.startswith(ours, at * BUCKET_HASH_LENGTH)
        }
        patches, pending = [], [self.root]

        def write(part: str | Piece) -> str:
            if isinstance(part, str):
                return part
            if part.bucket in changed:
                return "".join(map(write, part.parts))
            pending.append(part)
            return part.stub

        for piece in pending:
            if piece.bucket in changed:
                patches.append(write(piece))
            else:
                pending += piece.list_children()
        return patches or [self.html]


def _cut(html: str) -> Piece | None:
    """Return the outermost piece, or None unless the HTML is one well-nested element with unique ids."""
    outside = Piece("", "")
    pieces, ids, start = [outside], set(), 0
    unclosed: list[tuple[str, str | None]] = []
    for match in TAG.finditer(html):
        _, closing, opening, name = match.groups()
        if opening:
            unclosed.append((opening, name))
            if name in ids:
                return None
            if name:
                ids.add(name)
                piece = Piece(opening, name)
                pieces[-1].parts += [html[start : match.start()], piece]
                pieces.append(piece)
                start = match.start()
        elif closing:
            if not unclosed or unclosed[-1][0] != closing:
                return None
            if unclosed.pop()[1]:
                pieces.pop().parts.append(html[start : match.end()])
                start = match.end()
    is_one_element = len(outside.parts) == 2 and not outside.parts[0] and start == len(html)
    return outside.list_children()[0] if is_one_element and not unclosed else None
