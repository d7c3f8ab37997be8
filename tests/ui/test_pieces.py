"""Patches turn whatever a browser holds into the newest HTML."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from apps.ui.live.pieces import Pieces

STUB = re.compile(r'<(\w+) id="([^"]+)" data-same></\1>')
TEXTS = st.sampled_from(
    ["", "x", "&lt;div id=&quot;e1&quot;&gt;", '<svg><a id="in">y</a></svg>', "<div>z</div>"]
)


@st.composite
def panels(draw):
    """Draw a tree whose ids come from one small set, so that elements stay, move, come and go."""
    ids = iter(draw(st.permutations(range(12))))

    def make(depth):
        parts = [draw(TEXTS)]
        for _ in range(draw(st.integers(0, depth))):
            if (number := next(ids, None)) is not None:
                tag = ("div", "tbody", "a")[number % 3]
                parts.append(f'<{tag} id="e{number}">{make(depth - 1)}</{tag}>')
        return "".join(parts)

    return f'<section id="panel">{make(3)}</section>'


def apply_patches(old, patches):
    held = {}
    for html in old, *patches:
        for piece in Pieces(html).root.walk():
            own = "".join(part if isinstance(part, str) else part.stub for part in piece.parts)
            if own != piece.stub:
                held[piece.id] = own

    def write(name):
        return STUB.sub(lambda stub: write(stub[2]), held[name])

    return write("panel")


def find_patches(old, new):
    return Pieces(new).make_patches("".join(Pieces(old).hashes))


@settings(max_examples=60)
@given(panels(), panels())
def test_patches_rebuild_the_panel(old, new):
    assert apply_patches(old, find_patches(old, new)) == new


def test_a_changed_row_brings_few_rows_and_nothing_else():
    rows = "".join(f'<tbody id="row-{n}"><tr><td>{n} rows</td></tr></tbody>' for n in range(50))
    old = f'<section id="panel"><nav id="cards">card</nav><table id="table">{rows}</table></section>'

    patches = find_patches(old, old.replace(">7 rows", ">700 rows"))

    assert any("700 rows" in one for one in patches)
    assert len(patches) < 5
    assert all(one.startswith("<tbody") for one in patches)


@pytest.mark.parametrize(
    "inner",
    ["<div>", "</div>", '<a id="x"></a><a id="x"></a>', "<ul><li></ul>", '</section><section id="b">'],
)
def test_html_that_cannot_be_cut_is_sent_whole(inner):
    old, new = (f'<section id="panel"><div id="a">{text}</div>{inner}</section>' for text in ("old", "new"))

    assert find_patches(old, new) == [new]
