// Resizes a table's columns, and scrolls the chosen node into view.
const MIN_WIDTH = 40;
const KEY_STEPS = { ArrowLeft: -16, ArrowRight: 16 };
const widths = new Map(); // Kept outside the panels, so that a refresh does not reset them.
const sheet = new CSSStyleSheet();
document.adoptedStyleSheets.push(sheet);

// Every column is pinned, or the others would shrink and the edge would not follow the pointer.
const startResizing = (grip) => {
  const heading = grip.closest("th");
  const { id } = heading.closest("table");
  const before = [...heading.parentElement.cells].map((cell) => cell.getBoundingClientRect().width);
  return (change) => {
    const after = before.with(heading.cellIndex, Math.max(MIN_WIDTH, before[heading.cellIndex] + change));
    const rules = after.map((width, index) => `#${id} thead th:nth-child(${index + 1}) { width: ${width}px; }`);
    widths.set(id, `#${id} { min-width: 0; } ${rules.join(" ")}`);
    sheet.replaceSync([...widths.values()].join("\n"));
    tellWidth(grip);
  };
};

// For screen readers: the column's share of the table.
const tellWidth = (grip) => (grip.ariaValueNow = Math.round((100 * grip.closest("th").offsetWidth) / grip.closest("table").offsetWidth));
document.addEventListener("focusin", ({ target }) => target.matches(".tp-grip") && tellWidth(target));

document.addEventListener("pointerdown", (start) => {
  if (!start.target.matches(".tp-grip")) return;
  start.preventDefault();
  const resize = startResizing(start.target);
  const drag = new AbortController();
  const options = { signal: drag.signal };
  document.addEventListener("pointermove", (move) => resize(move.clientX - start.clientX), options);
  for (const end of ["pointerup", "pointercancel"]) document.addEventListener(end, () => drag.abort(), options);
});

document.addEventListener("keydown", (event) => {
  if (!event.target.matches?.(".tp-grip") || !(event.key in KEY_STEPS)) return;
  event.preventDefault();
  startResizing(event.target)(KEY_STEPS[event.key]);
});

const showChosen = () => {
  const chosen = new URLSearchParams(location.search).get("node") ?? "";
  document.querySelector(`#hierarchy [data-node="${CSS.escape(chosen)}"]`)?.scrollIntoView({ block: "nearest" });
};
if (document.readyState === "complete") showChosen();
else window.addEventListener("load", showChosen);
