// Panels are updated by morphing, which leaves unchanged elements alone, and with them focus, selection and scroll.
Object.assign(htmx.config, {
  historyCacheSize: 0, // htmx would keep copies of a tenant's pages in the browser after sign-out.
  refreshOnHistoryMiss: true,
  includeIndicatorStyles: false,
  defaultSettleDelay: 0,
  timeout: 30000, // A request that hangs would hold back every later update.
});

// The server knows neither what is being typed nor what has been unfolded.
const IN_USE = "[data-keep], :popover-open:not([data-live-popover]), :is(select, textarea, input:not([type=checkbox])):focus";
const passedOver = new Set();

Object.assign(Idiomorph.defaults.callbacks, {
  beforeNodeMorphed: (node, fresh) => {
    if (!node.matches || node.id !== fresh.id) return true;
    if (fresh.hasAttribute("data-same")) return false;
    // times.js has reworded it, and the words may be selected.
    if (node.matches("time[data-show]") && node.dateTime === fresh.dateTime && node.dataset.show === fresh.dataset.show) return false;
    if (!node.matches(IN_USE)) return true;
    passedOver.add(node);
    return false;
  },
  beforeAttributeUpdated: (name) => name !== "open",
});

// Returns the panel's version as [time, digest, hashes]. One that lacks a change has only its time.
export function readVersion(panel) {
  for (const node of passedOver) {
    if (node.isConnected && (!panel.contains(node) || node.matches(IN_USE))) continue;
    passedOver.delete(node);
    if (node.isConnected) forgetContent(panel);
  }
  return (panel.dataset.version || "0").split(" ");
}

const forgetContent = (panel) => (panel.dataset.version = panel.dataset.version?.split(" ")[0] ?? "");

// Each patch is an element, in which those that have not changed are empty and marked data-same.
export function applyPatches(panel, { patches, version }) {
  let isComplete = true;
  for (const patch of patches) {
    const { content } = Object.assign(document.createElement("template"), { innerHTML: patch });
    const { id } = content.firstElementChild;
    const old = id === panel.id ? panel : panel.querySelector(`#${CSS.escape(id)}`);
    const inUse = old?.parentElement.closest(IN_USE);
    if (inUse) passedOver.add(inUse);
    else if (old) Idiomorph.morph(old, content.firstElementChild);
    else isComplete = false;
  }
  panel.dataset.version = version;
  // An element that has moved may have been made anew from its mark.
  for (const mark of panel.querySelectorAll("[data-same]")) {
    mark.removeAttribute("data-same");
    isComplete = false;
  }
  if (!isComplete) forgetContent(panel);
  htmx.process(panel);
  for (const name of ["afterSwap", "afterSettle"]) htmx.trigger(panel, `htmx:${name}`, { target: panel });
  return isComplete;
}

// Only the answer to a panel's newest request is shown.
// hx-sync could abort the older one instead, but logs every abort as an error.
const newest = new Map();
document.addEventListener("htmx:beforeRequest", ({ detail }) => newest.set(detail.target.id, detail.xhr));
document.addEventListener("htmx:beforeSwap", ({ detail }) => {
  if (detail.xhr !== newest.get(detail.target.id)) detail.shouldSwap = false;
});

export const isLoading = (panel) => newest.has(panel.id) && newest.get(panel.id).readyState !== XMLHttpRequest.DONE;

// A page that has stopped updating must say so, or a finished run would seem to go on for ever.
const failing = new Set();
export function reportFailing(name, isFailing) {
  failing[isFailing ? "add" : "delete"](name);
  document.getElementById("tp-stale").hidden = failing.size === 0;
}

for (const name of ["sendError", "responseError", "timeout"]) {
  document.addEventListener(`htmx:${name}`, ({ detail }) => reportFailing(detail.target.id, true));
}
document.addEventListener("htmx:afterSwap", ({ detail }) => reportFailing(detail.target.id, false));

// Unfold hides the page until Alpine starts, and a hidden element cannot be scrolled to.
window.addEventListener("load", () => document.querySelector(":target")?.scrollIntoView());
