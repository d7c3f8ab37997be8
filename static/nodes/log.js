// The log only ever gains lines, at either end, so what is being read or selected stays as it is.
import { fetchPart } from "../ui/grid/state.js";
import { catchUp } from "../ui/live.js";
import { takeTurns } from "../ui/turns.js";

const RETRY_MS = 1000;
const TYPING_PAUSE_MS = 250;
const MAX_FOLLOWED_LINES = 3000;

const find = (name) => document.getElementById(`log-${name}`);
const box = find("lines");
const list = box.querySelector("[data-lines]");
const tail = find("tail");
const isAtEnd = () => box.scrollHeight - box.scrollTop - box.clientHeight < 8;
const goToEnd = () => (box.scrollTop = box.scrollHeight);
let node = list.dataset.path ? new URLSearchParams(location.search).get("node") : null;
let generation = 0; // Responses to requests made under earlier filters are dropped.
let timer;
const inTurn = takeTurns();

function makeQuery(more = {}) {
  const wanted = { node, level: find("level").value, q: find("q").value, ...more };
  return new URLSearchParams(Object.entries(wanted).filter(([, value]) => value));
}

// Calls `show` with the lines. If the request fails, shows a notice and calls `retry` later.
async function ask(more, show, retry) {
  const asked = generation;
  const page = document.createElement("template");
  try {
    page.innerHTML = await inTurn(() => asked === generation && fetchPart(`${document.getElementById("log").dataset.source}?${makeQuery(more)}`));
  } catch (error) {
    if (asked !== generation) return;
    find("status").textContent = error.reason || (retry ? "Not updating. Trying again…" : "The lines could not be loaded.");
    if (retry && !error.reason) timer = setTimeout(retry, RETRY_MS);
    return;
  }
  if (asked !== generation) return;
  find("status").textContent = "";
  show(page.content.firstElementChild);
  find("empty").hidden = list.childElementCount > 0;
}

// The page's poll fills a hidden panel with the lines after the cursor.
function goOn({ dataset }) {
  Object.assign(tail.dataset, { query: makeQuery({ after: dataset.cursor }), every: "live" in dataset ? 1 : 5, version: "" });
  tail.replaceChildren();
}

function pause() {
  generation++;
  clearTimeout(timer);
  delete tail.dataset.every;
}

tail.addEventListener("htmx:afterSwap", () => {
  const fresh = tail.firstElementChild;
  if (fresh.dataset.cursor === new URLSearchParams(tail.dataset.query).get("after")) return;
  const isFollowing = isAtEnd();
  list.append(...fresh.children);
  while (isFollowing && list.childElementCount > MAX_FOLLOWED_LINES) {
    list.firstElementChild.remove();
    find("earlier").hidden = false;
  }
  find("empty").hidden = list.childElementCount > 0;
  if (isFollowing) goToEnd();
  goOn(fresh);
  if ("more" in fresh.dataset) catchUp([tail]);
});

function reload() {
  pause();
  const url = new URL(location);
  for (const name of ["level", "q"]) {
    if (find(name).value) url.searchParams.set(`log-${name}`, find(name).value);
    else url.searchParams.delete(`log-${name}`);
  }
  history.replaceState(history.state, "", url);
  find("download").search = makeQuery();
  const replace = (fresh) => {
    list.replaceChildren(...fresh.children);
    find("earlier").hidden = !("more" in fresh.dataset);
    find("node").hidden = !fresh.dataset.path;
    find("node").firstElementChild.textContent = fresh.dataset.path;
    goToEnd();
    goOn(fresh);
    catchUp([]);
  };
  ask({}, replace, reload);
}

find("earlier").addEventListener("click", () => {
  const before = list.firstElementChild.dataset.line;
  ask({ before }, (fresh) => {
    if (list.firstElementChild.dataset.line !== before) return; // a double click
    const fromEnd = box.scrollHeight - box.scrollTop;
    list.prepend(...fresh.children);
    find("earlier").hidden = !("more" in fresh.dataset);
    box.scrollTop = box.scrollHeight - fromEnd;
  });
});

find("q").addEventListener("input", () => {
  pause();
  timer = setTimeout(reload, TYPING_PAUSE_MS);
});
find("level").addEventListener("change", reload);
document.addEventListener("towpath:chosen", () => {
  node = new URLSearchParams(location.search).get("node");
  reload();
});

// Collapsing the log gives its space to the view above. The setting is stored, since each view is a new page.
const FOLDED_KEY = "towpath:log-folded";
const showFold = () => (find("fold").ariaExpanded = !sessionStorage.getItem(FOLDED_KEY));
find("fold").addEventListener("click", () => {
  sessionStorage.setItem(FOLDED_KEY, sessionStorage.getItem(FOLDED_KEY) ? "" : "yes");
  showFold();
});
showFold();

// The box shrinks when an error appears above it, which must not count as scrolling up.
let wasAtEnd = true;
box.addEventListener("scroll", () => (find("follow").hidden = wasAtEnd = isAtEnd()));
new ResizeObserver(() => wasAtEnd && goToEnd()).observe(box);
find("follow").addEventListener("click", goToEnd);
find("download").search = makeQuery();
goOn(list);
