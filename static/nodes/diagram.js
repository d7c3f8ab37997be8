// Many arrows run together in a large diagram, so those of one step stand out: the step pointed at, or else the chosen one.
function traceArrows() {
  const box = ["hover", "focus-visible", "is([aria-current])"].map((state) => document.querySelector(`.tp-box:${state}`)).find(Boolean);
  const bundle = box?.parentElement.parentElement.querySelector(":scope > [data-bundle]");
  const step = bundle?.dataset.bundle ?? box?.dataset.step;
  for (const arrow of document.querySelectorAll(".tp-arrow")) {
    arrow.classList.toggle("tp-traced", arrow.dataset.ends.split(" ").includes(step));
  }
}

// After the page's own script has marked the chosen step.
const traceSoon = () => requestAnimationFrame(traceArrows);
for (const type of ["pointerover", "focusin", "towpath:chosen", "htmx:afterSwap"]) document.addEventListener(type, traceSoon);
traceSoon();

// The server lays a diagram out, and cannot know how wide the window is.
const phone = matchMedia("(max-width: 700px)");
document.addEventListener("htmx:configRequest", ({ detail }) => {
  if (detail.target.id === "diagram" && phone.matches) detail.parameters.narrow = 1;
});
document.addEventListener("towpath:poll", ({ target, detail }) => {
  if (target.id === "diagram" && phone.matches) detail.query.set("narrow", 1);
});
const redraw = () => htmx.ajax("GET", location.pathname, { source: "#diagram-canvas", target: "#diagram" })?.catch(() => {});
phone.addEventListener("change", redraw);
if (phone.matches) redraw();
