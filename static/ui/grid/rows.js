// What can be done to one row: opening it, its menu, its details and its editable cells.
import { place } from "./menus.js";
import { fetchPart, findGrid, on } from "./state.js";

const CONTROLS = "a, button, input, label";
const menu = document.getElementById("tp-row-menu");
const dialog = document.getElementById("tp-details");
let opener = null;

function warn(text) {
  const toast = document.getElementById("tp-toast");
  toast.firstElementChild.textContent = text;
  toast.showPopover();
}

// Neither a finger nor a keyboard can hover for the reason why a control is greyed out.
on("click", "[aria-disabled][title]", (control) => warn(control.title));
on("keydown", "a[aria-disabled][title]", (link, { key }) => key === "Enter" && link.click());

on("dblclick", "[data-grid] tbody[data-url]", (row, { target }) => {
  if (!target.closest(CONTROLS)) location.assign(row.dataset.url);
});

// The menu is fetched as it opens, so its reasons are fresh and a list pays nothing for them.
async function openMenu(button, box) {
  opener = button;
  const next = new URLSearchParams({ next: location.pathname + location.search });
  const drawn = await fetchPart(`${button.dataset.menu}?${next}`).catch(() => "");
  if (opener !== button) return;
  if (!drawn) return warn("The menu could not be loaded. The row may be gone: refresh the list.");
  menu.innerHTML = drawn;
  menu.ariaLabel = button.ariaLabel;
  menu.showPopover();
  place(menu, box);
  menu.querySelector("a").focus();
}

on("click", "[data-menu]", (button) => openMenu(button, button.getBoundingClientRect()));

on("contextmenu", "[data-grid] tbody:has([data-menu])", (row, event) => {
  if (event.shiftKey || event.target.matches("[data-save]")) return; // the browser's own menu
  event.preventDefault();
  const { clientX: x, clientY: y } = event;
  const open = () => openMenu(row.querySelector("[data-menu]"), { left: x, right: x, top: y, bottom: y });
  // Some systems ask while the button is down, and letting go would count as a click elsewhere.
  if (event.buttons) document.addEventListener("pointerup", open, { once: true });
  else open();
});

on("keydown", "#tp-row-menu", (_, event) => {
  const items = [...menu.querySelectorAll("a")];
  const at = items.indexOf(document.activeElement);
  const to = { ArrowDown: (at + 1) % items.length, ArrowUp: at - 1, Home: 0, End: -1 }[event.key];
  if (to !== undefined) items.at(to).focus();
  else if (event.key === "Escape" || event.key === "Tab") {
    menu.hidePopover();
    opener.focus();
  } else return;
  event.preventDefault();
});

on("click", "[data-details]", async (link, event) => {
  if (event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  const drawn = await fetchPart(link.dataset.details).catch(() => "");
  if (!drawn) return warn("The details could not be loaded. Try again.");
  // The dialog hands the focus back to what had it, which must not be a menu that has closed.
  if (menu.contains(link)) opener.focus();
  dialog.innerHTML = drawn;
  dialog.showModal();
});

dialog.addEventListener("click", ({ target }) => target === dialog && dialog.close());

on("click", "[data-copy]", async (button) => {
  const source = document.getElementById(button.dataset.copy);
  let copied;
  if (navigator.clipboard) {
    copied = await navigator.clipboard.writeText(source.textContent).then(() => true, () => false);
  }
  if (!copied) {
    // Without HTTPS there is no clipboard object.
    getSelection().selectAllChildren(source);
    copied = document.execCommand("copy");
  }
  button.parentElement.querySelector("[role=status]").textContent = copied ? "Copied" : "Press Ctrl+C to copy";
});

on("keydown", "[data-save]", (input, { key }) => {
  if (key === "Escape") input.value = input.defaultValue;
});

on("change", "[data-save]", async (input) => {
  const text = input.value;
  const headers = { "X-CSRFToken": findGrid(input).querySelector("[name=csrfmiddlewaretoken]").value };
  // Until it is saved, an update must not replace what was typed.
  input.dataset.keep = "";
  try {
    await fetchPart(input.dataset.save, { method: "POST", headers, body: new URLSearchParams({ text }), keepalive: true });
    input.defaultValue = text;
    input.ariaInvalid = null;
    delete input.dataset.keep;
  } catch (error) {
    input.ariaInvalid = "true";
    warn(`It was not saved. ${error.reason || "Change it again to retry."}`);
  }
});
