"""What is wrong with the page that a browser shows. Each function returns a list of sentences."""

from importlib.resources import files
from pathlib import Path

PHONE = {"width": 390, "height": 844}
DESKTOP = {"width": 1440, "height": 900}
# Code, drawings and grids of figures have two dimensions, so they may scroll sideways within their own box.
MAY_SCROLL = "pre, textarea, .tp-editor-scroll, .tp-diagram, .tp-step-grid, .tp-sample"
COLOUR_RULES = ["color-contrast", "link-in-text-block"]

MEASURE = Path(__file__).with_suffix(".js").read_text()
RUN_AXE = """async ({ within, only, but }) => {
    const rules = Object.fromEntries(but.map((name) => [name, { enabled: false }]));
    const options = { resultTypes: ["violations"], preload: false, selectors: false, rules };
    if (only) options.runOnly = only;
    const { violations } = await axe.run(within === "body" ? document : within, options);
    const explain = (node) => node.failureSummary.split("\\n")[1].trim();
    return violations.flatMap(({ id, impact, nodes }) =>
        nodes.map((node) => `${id} (${impact}): ${node.html.slice(0, 140)} ${explain(node)}`));
}"""
# Laying the page out is what asks for its fonts.
SETTLE = "document.body.offsetWidth, document.fonts.ready.then(() => {})"


def resize(page, size):
    if page.viewport_size != size:
        page.set_viewport_size(size)
        page.evaluate("new Promise(requestAnimationFrame)")  # for the page's own handlers


def set_theme(page, theme):
    """Switch the open page to `light` or `dark`, as the system's setting would."""
    page.emulate_media(color_scheme=theme)
    page.wait_for_function(
        "(dark) => document.documentElement.matches('.dark, .dark-mode') === dark", arg=theme == "dark"
    )
    # A colour that is still on its way would be measured as it is.
    page.evaluate("document.getAnimations().forEach((one) => one instanceof CSSTransition && one.finish())")


def find_layout_faults(page, within="body"):
    """Return sideways scrolling, clipped or covered controls, and crushed, cut or overlapping text.

    An open menu or dialog covers the rest of the page, so name it as `within`.
    """
    page.evaluate(SETTLE)
    return page.evaluate(MEASURE, {"within": within, "mayScroll": MAY_SCROLL})


def read_axe():
    return files("axe_playwright_python").joinpath("axe.min.js").read_text(encoding="utf-8")


def find_axe_faults(page, within="body", only=None, but=()):
    """Return what axe finds, of any impact. `only` and `but` choose among its default rules."""
    if not page.evaluate("'axe' in window"):
        page.evaluate(f"() => {{ {read_axe()} }}")
    return page.evaluate(RUN_AXE, {"within": within, "only": only, "but": list(but)})


def find_faults(page, within="body"):
    """Return all that is wrong on a phone, light and dark. The page is left light, at a phone's size."""
    resize(page, PHONE)
    faults = find_layout_faults(page, within) + find_axe_faults(page, within)
    set_theme(page, "dark")
    faults += [f"dark: {fault}" for fault in find_axe_faults(page, within, COLOUR_RULES)]
    set_theme(page, "light")
    return faults
