// The page's address says which node is chosen. Every view, the log and Restart follow it.
import { on } from "../ui/grid/state.js";

const readChosen = () => new URLSearchParams(location.search).get("node");
const isStacked = () => getComputedStyle(document.querySelector(".tp-run")).flexDirection === "column";

function markChosen() {
  const chosen = readChosen();
  for (const element of document.querySelectorAll("[data-node]")) {
    if (chosen && element.dataset.node === chosen) element.setAttribute("aria-current", "true");
    else element.removeAttribute("aria-current");
  }
}

on("click", "[data-node]", (element, event) => {
  const control = event.target.closest("a, button, input, summary");
  const isForAnother = control && control !== element && element.contains(control);
  if (isForAnother || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  const url = new URL(location);
  const { node } = element.dataset;
  if (node && node !== readChosen()) url.searchParams.set("node", node);
  else url.searchParams.delete("node");
  history.replaceState(history.state, "", url);
  markChosen();
  document.dispatchEvent(new Event("towpath:chosen"));
  // On a phone, the log is below the whole view.
  if (url.searchParams.has("node")) document.getElementById("log").scrollIntoView({ block: "nearest" });
  htmx.ajax("GET", location.pathname, { source: "#summary-source", target: "#summary" })?.catch(() => {});
});

const followsChosen = (panel) => readChosen() && ["summary", "timeline"].includes(panel.id);
document.addEventListener("htmx:configRequest", ({ detail }) => {
  if (followsChosen(detail.target)) detail.parameters.node = readChosen();
});
document.addEventListener("towpath:poll", ({ target, detail }) => {
  if (followsChosen(target)) detail.query.set("node", readChosen());
});
document.addEventListener("htmx:afterSwap", markChosen);

// A link that sets one parameter keeps the others as they are by now.
for (const type of ["pointerdown", "click"]) {
  on(type, "a[data-sets]", (link) => {
    const url = new URL(location);
    const value = new URL(link.href).searchParams.get(link.dataset.sets);
    if (value) url.searchParams.set(link.dataset.sets, value);
    else url.searchParams.delete(link.dataset.sets);
    // On a phone, the header would fill the screen above the view that was asked for.
    link.href = url.pathname + url.search + (link.dataset.sets === "view" && isStacked() ? "#views" : "");
  });
}

markChosen();
window.addEventListener("load", () => {
  if (isStacked()) return; // The error comes first.
  const pane = document.getElementById("pane");
  const failures = pane.querySelectorAll(".tp-lane.tp-bad:not(.tp-earlier), .tp-box.tp-bad:not(.tp-frame)");
  const failure = document.querySelector("#summary [data-node]")?.dataset.node;
  const first = pane.querySelector("[data-node][aria-current]") ?? pane.querySelector(`.tp-lane[data-node="${failure}"]`) ?? failures[0];
  first?.scrollIntoView({ block: "nearest" });
  // What follows a failure matters as much as what led to it.
  if (first && pane.scrollTop && !first.matches(".tp-frame")) pane.scrollTop += pane.clientHeight / 3;
  document.querySelector("#history-runs [aria-current]")?.scrollIntoView({ block: "nearest" });
});
