// One poll asks after every panel that is due, and whether the user may still see the page. See apps/ui/live/.
import { applyPatches, isLoading, readVersion, reportFailing } from "./panels.js";

const SECOND = 1000;
const RIGHTS_MS = 10 * SECOND; // how often a page polls if no panel does
const LATE_MS = 10 * SECOND; // after this long without an answer, the page says that it is not updating
const MAX_PAUSE_MS = 30 * SECOND;
const SLOWDOWN = 4; // A pause lasts at least this many times as long as the poll before it took.
const LEAVING_MS = 5 * SECOND;

const rights = document.getElementById("tp-rights");
const states = new Map(); // By panel id: when it was last asked for, whether it changed, since when it is behind.
let askedAt = performance.now();
let notBefore = 0;
let failures = 0;
let leftAt = -Infinity;
let isAsking = false;
let timer;

const readToken = () => document.cookie.match(/(?:^|; )csrftoken=([^;]+)/)?.[1];
let token = readToken();

// Signing in again, in another tab, replaces the token that this page's forms were given.
function renewTokens() {
  if (readToken() === token || !readToken()) return;
  token = readToken();
  for (const input of document.getElementsByName("csrfmiddlewaretoken")) input.value = token;
}

const listPanels = () => [...document.querySelectorAll("[data-every]")];

function getState(panel) {
  if (!states.has(panel.id)) states.set(panel.id, { askedAt: performance.now() });
  return states.get(panel.id);
}

const findDue = (panel) => getState(panel).askedAt + (getState(panel).behindSince ? 1 : panel.dataset.every) * SECOND;

function plan() {
  clearTimeout(timer);
  if (isAsking || document.hidden) return;
  const due = Math.min(askedAt + RIGHTS_MS, ...listPanels().map(findDue));
  timer = setTimeout(poll, Math.max(due, notBefore) - performance.now());
}

// Polls at once, for these panels.
export function catchUp(panels = listPanels()) {
  for (const panel of panels) getState(panel).askedAt = -Infinity;
  askedAt = -Infinity;
  notBefore = 0;
  plan();
}

function describe(panel) {
  const query = new URLSearchParams(panel.dataset.query);
  panel.dispatchEvent(new CustomEvent("towpath:poll", { bubbles: true, detail: { query } }));
  const version = readVersion(panel);
  // The hashes are long, and of use only if something has changed.
  return [panel.id, `${query}`, ...version.slice(0, getState(panel).hasChanged ? 3 : 2)];
}

async function ask(asked) {
  const headers = { "HX-Request": "true", "Towpath-Live": JSON.stringify([rights.dataset.digest, ...asked]) };
  const options = { headers, cache: "no-store", redirect: "error", signal: AbortSignal.timeout(MAX_PAUSE_MS) };
  const response = await fetch(location.pathname, options);
  if (!response.ok) throw Object.assign(new Error(), { pause: response.headers.get("Retry-After") * SECOND });
  document.dispatchEvent(new CustomEvent("towpath:polled", { detail: { date: response.headers.get("Date") } }));
  return response.status === 204 ? {} : response.json();
}

async function poll() {
  if (document.hidden) return;
  renewTokens();
  const began = (askedAt = performance.now());
  // A panel that is nearly due comes along, so that panels keep in step.
  const due = listPanels().filter((panel) => findDue(panel) < began + SECOND / 2);
  for (const panel of due) getState(panel).askedAt = began;
  const panels = due.filter((panel) => !isLoading(panel));
  const asked = panels.map(describe);
  const reportLate = () => reportFailing("poll", listPanels().length > 0);
  const lateTimer = setTimeout(reportLate, LATE_MS);
  isAsking = true;
  try {
    const answer = await ask(asked);
    const took = performance.now() - began;
    notBefore = began + took + Math.min(SLOWDOWN * took, MAX_PAUSE_MS);
    if ("rights" in answer) compareRights(answer);
    else if (answer.go) leave(answer.go);
    else {
      showNotice(false);
      // The user may have changed a panel meanwhile, and then the answer is to an old question.
      const isSame = (panel, at) => panel.matches("[data-every]") && !isLoading(panel) && `${describe(panel)}` === `${asked[at]}`;
      for (const panel of panels.filter(isSame)) update(panel, answer.panels?.[panel.id] ?? {});
    }
    failures = 0;
    reportFailing("poll", false);
  } catch (error) {
    // At random, so that every viewer does not come back at once.
    const pause = Math.max(SECOND * 2 ** failures++, error.pause || 0);
    notBefore = performance.now() + Math.min(pause, MAX_PAUSE_MS) * (1 + Math.random() / 2);
    for (const panel of due) getState(panel).askedAt = -Infinity;
    reportLate();
  }
  clearTimeout(lateTimer);
  isAsking = false;
  plan();
}

function update(panel, news) {
  const state = getState(panel);
  state.behindSince = news.behind && (state.behindSince || performance.now());
  state.hasChanged = Boolean(news.changed || news.patches || news.behind);
  if (news.gone) panel.remove();
  if (news.changed) notBefore = 0; // The server has done the work, and only needs the hashes.
  if (news.changed || (news.patches && !applyPatches(panel, news))) state.askedAt = -Infinity;
  reportFailing(panel.id, news.behind && performance.now() - state.behindSince > LATE_MS);
}

function compareRights(answer) {
  const now = answer.rights.split(" ");
  const isKept = (right) => now.includes(right) || (right.includes("/") && now.includes("admin"));
  if (!rights.content.split(" ").every(isKept)) return leave(location.pathname + location.search);
  rights.content = answer.rights;
  rights.dataset.digest = answer.digest;
  catchUp();
}

// The page is hidden at once. It stays, hidden, while it holds unsaved work, and returns if the rights do.
function leave(address) {
  // Signing out ends the session too, and the page that the user is on the way to must not be cancelled.
  if (performance.now() - leftAt < LEAVING_MS) return;
  const hasUnsavedWork = !dispatchEvent(new Event("beforeunload", { cancelable: true }));
  showNotice(true);
  document.querySelector("#tp-locked [data-unsaved]").hidden = !hasUnsavedWork;
  if (!hasUnsavedWork) location.replace(address);
}

function showNotice(isShown) {
  const notice = document.getElementById("tp-locked");
  if (notice.open === isShown) return;
  if (isShown) notice.showModal();
  else notice.close();
}

document.getElementById("tp-locked").addEventListener("cancel", (event) => event.preventDefault());
addEventListener("beforeunload", (event) => event.isTrusted && (leftAt = performance.now()));
addEventListener("online", () => catchUp());
addEventListener("pageshow", (event) => event.persisted && catchUp());
document.addEventListener("visibilitychange", () => catchUp());
document.addEventListener("htmx:afterSwap", plan);
plan();
