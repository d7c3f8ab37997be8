// Menus are popovers, so the browser closes them on Escape or a click elsewhere, and no table clips them.
import { apply, fetchPart, findGrid, getAddress, on } from "./state.js";

const MARGIN = 8;

export function place(menu, { left, right, top, bottom }) {
  const { width, height } = menu.getBoundingClientRect();
  const x = left + width + MARGIN < innerWidth ? left : right - width;
  const y = bottom + height + MARGIN < innerHeight ? bottom + 4 : top - height - 4;
  menu.style.left = `${Math.max(MARGIN, x)}px`;
  menu.style.top = `${Math.max(MARGIN, y)}px`;
}

function placeByButton(menu) {
  const button = document.querySelector(`[popovertarget="${menu.id}"]`);
  if (button) place(menu, button.getBoundingClientRect());
}

function enter(menu) {
  if (matchMedia("(hover: none)").matches) return; // A touch screen's keyboard would cover the menu.
  if (!menu.contains(document.activeElement)) menu.querySelector("input:not([type=hidden], [type=radio]), :checked, a[aria-current]")?.focus();
}

async function loadChoices(list) {
  const grid = findGrid(list);
  const warning = list.parentElement.querySelector("[data-choices-failed]");
  const headers = { "HX-Request": "true", "HX-Target": grid.id, "Towpath-Choices": list.dataset.choices };
  warning.hidden = true;
  list.setAttribute("aria-busy", "true");
  try {
    const drawn = await fetchPart(getAddress(grid), { headers });
    list.innerHTML = drawn;
    list.parentElement.querySelectorAll("[data-narrow]").forEach(narrow);
    enter(list.closest(".tp-popover"));
    for (const menu of document.querySelectorAll(".tp-popover:popover-open")) placeByButton(menu);
  } catch {
    warning.hidden = false;
  }
  list.removeAttribute("aria-busy");
}

function narrow(box) {
  for (const label of box.parentElement.querySelectorAll("[data-choices] label")) {
    label.hidden = !label.textContent.toLowerCase().includes(box.value.trim().toLowerCase());
  }
}

const FORMAT_KEY = "towpath:export-format";

function opened(menu, { newState }) {
  if (newState !== "open") return;
  menu.querySelectorAll("[data-choices]").forEach(loadChoices);
  menu.querySelectorAll("[data-slider]").forEach(moveThumbs);
  for (const format of menu.querySelectorAll("[name=format]")) {
    if (format.value === localStorage.getItem(FORMAT_KEY)) format.checked = true;
  }
  // The next frame is the first in which it has a size, and nothing has been painted yet.
  requestAnimationFrame(() => {
    placeByButton(menu);
    enter(menu);
  });
}

// On a phone a menu dims the page. The tap that closes it must not also press what lies behind.
let isDismissing = false;
document.addEventListener("pointerdown", ({ target }) => {
  const sheet = matchMedia("(max-width: 700px)").matches && document.querySelector(".tp-popover:popover-open");
  isDismissing = sheet && !sheet.contains(target);
});
document.addEventListener("click", (event) => {
  if (!isDismissing || !event.detail) return;
  event.preventDefault();
  event.stopPropagation();
}, true);

on("beforetoggle", ":is([data-grid], #changelist) .tp-popover", opened, { capture: true });
document.addEventListener("scroll", () => document.querySelectorAll(".tp-popover:popover-open").forEach(placeByButton), true);
on("input", "[data-narrow]", narrow);
on("click", "[data-retry]", (button) => loadChoices(button.closest("fieldset").querySelector("[data-choices]")));
on("change", "[data-export] [name=format]", (format) => localStorage.setItem(FORMAT_KEY, format.value));
on("submit", "[data-export]", (form) => {
  form.elements.ids.value = [...findGrid(form).querySelectorAll("tbody")].map((row) => row.dataset.id).join(",");
  form.hidePopover();
});

on("click", "[data-clear]", (button) => {
  const menu = button.closest("[data-controls]");
  for (const control of menu.querySelectorAll("[name]")) {
    if (control.type === "checkbox") control.checked = false;
    else control.value = "";
  }
  apply(menu);
  menu.hidePopover();
});

// A slider's stops grow as durations do. Its two ends mean "no limit".
const STOPS = [0, 1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 14400, 28800, 86400, Infinity];
const findParts = (slider) => ["range", "number"].map((type) => [...slider.querySelectorAll(`[type=${type}]`)]);
const spell = (seconds) => (seconds < 60 ? `${seconds} s` : seconds < 3600 ? `${+(seconds / 60).toFixed(1)} min` : `${+(seconds / 3600).toFixed(1)} h`);

function moveThumbs(slider) {
  const [thumbs, boxes] = findParts(slider);
  const words = boxes.map((box, end) => {
    thumbs[end].max = STOPS.length - 1;
    const seconds = box.value === "" ? STOPS.at(-end) : +box.value;
    thumbs[end].value = STOPS.findIndex((stop) => stop >= seconds);
    slider.style.setProperty(`--tp-end-${end}`, `${(100 * thumbs[end].value) / thumbs[end].max}%`);
    return (thumbs[end].ariaValueText = seconds === Infinity ? "any length" : spell(seconds));
  });
  slider.querySelector("output").value = words.join(" to ");
}

on("input", "[data-slider]", (slider, { target }) => {
  const [thumbs, boxes] = findParts(slider);
  const end = thumbs.indexOf(target);
  if (end >= 0) {
    const [low, high] = thumbs.map((thumb) => +thumb.value);
    const seconds = STOPS[end ? Math.max(low, high, 1) : Math.min(low, high, STOPS.length - 2)];
    boxes[end].value = seconds === STOPS.at(-end) ? "" : seconds;
  }
  moveThumbs(slider);
});
