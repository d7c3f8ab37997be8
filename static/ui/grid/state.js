// A grid's state is its query string. Controls change it, the server draws it, and the browser keeps it a while.
import { announce } from "../keyboard.js";

const KEPT_MS = 2 * 60 * 60 * 1000;
const TYPING_PAUSE_MS = 250;
const wanted = new Map(); // By grid id: the address last asked for, until it has been drawn.

export const findGrid = (element) => element.closest("[data-grid]");
export const getAddress = (grid) => wanted.get(grid.id) ?? grid.dataset.address;

export function on(type, selector, handle, options) {
  const listener = (event) => {
    const element = event.target.closest?.(selector);
    if (element) handle(element, event);
  };
  document.addEventListener(type, listener, options);
}

export function load(grid, address) {
  wanted.set(grid.id, address);
  grid.setAttribute("aria-busy", "true");
  const source = document.getElementById(`${grid.id}-source`);
  // A failure is reported in the top bar.
  htmx.ajax("GET", address, { source, target: grid })?.catch(() => {});
}

// `changes` holds a list of values for each name.
export function change(grid, changes) {
  const url = new URL(getAddress(grid), location);
  url.searchParams.delete(`${grid.dataset.prefix}page`);
  for (const [name, values] of Object.entries(changes)) {
    url.searchParams.delete(name);
    for (const value of values.filter(Boolean)) url.searchParams.append(name, value);
  }
  load(grid, url.pathname + url.search);
}

export function apply(group) {
  const changes = {};
  for (const control of group.querySelectorAll("[name]")) {
    if (control.validity.badInput) return; // half a date
    changes[control.name] ??= [];
    if (control.type !== "checkbox" || control.checked) changes[control.name].push(control.value);
  }
  if (group.dataset.controls === "joined") {
    for (const name in changes) changes[name] = [changes[name].join(",")];
  }
  change(findGrid(group), changes);
}

const pauses = new WeakMap();
on("input", "[data-controls]", (group, { target }) => {
  if (!target.name && target.type !== "range") return;
  clearTimeout(pauses.get(group));
  if (target.matches("select, [type=checkbox]")) apply(group);
  else pauses.set(group, setTimeout(apply, TYPING_PAUSE_MS, group));
});

on("click", "[data-grid] a[data-go]", (link, event) => {
  if (event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  // Such a link is about to disappear, and would take the keyboard's place in the page with it.
  if (link.closest(".tp-chips, .tp-empty")) findGrid(link).querySelector("[data-refresh]").focus();
  load(findGrid(link), (event.shiftKey && link.dataset.withShift) || link.getAttribute("href"));
});

on("click", "[data-refresh]", (button) => {
  const grid = findGrid(button);
  load(grid, getAddress(grid));
});

// It is read out when the user has changed the list, and not when the list changes by itself.
function describeRows(grid) {
  const count = grid.querySelectorAll(".tp-scroll > table > tbody, #history-runs > [id^=history-run]").length;
  const shown = grid.querySelector(":not(.tp-card-tools) > .tp-pager > span")?.textContent ?? `${count} row${count === 1 ? "" : "s"}`;
  const sorted = grid.querySelector("th[aria-sort]");
  return `${grid.ariaLabel}: ${shown}${sorted && count ? `, by ${sorted.textContent.trim()}, ${sorted.ariaSort}` : ""}`;
}

// The path names the tenant.
const [user] = document.getElementById("tp-rights").content.match(/\d+/);
const nameSetUp = (grid) => `towpath:list:${user}:${location.pathname}:${grid.id}`;

document.addEventListener("htmx:afterRequest", ({ detail }) => {
  const grid = detail.target;
  if (!grid?.matches("[data-grid]")) return;
  if (wanted.get(grid.id) === detail.pathInfo.requestPath) wanted.delete(grid.id);
  grid.removeAttribute("aria-busy");
  grid.classList.remove("tp-restoring");
  if (!detail.successful || grid.querySelector("[data-invalid]")) return;
  announce(describeRows(grid));
  const { searchParams } = new URL(grid.dataset.address, location);
  searchParams.delete(`${grid.dataset.prefix}page`);
  localStorage.setItem(nameSetUp(grid), JSON.stringify({ query: `${searchParams}`, until: Date.now() + KEPT_MS }));
});

document.addEventListener("DOMContentLoaded", () => {
  for (const key of Object.keys(localStorage).filter((key) => key.startsWith("towpath:list:"))) {
    if (JSON.parse(localStorage[key]).until < Date.now()) localStorage.removeItem(key);
  }
  for (const grid of document.querySelectorAll("[data-grid]")) {
    const query = JSON.parse(localStorage.getItem(nameSetUp(grid)))?.query;
    // An address that says something wins, so that a link shows everyone the same list.
    if (!query || grid.dataset.address.includes("?")) continue;
    grid.classList.add("tp-restoring");
    load(grid, `${grid.dataset.address}?${query}`);
  }
});

// Resolves to a piece of a page. A redirect means that the session has ended.
export async function fetchPart(address, options = {}) {
  const response = await fetch(address, { redirect: "error", signal: AbortSignal.timeout(30000), ...options });
  if (response.ok) return response.text();
  const isExplained = response.headers.get("Content-Type")?.startsWith("text/plain");
  throw Object.assign(new Error(response.statusText), { reason: isExplained ? await response.text() : "" });
}
