// The Ctrl-K dialog. The focus stays in its box, and aria-activedescendant names the chosen result.
import { takeTurns } from "./turns.js";

const PAUSE_MS = 120;
const TIMEOUT_MS = 30000;
const dialog = document.getElementById("tp-search");
const opener = document.getElementById("tp-search-button");
const box = dialog.querySelector("[role=combobox]");
const list = dialog.querySelector("[role=listbox]");
const status = dialog.querySelector("[role=status]");
const isApple = /Mac|iPhone|iPad/.test(navigator.platform);

let timer;
let pending = null; // stands for the newest text, until its results show
let whenShown = null; // an Enter that came before them
const inTurn = takeTurns();

const listOptions = () => [...list.querySelectorAll("[role=option]")];
const findChosen = () => list.querySelector("[aria-selected=true]");

function choose(option) {
  findChosen()?.setAttribute("aria-selected", "false");
  option?.setAttribute("aria-selected", "true");
  if (option) box.setAttribute("aria-activedescendant", option.id);
  else box.removeAttribute("aria-activedescendant");
}

function show(groups, message) {
  list.replaceChildren(...groups);
  const options = listOptions();
  list.hidden = !options.length;
  list.scrollTop = 0;
  box.setAttribute("aria-expanded", `${!list.hidden}`);
  status.textContent = message || (options.length ? `${options.length} result${options.length > 1 ? "s" : ""}` : "");
  status.classList.toggle("tp-unseen", !message);
  choose(options[0]);
}

function cancel() {
  clearTimeout(timer);
  pending = whenShown = null;
  list.removeAttribute("aria-busy");
}

async function fetchResults() {
  // The server refuses a long text, and says why. It need not be sent all of a pasted file for that.
  const query = new URLSearchParams({ q: box.value.trim().slice(0, 500) });
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  const response = await fetch(`${dialog.dataset.url}?${query}`, { signal, headers: { "HX-Request": "true" } });
  if ([401, 403, 404].includes(response.status)) return [[], "You are signed out, or have lost access. Reload the page."];
  if (!response.ok) throw new Error(response.statusText);
  const found = new DOMParser().parseFromString(await response.text(), "text/html").querySelector("[data-message]");
  return [[...found.children], found.dataset.message];
}

function search(delay) {
  cancel();
  const request = (pending = {});
  list.setAttribute("aria-busy", "true");
  timer = setTimeout(async () => {
    const answer = await inTurn(() => request === pending && fetchResults()).catch(() => [[], "The search did not answer. Press Enter to try again."]);
    if (request !== pending) return;
    const then = whenShown;
    cancel();
    show(...answer);
    then?.();
  }, delay);
}

function open() {
  if (!dialog.open) {
    show([], "");
    dialog.showModal();
    search(0);
  }
  box.select();
}

function follow(inNewTab) {
  const option = findChosen();
  if (option && inNewTab) window.open(option.href, "_blank", "noopener");
  else option?.click();
}

if (isApple) opener.querySelector("kbd").textContent = "⌘ K";
opener.addEventListener("click", () => {
  opener.focus(); // Safari focuses no button on a click, and the dialog returns the focus to where it was.
  open();
});

document.addEventListener("keydown", (event) => {
  // On a Mac, Ctrl-K deletes the rest of the line. A layout without Latin letters has only the key's place.
  const isK = /^[a-z]$/i.test(event.key) ? event.key.toLowerCase() === "k" : event.code === "KeyK";
  const isTyping = event.target.matches?.("input, textarea");
  const hasModifier = isApple ? event.metaKey || (event.ctrlKey && !isTyping) : event.ctrlKey || event.metaKey;
  if (!isK || !hasModifier || event.altKey || event.shiftKey) return;
  event.preventDefault();
  open();
});

box.addEventListener("input", () => search(PAUSE_MS));
box.addEventListener("keydown", (event) => {
  if (event.isComposing) return;
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (step) {
    const options = listOptions();
    choose(options.at((options.indexOf(findChosen()) + step) % options.length));
    if (findChosen() === options[0]) list.scrollTop = 0; // so that its heading shows too
    else findChosen()?.scrollIntoView({ block: "nearest" });
  } else if (event.key === "Enter") {
    const go = () => follow(event.ctrlKey || event.metaKey);
    // The results on show may be those of an earlier text.
    if (pending) whenShown = go;
    else if (findChosen()) go();
    else search(0);
  } else return;
  event.preventDefault();
});

list.addEventListener("pointermove", ({ target }) => target.closest("[role=option]") && choose(target.closest("[role=option]")));
dialog.addEventListener("click", (event) => {
  const isFollowed = event.target.closest("a") && !(event.ctrlKey || event.metaKey || event.shiftKey);
  if (event.target === dialog || event.target.closest("button") || isFollowed) dialog.close();
});
dialog.addEventListener("close", () => dialog.open || cancel());
