"""The checks that every page is held to can fail, and pass what is sound."""

from tests.support.layout import PHONE, find_axe_faults, find_faults, find_layout_faults

PAGE = """<!DOCTYPE html><html lang="en"><title>Sample</title>
<style>body { font: 14px sans-serif } .dark { background: #111; color: #eee }</style>
<script>
    matchMedia("(prefers-color-scheme: dark)").onchange = ({ matches }) =>
        document.documentElement.classList.toggle("dark", matches);
</script>
<main><h1>Sample</h1>%s</main>"""
LONG = "The connection to the warehouse was refused, so nothing was loaded."
ELLIPSIS = "overflow: hidden; white-space: nowrap; text-overflow: ellipsis"
FAULTS = {
    '<p style="width: 500px; height: 9px">': "The page scrolls sideways",
    '<div style="overflow: auto"><p style="width: 500px">Wide</p></div>': "Scrolls sideways by 126 px",
    '<p style="overflow: hidden"><input type=checkbox style="margin-left: 400px">': "A control is clipped",
    '<p style="position: fixed; top: 900px"><input type=checkbox>': "A control is clipped",
    '<input value="warehouse" style="width: 20px">': "A control is clipped",
    '<button>Stop</button><div style="position: fixed; inset: 0"></div>': "A control is covered by div",
    '<p style="width: 20px; overflow-wrap: anywhere">failed</p>': "Text is crushed",
    f'<p style="width: 99px">{LONG}</p>': "Text is crushed",
    f'<p style="width: 30px; {ELLIPSIS}">{LONG}</p>': "Text is cut to 30",
    f'<p style="overflow: hidden; white-space: nowrap">{LONG}</p>': "Text is cut to 374",
    '<p>Failed <span style="margin-left: -30px">orders</span></p>': "Text overlaps",
}
SOUND = f"""
    <p>{LONG} <a href="#">{LONG}</a></p>
    <p style="{ELLIPSIS}"><a href="#">{LONG}</a></p>
    <pre style="overflow: auto" tabindex="0">{LONG}{LONG}</pre>
    <p style="position: absolute; width: 1px; overflow: hidden; clip-path: inset(50%)">{LONG}</p>
    <details><summary>More</summary><p style="width: 9px">{LONG}</p></details>
    <div style="height: 60px; overflow-y: auto"><p style="margin-top: 200px"><button>Stop</button></p></div>
    <p style="margin-top: 2000px"><label>Rows <input value="25" size="2"></label></p>
"""


def test_each_fault_of_layout_is_found(page):
    page.set_viewport_size(PHONE)
    for html, expected in FAULTS.items():
        page.set_content(PAGE % html)
        found = find_layout_faults(page)
        assert len(found) == 1 and found[0].startswith(expected), (html, found)


def test_axe_looks_at_both_themes(page):
    page.set_content(PAGE % SOUND.replace("<a ", '<a style="color: inherit" '))
    assert find_faults(page) == []

    page.set_content(PAGE % '<input><p style="color: #333">Grey</p>')
    assert [fault.partition(" (")[0] for fault in find_faults(page)] == ["label", "dark: color-contrast"]
    assert find_axe_faults(page, within="p") == []
