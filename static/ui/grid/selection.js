// The chosen rows are kept here, since new arrivals can push one of them off the page.
import { announce } from "../keyboard.js";
import { findGrid, on } from "./state.js";

const selections = new Map();
const listBoxes = (grid) => [...grid.querySelectorAll("[data-select]")];

function getSelection(grid) {
  // Other filters make another list, and rows chosen in the old one must not be acted on unseen.
  const { filters } = grid.dataset;
  if (selections.get(grid.id)?.filters !== filters) selections.set(grid.id, { filters, ids: new Set() });
  return selections.get(grid.id);
}

function draw(grid) {
  const bar = grid.querySelector("[data-selection]");
  if (!bar) return;
  const { ids } = getSelection(grid);
  const boxes = listBoxes(grid);
  for (const box of boxes) box.checked = ids.has(box.value);
  const here = boxes.filter((box) => box.checked).length;
  const all = grid.querySelector("[data-select-all]");
  if (all) Object.assign(all, { checked: here > 0 && here === boxes.length, indeterminate: here > 0 && here < boxes.length });
  const words = `${ids.size} selected${ids.size > here ? `, ${ids.size - here} not on this page` : ""}`;
  // The count is a live region, which is silent as it appears.
  if (bar.hidden && ids.size) announce(`${words}. The actions are before the table.`);
  bar.hidden = ids.size === 0;
  const count = bar.querySelector("output");
  if (count.value !== words) count.value = words;
  bar.elements.ids.value = [...ids].join(",");
}

function choose(grid, boxes, chosen) {
  for (const box of boxes) getSelection(grid).ids[chosen ? "add" : "delete"](box.value);
  draw(grid);
}

on("click", "[data-select]", (box, { shiftKey }) => {
  const grid = findGrid(box);
  const [boxes, selection] = [listBoxes(grid), getSelection(grid)];
  const [from, to] = [boxes.indexOf(selection.last), boxes.indexOf(box)];
  selection.last = box;
  choose(grid, shiftKey && from >= 0 ? boxes.slice(Math.min(from, to), Math.max(from, to) + 1) : [box], box.checked);
});

on("click", "[data-select-all]", (all) => choose(findGrid(all), listBoxes(findGrid(all)), all.checked));

function clear(control) {
  const grid = findGrid(control);
  selections.delete(grid.id);
  draw(grid);
  if (control.closest("[data-selection]")) grid.querySelector("[data-select-all]")?.focus();
}

on("click", "[data-select-none]", clear);
on("keydown", "[data-selection], [data-select], [data-select-all]", (control, { key }) => key === "Escape" && clear(control));

on("submit", "[data-selection]", (bar) => (bar.elements.next.value = location.pathname + location.search));

const drawAll = () => document.querySelectorAll("[data-grid]").forEach(draw);
document.addEventListener("htmx:afterSwap", drawAll);
window.addEventListener("pageshow", drawAll);
